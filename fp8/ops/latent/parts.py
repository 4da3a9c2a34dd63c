"""A row's tokens are divided into parts, which programs read at once and a last kernel merges."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8.numbers.kernels.launch import await_inputs
from fp8.ops.attention import page_kernel


class Parts(NamedTuple):
    """The batch's parts, or else `per_row` equal parts of each row's selection."""

    table: Any
    starts: Any
    pages: Any
    selection: Any
    positions: Any
    slots: Any
    KEPT: tl.constexpr  # 0 without a selection.


@triton.jit
def locate_part(
    parts: Parts, part: tl.tensor, per_row: tl.tensor, TOKENS: tl.constexpr, EARLY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its row (-1 if it is unused), the row's pages or selected slots, and its range of tokens, in whole tiles."""
    if parts.KEPT > 0:
        await_inputs(EARLY, RELEASE=False)
        row, index = part // per_row, part % per_row
        length = tl.where(tl.load(parts.slots + row) < 0, 0, tl.minimum(tl.load(parts.positions + row) + 1, parts.KEPT))
        table = parts.selection + row.to(tl.int64) * parts.KEPT
        tiles = (length + TOKENS - 1) // TOKENS
        begin, end = tiles * index // per_row, tiles * (index + 1) // per_row
    else:
        row, length, start, begin, end = page_kernel.locate_part(parts.table, part, 0, TOKENS)
        table = parts.pages + start
        if row < 0 and part == 0:  # A step may hold only padding, and some program must still wait.
            await_inputs(EARLY, RELEASE=False)
    return row, table, begin * TOKENS, tl.minimum(end * TOKENS, length)
