"""Which tokens one step holds, and the index tables that the attention kernels read."""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.attention.parts import Readers, split_rows

QUERY_TILE = 128
# Prefill reads keys in whole tiles, so each context is padded with zeros to a multiple of this.
CONTEXT_MULTIPLE = 128
# With FP8 operands, the keys this near a query stay in 16 bits, as do the first: nearly all weight falls on those.
NEAR_KEYS = 2048


class Span(NamedTuple):
    """`length` consecutive tokens of one sequence, from position `start`."""

    start: int
    length: int
    pages: "array[int]"  # The sequence's pages, in order, as 32-bit integers. None before its window is read.


class Room(NamedTuple):
    """What a step's tables are sized for. A CUDA graph fixes that, so the spans may need less.

    Rows are ordered: one-token spans, longer spans, padding. The kernels for single tokens run first, and take their
    other rows for padding. Those for longer spans run only if there are more rows than that.
    """

    rows: int
    decode_rows: int
    longer_spans: int = 0  # With none, the tables of longer spans are as large as these need.
    context_tokens: int = 0  # Of the longer spans together, each padded to `CONTEXT_MULTIPLE`.
    batch_invariant: bool = False  # Whether a row's work is divided by its own length alone.

    @classmethod
    def fitting(cls, lengths: Sequence[int]) -> Self:
        return cls(sum(lengths), lengths.count(1))


@dataclass(frozen=True, slots=True, eq=False)
class AttentionBatch:
    """Rows are ordered as `Room` says. All tables are int32."""

    spans: Sequence[Span]
    window: int | None  # A token sees this many positions, itself included, or all.
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page * PAGE_SIZE + offset, or -1 for padding.
    part_starts: Tensor  # [decode_rows + 1]: each row's range in `parts`.
    stream_starts: Tensor  # [streams + 1]: each stream's range in `parts`.
    parts: Tensor  # [parts, 5]: row (-1 if unused), two fractions of the row, the row's length, its start in `pages`.
    # [tiles, 4]: first row, row count (0 if unused), first position, place of position 0 in `context_pages`.
    query_tiles: Tensor
    context_pages: Tensor  # [pages, 2]: page, tokens in it (-1 if unused). The longer spans' contexts, in turn.
    tile_uses: Tensor  # [tiles of those, 2]: whether it is near to some query, and whether it is far from one.
    pages: Tensor  # The one-token spans' pages, one after another.
    # Steps with prompts round their results to 16 bits before FP8. With this, all steps do.
    batch_invariant: bool = field(default=False, kw_only=True)
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def once(self, derive: Callable[..., Any], *arguments: Hashable) -> Any:
        """`derive(self, *arguments)`, computed for the first layer and kept for the others."""
        key = (derive, *arguments)
        if key not in self._derived:
            self._derived[key] = derive(self, *arguments)
        return self._derived[key]

    @property
    def decode_rows(self) -> int:
        return self.part_starts.shape[0] - 1

    @property
    def streams(self) -> int:
        return self.stream_starts.shape[0] - 1


def first_visible(position: int, window: int | None) -> int:
    return max(position + 1 - window, 0) if window else 0


def far_tiles(position: int) -> int:
    """How many tiles of keys, after the first, are far from the tile of queries that begins at `position`."""
    return max((position - NEAR_KEYS) // CONTEXT_MULTIPLE - 1, 0)


def attention_tables(
    spans: Sequence[Span], room: Room, readers: Readers, window: int | None, pages_from: int = 0
) -> dict[str, np.ndarray]:
    """The tables of an `AttentionBatch`. In a graph's room, only the last one's size depends on `spans`."""
    singles = [span for span in spans if span.length == 1]
    chunks = spans[len(singles) :]
    assert len(singles) <= room.decode_rows and all(span.length > 1 for span in chunks)

    lengths = np.zeros(room.decode_rows, np.int32)
    lengths[: len(singles)] = [span.start + 1 for span in singles]
    pages = np.frombuffer(b"".join([span.pages for span in singles]), np.int32)
    page_starts = np.zeros(room.decode_rows, np.int32)
    page_starts[1 : len(singles)] = np.cumsum([len(span.pages) for span in singles[:-1]])
    last = lengths[: len(singles)] - 1
    positions: list[np.ndarray] = [last]
    slots = [pages[page_starts[: len(singles)] + last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE]
    for span in chunks:
        places = np.arange(span.start, span.start + span.length)
        positions.append(places)
        slots.append(np.array(span.pages)[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE)

    query_tiles, context_pages, tile_uses = _tile_chunks(chunks, len(singles), window)
    return {
        "positions": padded_table(np.concatenate(positions), room.rows, 0),
        "slots": padded_table(np.concatenate(slots), room.rows, -1),
        **split_rows(lengths, page_starts + pages_from, readers, window, room.batch_invariant),
        "query_tiles": padded_table(query_tiles, room.longer_spans and room.longer_spans + room.rows // QUERY_TILE, 0),
        "context_pages": padded_table(context_pages, room.context_tokens // PAGE_SIZE, -1),
        "tile_uses": padded_table(tile_uses, room.context_tokens // CONTEXT_MULTIPLE, 0),
        "pages": pages,
    }


def padded_table(table: np.ndarray, least_rows: int, fill: int) -> np.ndarray:
    if len(table) >= least_rows:
        return table
    padded = np.full((least_rows, *table.shape[1:]), fill, np.int32)
    padded[: len(table)] = table
    return padded


def upload(tables: Mapping[str, np.ndarray], device: torch.device, into: Tensor | None = None) -> dict[str, Tensor]:
    """Send all tables in one copy that does not wait for the device. `into` gives them fixed addresses."""
    # Triton compiles another kernel for a pointer that is not 16-byte aligned.
    sizes = [-(-table.size // 4) * 4 for table in tables.values()]
    host = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    flat, offset = host.numpy(), 0
    for table, size in zip(tables.values(), sizes, strict=True):
        flat[offset : offset + table.size] = table.ravel()
        offset += size
    sent = host.to(device, non_blocking=True) if into is None else into[:offset].copy_(host, non_blocking=True)
    pieces = zip(tables.items(), sent.split(sizes), strict=True)
    return {name: piece[: table.size].view(table.shape) for (name, table), piece in pieces}


def _tile_chunks(chunks: Sequence[Span], first_row: int, window: int | None) -> tuple[np.ndarray, ...]:
    tiles: list[tuple[int, int, int, int]] = []
    contexts = [np.empty((0, 2), np.int32)]
    uses = [np.empty((0, 2), np.int32)]
    context_start = 0
    for span in chunks:
        end = span.start + span.length
        first = first_visible(span.start, window)
        skipped = first // CONTEXT_MULTIPLE * CONTEXT_MULTIPLE // PAGE_SIZE
        tiles += [
            (first_row + offset, min(QUERY_TILE, span.length - offset), span.start + offset, context_start - skipped)
            for offset in range(0, span.length, QUERY_TILE)
        ]
        context = np.zeros((-(-end // CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE // PAGE_SIZE - skipped, 2), np.int32)
        used = np.arange(first // PAGE_SIZE, -(-end // PAGE_SIZE))
        context[used - skipped, 0] = np.asarray(span.pages)[used]
        context[used - skipped, 1] = np.minimum(end - used * PAGE_SIZE, PAGE_SIZE)
        contexts.append(context)
        use = np.full((len(context) * PAGE_SIZE // CONTEXT_MULTIPLE, 2), (1, 0), np.int32)
        if not window:
            use[1 : 1 + far_tiles(span.start), 0] = 0
            use[1 : 1 + far_tiles(tiles[-1][2]), 1] = 1
        uses.append(use)
        first_row += span.length
        context_start += len(context)
    # Late positions have the most keys to read. Starting them first keeps the GPU full to the end.
    tiles.sort(key=lambda tile: -tile[2])
    return np.array(tiles, np.int32).reshape(-1, 4), np.concatenate(contexts), np.concatenate(uses)
