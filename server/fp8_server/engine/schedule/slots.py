"""Each sequence's slot of recurrent state, and the snapshots by which the prefix cache works on such layers.

A state cannot be wound back, so a prefix is usable only where a snapshot was kept. They are taken where later requests
are likely to branch off. Like cached pages they are evicted when room is needed, so they never keep a request waiting.
"""

from array import array
from dataclasses import dataclass, field

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.recurrent.state import CHUNK, MOST_SNAPSHOTS, Slots
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.pages import PagePool
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.model.blocks.state import SlotKind

# A conversation's next turn parts from this prompt a few tokens before its end, where the template opened the reply.
REPLY_OPENING = 16
SNAPSHOT_INTERVAL = 8192
SPARE_SLOTS = 64


@dataclass(slots=True)
class _Holding:
    source: int | None  # Has the state after the cached positions. None before position 0.
    target: int | None = None  # The sequence's own.
    wanted: dict[int, bytes] = field(default_factory=dict)  # Snapshots still to take: position -> digest.
    # Held until the launched step is followed by another, since a step's spans run at the same time.
    written: dict[bytes, int] = field(default_factory=dict)
    read: list[int] = field(default_factory=list)
    in_reply: bytes | None = None  # The latest snapshot inside the reply, which the next one replaces.


class SlotTables:
    def __init__(self, kind: SlotKind, units: int) -> None:
        self.pool = PagePool(units)
        self._holdings: dict[Sequence, _Holding] = {}

    @staticmethod
    def bounds(kind: SlotKind, limits: StepLimits) -> range:
        return range(1, 3 * limits.sequences + SPARE_SLOTS)

    @property
    def held_tokens(self) -> int:
        return self.pool.count - self.pool.available  # A slot counts as one.

    def match(self, digests: list[bytes]) -> int:
        return next(
            (pages for pages in range(len(digests), 0, -1) if self.pool.find(digests[pages - 1]) is not None), 0
        )

    def expects(self, digests: list[bytes]) -> bool:
        coming = {digest for each in self._holdings.values() for digest in (*each.wanted.values(), *each.written)}
        return not coming.isdisjoint(digests)

    def share(self, sequence: Sequence, digests: list[bytes], seen: int) -> None:
        holding = self._holdings[sequence] = _Holding(self.pool.share(digests[-1]) if digests else None)
        if sequence.isolated:
            return
        start = len(digests) * PAGE_SIZE
        last = (sequence.prompt_length - REPLY_OPENING) // CHUNK * CHUNK
        positions = {last, *range(SNAPSHOT_INTERVAL, last, SNAPSHOT_INTERVAL)}
        if (branch := seen * PAGE_SIZE // CHUNK * CHUNK) > start + CHUNK:
            positions.add(branch)  # Another request began alike, so a third probably will.
        for position in sorted(position for position in positions if position > start):
            digest = sequence.digests(position // PAGE_SIZE)[-1]
            if self.pool.find(digest) is None:
                holding.wanted[position] = digest

    def reserve(self, sequence: Sequence, end: int) -> bool:
        holding = self._holdings[sequence]
        self._settle(holding)
        if holding.target is None and (fresh := self.pool.acquire(1)):
            (holding.target,) = fresh
        return holding.target is not None

    def places(self, sequence: Sequence, end: int) -> "array[int]":
        holding = self._holdings[sequence]
        at_an_edge = sequence.cached % CHUNK == 0 and not sequence.verifying
        if at_an_edge and holding.source == holding.target and not sequence.isolated:
            self._leave_snapshot_behind(sequence, holding)
        assert holding.target is not None
        snapshots = self._snapshots_before(end, holding) if holding.wanted else ()
        slots = Slots(holding.target if holding.source is None else holding.source, holding.target, snapshots)
        if slots.source != slots.target:
            holding.read.append(slots.source)
        holding.source = holding.target
        return slots.to_numbers()

    def commit(self, sequence: Sequence) -> None:
        """Nothing yet: a snapshot can be read only from the step after the one that writes it."""

    def retract(self, digests: list[bytes]) -> None:
        for holding in self._holdings.values():
            holding.read += [holding.written.pop(digest) for digest in holding.written.keys() & digests]
        for digest in digests:
            self.pool.retract(digest)

    def release(self, sequence: Sequence) -> None:
        if holding := self._holdings.pop(sequence, None):
            self._settle(holding)
            self.pool.release({slot for slot in (holding.source, holding.target) if slot is not None})

    def _settle(self, holding: _Holding) -> None:
        if holding.read or holding.written:
            for digest, slot in holding.written.items():
                self.pool.publish(slot, digest)
            self.pool.release([*holding.written.values(), *holding.read])
            holding.written, holding.read = {}, []

    def _leave_snapshot_behind(self, sequence: Sequence, holding: _Holding) -> None:
        """It costs no copy: the slot becomes the snapshot, and the step that reads it writes to another."""
        digest = holding.wanted.pop(sequence.cached, None)
        if digest is None and sequence.prompt_length < sequence.cached <= sequence.shareable:
            if holding.in_reply:
                self.pool.retract(holding.in_reply)
            digest = holding.in_reply = sequence.digests(sequence.cached // PAGE_SIZE)[-1]
        if digest and holding.source is not None and (fresh := self.pool.acquire(1)):
            self.pool.publish(holding.source, digest)
            (holding.target,) = fresh

    def _snapshots_before(self, end: int, holding: _Holding) -> tuple[tuple[int, int], ...]:
        due = {position: holding.wanted.pop(position) for position in list(holding.wanted) if position < end}
        count = min(len(due), MOST_SNAPSHOTS, self.pool.available)
        taken = tuple(zip(list(due)[len(due) - count :], self.pool.acquire(count) or (), strict=True))
        holding.written |= {due[position]: slot for position, slot in taken}
        return taken
