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

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, shared: list[int], fresh: int) -> list[int] | None:
        """Hold the `shared` pages and `fresh` more, or hold nothing and return None."""
        if fresh + sum(page in self._kept for page in shared) > self.available:
            return None
        for page in shared:
            self._kept.pop(page, None)
        pages = shared + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Make a full page findable."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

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
