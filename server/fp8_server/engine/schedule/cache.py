"""The one cache manager. The scheduler asks it for room, and knows no kind of state."""

from array import array
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.page_tables import PageTables
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.engine.schedule.slots import SlotTables
from fp8_server.model.blocks.state import PageKind, SlotKind


class Allocator(Protocol):
    """Hands out the units of one kind of state. `digests` stand for a sequence's first pages of tokens."""

    def __init__(self, kind: Any, units: int) -> None: ...

    @staticmethod
    def bounds(kind: Any, limits: StepLimits) -> range | None:
        """From the fewest units that serve any context to the most that are of use. None if it grows with contexts."""

    @property
    def held_tokens(self) -> int: ...

    def match(self, digests: list[bytes]) -> int:
        """The most of these pages after which a sequence could go on from what is cached."""

    def expects(self, digests: list[bytes]) -> bool:
        """Whether a running sequence is about to make one of these findable."""

    def share(self, sequence: Sequence, digests: list[bytes], seen: int) -> None:
        """Begin a sequence after a prefix that matched. Some kind has `seen` so many of its pages before."""

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Make room for running its positions from `cached` to `end`, if there is any."""

    def places(self, sequence: Sequence, end: int) -> "array[int]":
        """Where the step that was reserved for finds its state. That step will run."""

    def commit(self, sequence: Sequence) -> None:
        """Make findable what it holds up to `cached`."""

    def retract(self, digests: list[bytes]) -> None:
        """Make whatever is cached under these digests unfindable. Those who hold it keep it."""

    def release(self, sequence: Sequence) -> None: ...


ALLOCATORS: Mapping[type, type[Allocator]] = MappingProxyType({PageKind: PageTables, SlotKind: SlotTables})


class CacheManager:
    def __init__(self, units: Mapping[Hashable, int], prefix_caching: bool) -> None:
        self._units = units
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forget every sequence and prefix."""
        self.allocators = [ALLOCATORS[type(kind)](kind, count) for kind, count in self._units.items()]

    @property
    def held_tokens(self) -> int:
        return max(allocator.held_tokens for allocator in self.allocators)

    def pair(self, first: Sequence, twin: Sequence) -> None:
        """Let `twin` go on from `first`'s run of the prompt, even with no prefix cache."""
        twin.scoring = first.scoring
        if not self._prefix_caching:
            twin.twins = first.twins = first.twins or first.turn

    def tokens_to_run(self, sequence: Sequence) -> int:
        """If it began now."""
        return sequence.length - len(self._find(self._wanted(sequence))[0]) * PAGE_SIZE

    def match(self, sequence: Sequence) -> bool:
        """Begin `sequence` after the longest prefix that every kind has, unless it should wait for a longer one."""
        sequence.isolated = not self._shares(sequence)
        wanted = self._wanted(sequence)
        digests, seen = self._find(wanted)
        if any(allocator.expects(wanted[len(digests) :]) for allocator in self.allocators):
            return False
        for allocator in self.allocators:
            allocator.share(sequence, digests, seen)
        sequence.cached = len(digests) * PAGE_SIZE
        sequence.borrowed |= bool(digests)
        return True

    def reserve(self, sequence: Sequence, end: int) -> bool:
        return all(allocator.reserve(sequence, end) for allocator in self.allocators)

    def commit(self, sequence: Sequence, end: int) -> tuple["array[int]", ...]:
        """Count its positions up to `end` as cached. Returns, for each kind, where the step will find them."""
        places = tuple([allocator.places(sequence, end) for allocator in self.allocators])
        sequence.cached = end
        if not sequence.isolated:
            for allocator in self.allocators:
                allocator.commit(sequence)
        return places

    def retract(self, sequence: Sequence) -> None:
        """Forget its every prefix, whoever wrote it: a NaN spreads to earlier positions of the same chunk too."""
        digests = sequence.digests(len(sequence.tokens) // PAGE_SIZE)
        for allocator in self.allocators:
            allocator.retract(digests)

    def release(self, sequence: Sequence) -> None:
        """A launched step may still write to what it held. That is safe: the device runs steps in order."""
        for allocator in self.allocators:
            allocator.release(sequence)
        sequence.cached = sequence.verifying = 0

    def _shares(self, sequence: Sequence) -> bool:
        return not sequence.isolated and (self._prefix_caching or sequence.twins is not None)

    def _wanted(self, sequence: Sequence) -> list[bytes]:
        # Positions whose logits are wanted have to run, cached or not.
        unscored = sequence.scoring.unscored
        reusable = unscored.start if unscored else sequence.length - 1
        return sequence.digests(min(reusable, sequence.shareable) // PAGE_SIZE) if self._shares(sequence) else []

    def _find(self, digests: list[bytes]) -> tuple[list[bytes], int]:
        """The leading digests that every kind has, and the most that any has."""
        found = [allocator.match(digests) for allocator in self.allocators]
        seen = max(found)
        while min(found) < len(digests):  # A kind that has a prefix need not have a shorter one.
            digests = digests[: min(found)]
            found = [allocator.match(digests) for allocator in self.allocators]
        return digests, seen
