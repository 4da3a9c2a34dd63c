"""Lookup, with a program for each text."""

import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import power_of_two_above
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.lookup import LONGEST_MATCH

BLOCK = 2048


def look_up(history: Tensor, batch: AttentionBatch, newest: Tensor, count: int) -> Tensor:
    guesses = newest.new_empty((len(newest), power_of_two_above(max(count, 16))))
    tables = (batch.positions, batch.slots, batch.part_starts, batch.parts, batch.pages)
    _look_up_kernel[(len(newest),)](
        history, *tables, newest, guesses, guesses.shape[1], LONGEST_MATCH, PAGE_SIZE, BLOCK, num_warps=8
    )
    return guesses[:, :count]


@triton.jit
def _token_at(
    history: tl.tensor, pages: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    return tl.load(history + tl.load(pages + position // PAGE, mask, 0) * PAGE + position % PAGE, mask, -1)


@triton.jit
def _look_up_kernel(
    history: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    part_starts: tl.tensor,
    parts: tl.tensor,
    pages: tl.tensor,
    newest: tl.tensor,
    guesses: tl.tensor,
    COUNT: tl.constexpr,
    LONGEST: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    real = tl.load(slots + row) >= 0
    held = tl.where(real, tl.load(positions + row) + 1, 0)
    pages += tl.load(parts + 5 * tl.load(part_starts + row) + 4, real, 0)
    token = tl.load(newest + row)
    # A match's merit is its length, and then its position.
    merits = tl.zeros((BLOCK,), tl.int64) + held - 1
    for start in range(0, held, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        same = (ends < held) & (_token_at(history, pages, ends, ends < held, PAGE) == token)
        candidates = same
        lengths = same.to(tl.int64)
        for back in tl.static_range(1, LONGEST):
            wanted = _token_at(history, pages, held - back, held >= back, PAGE)
            earlier = _token_at(history, pages, ends - back, candidates & (ends >= back), PAGE)
            same &= (ends >= back) & (earlier == wanted)
            lengths += same.to(tl.int64)
        merits = tl.maximum(merits, tl.where(candidates, (lengths << 32) + ends, -1))
    first = tl.max(merits).to(tl.int32) + 1
    places = first + tl.arange(0, COUNT) % (held + 1 - first)
    found = _token_at(history, pages, places, places < held, PAGE)
    tl.store(guesses + row * COUNT + tl.arange(0, COUNT), tl.where(places < held, found, token))
