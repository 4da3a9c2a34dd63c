"""Who holds which page of the KV cache, and which pages hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is blank, held by sequences, or kept: held by none, but findable by its digest until it is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._blank = list(reversed(range(count)))
        self._kept: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders = [0] * count
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._kept)

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def share(self, digest: bytes) -> int:
        """Hold a page that can be found."""
        page = self._page_of[digest]
        self._kept.pop(page, None)
        self._holders[page] += 1
        return page

    def acquire(self, count: int) -> list[int] | None:
        """Hold so many blank pages, or hold nothing and return None."""
        if count > self.available:
            return None
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Make a full page findable."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def retract(self, digest: bytes) -> None:
        """Undo `publish`, if the page can still be found."""
        if (page := self._page_of.pop(digest, None)) is None:
            return
        del self._digest_of[page]
        if page in self._kept:
            del self._kept[page]
            self._blank.append(page)

    def release(self, pages: Iterable[int]) -> None:
        # Backwards, so that a prefix loses its end first and what is left of it stays usable.
        for page in reversed(list(pages)):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._kept[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._kept.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
