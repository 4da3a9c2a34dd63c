"""One recurrent layer's state, and the tables by which a step finds its sequences there."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from fp8.ops.attention.batch import Room, Span, padded_table
from fp8.ops.attention.shift import Shift

# A prompt is scanned in chunks that begin at multiples of this. Snapshots are taken at their edges.
CHUNK = 64
MOST_SNAPSHOTS = 3  # Within one span.
SPAN_FIELDS = 5 + 2 * (MOST_SNAPSHOTS + 1)


class RecurrentCache(NamedTuple):
    """A slot is never cleared: nothing is read for positions before 0. Unwritten places hold anything."""

    states: Tensor  # [slots, heads, key size, value size]
    # [slots, convolution's width + most drafts, channels]: its last inputs, each at its position modulo that length.
    # Unlike a shift register, such a ring can be read by several programs while one of them adds to it.
    inputs: Tensor
    # float32 [slots, 2 * most drafts + 1, channels + 2 * heads]: a ring of what each position does to the state. Drafts
    # never reach `states` in their own step. The next step applies those that were accepted, from here.
    journal: Tensor | None = None


class Slots(NamedTuple):
    """Where one span's state comes from and goes to. A `Span` carries it as numbers, in place of pages."""

    source: int
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # In order: a position inside the span, and a slot for the state there.

    def to_numbers(self) -> "array[int]":
        return array("i", (self.source, self.target, *(number for pair in self.snapshots for number in pair)))

    @classmethod
    def of(cls, span: Span) -> Self:
        numbers = span.pages
        return cls(numbers[0], numbers[1], tuple(zip(numbers[2::2], numbers[3::2], strict=True)))


@dataclass(frozen=True, slots=True, eq=False)
class RecurrentBatch:
    """Rows are ordered as `Room` says. All tables are int32."""

    spans: Sequence[Span]
    singles: Tensor  # [decode rows, 3]: position, source slot, target slot (-1 for padding).
    # [longer spans, SPAN_FIELDS]: first row, start, source slot, first chunk, how many saves, and each save's position
    # and slot. The last save is at the span's end, and an unused entry has none.
    longer: Tensor
    chunks: Tensor  # [chunks]: its span's index in `longer`, or -1 if it is unused.
    # With speculation. Its `ahead` is also how many accepted drafts a sequence's state has yet to take in.
    shift: Shift | None = None

    @property
    def decode_rows(self) -> int:
        return self.singles.shape[0]


def shift_recurrent(batch: RecurrentBatch, shift: Shift) -> RecurrentBatch:
    return replace(batch, shift=shift)


def recurrent_tables(spans: Sequence[Span], room: Room) -> dict[str, np.ndarray]:
    singles = np.full((room.decode_rows, 3), -1, np.int32)
    if numbers := [(span.start, span.pages[0], span.pages[1]) for span in spans if span.length == 1]:
        singles[: len(numbers)] = numbers
    longer = np.zeros((max(len(spans) - len(numbers), room.longer_spans), SPAN_FIELDS), np.int32)
    chunks: list[int] = []
    row = len(numbers)
    for index, span in enumerate(spans[len(numbers) :]):
        slots = Slots.of(span)
        end = span.start + span.length
        saves = [number for save in (*slots.snapshots, (end, slots.target)) for number in save]
        longer[index, : 5 + len(saves)] = (row, span.start, slots.source, len(chunks), len(saves) // 2, *saves)
        chunks += [index] * (-(-end // CHUNK) - span.start // CHUNK)
        row += span.length
    most_chunks = room.longer_spans and 2 * room.longer_spans + room.rows // CHUNK
    return {"singles": singles, "longer": longer, "chunks": padded_table(np.array(chunks, np.int32), most_chunks, -1)}
