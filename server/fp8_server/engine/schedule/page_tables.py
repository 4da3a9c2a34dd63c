"""Each sequence's pages of keys and values: all of them, or those that its window still sees."""

from array import array
from dataclasses import dataclass, field

from fp8.ops.attention.batch import first_visible
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.pages import PagePool
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.model.blocks.state import PageKind


@dataclass(slots=True)
class _Table:
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    first_held: int = 0  # Entries before it slid out of the window, and mean nothing.
    published: int = 0  # Leading pages that were offered to the prefix cache.


class PageTables:
    def __init__(self, kind: PageKind, units: int) -> None:
        self.pool = PagePool(units)
        self._window = kind.window
        self._tables: dict[Sequence, _Table] = {}

    @staticmethod
    def bounds(kind: PageKind, limits: StepLimits) -> range | None:
        if kind.window is None:
            return None
        per_sequence = (kind.window + 2 * limits.drafts + limits.lookahead) // PAGE_SIZE + 2
        per_step = limits.prefill_tokens // PAGE_SIZE + 1
        # As many again as running sequences can hold are left to the prefix cache.
        return range(per_sequence + per_step, 2 * (limits.sequences * per_sequence + per_step))

    @property
    def held_tokens(self) -> int:
        return (self.pool.count - self.pool.available) * PAGE_SIZE

    def match(self, digests: list[bytes]) -> int:
        longest = 0
        unbroken_from = 0
        for index, digest in enumerate(digests):
            if self.pool.find(digest) is None:
                if self._window is None:
                    break
                unbroken_from = index + 1
            elif unbroken_from <= self._first_page((index + 1) * PAGE_SIZE):
                longest = index + 1
        return longest

    def expects(self, digests: list[bytes]) -> bool:
        return False

    def share(self, sequence: Sequence, digests: list[bytes], seen: int) -> None:
        first = self._first_page(len(digests) * PAGE_SIZE)
        pages = array("i", [0] * first + [self.pool.share(digest) for digest in digests[first:]])
        self._tables[sequence] = _Table(pages, first, len(digests))

    def reserve(self, sequence: Sequence, end: int) -> bool:
        table = self._tables[sequence]
        if self._window is None:
            end = max(end, sequence.length)  # All at once, or a long prompt could be preempted again and again.
        elif (first := self._first_page(sequence.cached)) > table.first_held:
            self.pool.release(table.pages[table.first_held : first])
            table.first_held = first
        if (missing := -(-end // PAGE_SIZE) - len(table.pages)) <= 0:
            return True
        fresh = self.pool.acquire(missing)
        table.pages.extend(fresh or ())
        return fresh is not None

    def places(self, sequence: Sequence, end: int) -> "array[int]":
        return self._tables[sequence].pages[:]

    def commit(self, sequence: Sequence) -> None:
        table = self._tables[sequence]
        full = min(sequence.cached, len(sequence.tokens), sequence.shareable) // PAGE_SIZE
        if full > table.published:
            # Usable even within this step, since each layer writes all its keys before any attention reads them.
            digests = sequence.digests(full)
            for index in range(max(table.published, table.first_held), full):
                self.pool.publish(table.pages[index], digests[index])
            table.published = full

    def retract(self, digests: list[bytes]) -> None:
        for digest in digests:
            self.pool.retract(digest)

    def release(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.pool.release(table.pages[table.first_held :])

    def _first_page(self, position: int) -> int:
        return first_visible(position, self._window) // PAGE_SIZE
