"""Cutting the contexts of single tokens into parts, which programs read at once and a last kernel merges."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from fp8.numbers.hardware import Hardware
from fp8.ops.attention.kv_cache import PAGE_SIZE

# A part's two ends are fractions of its row's pages, in so many bits. They hold when the device lengthens the row.
FRACTION_BITS = 30
# Decode attention's programs that a large GPU runs at once. A few more would leave most of it idle while they finish.
DECODE_WAVE = 1024
MOST_PARTS_PER_ROW = 64
# For batch invariance a row has a part for every so many pages, up to this many. Each part costs about as much
# as two pages, so long ones suit batches, where short ones would suit a single row.
INVARIANT_PART_PAGES = 20
MOST_INVARIANT_PARTS = 12
STREAMED_HEADS = 4  # The KV heads that one program of Hopper's streaming kernel reads.
LEAST_STREAMED_ROWS = 16  # With fewer, that kernel's slower start outweighs its faster reading.


class Readers(NamedTuple):
    """The programs that will read the parts."""

    kv_heads: int
    streams: int = 0  # If any, the pages are shared out among so many, which each take one part after another.

    @classmethod
    def of(cls, kv_heads: int, head_size: int, hardware: Hardware) -> "Readers":
        can_stream = hardware.capability == 90 and kv_heads % STREAMED_HEADS == 0 and head_size in (64, 128)
        return cls(kv_heads, hardware.processors * STREAMED_HEADS // kv_heads if can_stream else 0)


class _Cuts(NamedTuple):
    """Each part has the stretch of its owner's row from `begins / wholes` to `ends / wholes`."""

    owners: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    wholes: np.ndarray
    room: int  # The most parts that so many rows can have.


def split_rows(
    lengths: np.ndarray, page_starts: np.ndarray, readers: Readers, window: int | None, batch_invariant: bool
) -> dict[str, np.ndarray]:
    """The tables of an `AttentionBatch` that tell of parts. Their sizes depend on the number of rows alone."""
    rows = len(lengths)
    page_counts = -(-lengths.astype(np.int64) // PAGE_SIZE)
    if window:
        page_counts -= np.maximum(lengths - window, 0) // PAGE_SIZE
    # Edges count the pages of all rows in turn.
    row_edges = np.concatenate(([0], np.cumsum(page_counts)))
    streams = readers.streams if batch_invariant or rows >= LEAST_STREAMED_ROWS else 0
    stream_edges = _share_out(page_counts, streams) if streams else row_edges[:1]
    if batch_invariant:
        counts = np.minimum(-(-page_counts // INVARIANT_PART_PAGES), MOST_INVARIANT_PARTS)
        cuts = _cut_evenly(counts, rows * MOST_INVARIANT_PARTS)
    elif streams:
        cuts = _cut_between_streams(row_edges, stream_edges)
    else:
        cuts = _cut_evenly(*_count_parts(page_counts, readers.kv_heads))

    owners = cuts.owners
    begins, ends = (-(-(each << FRACTION_BITS) // cuts.wholes) for each in (cuts.begins, cuts.ends))
    parts = np.full((cuts.room, 5), -1, np.int32)
    parts[: len(owners)] = np.stack((owners, begins, ends, lengths[owners], page_starts[owners]), axis=1)
    part_edges = row_edges[owners] + page_counts[owners] * cuts.begins // cuts.wholes
    return {
        "part_starts": np.searchsorted(part_edges, row_edges),
        "stream_starts": np.searchsorted(part_edges, stream_edges),
        "parts": parts,
    }


def _cut_evenly(counts: np.ndarray, room: int) -> _Cuts:
    owners = np.repeat(np.arange(len(counts)), counts)
    indices = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return _Cuts(owners, indices, indices + 1, counts[owners], room)


def _cut_between_streams(row_edges: np.ndarray, stream_edges: np.ndarray) -> _Cuts:
    edges = np.union1d(row_edges, stream_edges)
    owners = np.searchsorted(row_edges, edges[:-1], "right") - 1
    firsts = row_edges[owners]
    room = len(row_edges) + len(stream_edges) - 2
    return _Cuts(owners, edges[:-1] - firsts, edges[1:] - firsts, np.diff(row_edges)[owners], room)


def _least_part(page_counts: np.ndarray) -> int:
    """One program merges a row's parts in turn, so more of them pay only as the square root of its length."""
    return math.isqrt(int(page_counts.max(initial=1)) // 4) + 1


def _share_out(page_counts: np.ndarray, streams: int) -> np.ndarray:
    """Equal shares, wherever rows end, so that all streams finish together."""
    total = int(page_counts.sum())
    used = min(max(total // _least_part(page_counts), 1), streams)
    return np.minimum(np.arange(streams + 1), used) * total // used


def _count_parts(page_counts: np.ndarray, kv_heads: int) -> tuple[np.ndarray, int]:
    """For each row, so that a long one does not hold up the others. Also the most that so many rows can have."""
    rows = len(page_counts)
    wave = max(DECODE_WAVE // kv_heads, 1)
    room = min(-(-2 * rows // wave) * wave, rows * MOST_PARTS_PER_ROW)
    sizes = range(_least_part(page_counts), int(page_counts.max(initial=1)) + 2)
    pages_per_part = sizes[bisect_left(sizes, True, key=lambda size: -(-page_counts // size).sum() <= room)]
    return -(-page_counts // pages_per_part), room
