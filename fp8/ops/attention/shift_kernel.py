"""Moving single tokens to later positions, in one launch."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE

BLOCK = 128


def shift_attention(batch: AttentionBatch, ahead: Tensor, beyond: Tensor | None) -> AttentionBatch:
    """Later kernels read tables before they wait for their inputs, so an ordinary launch must come before them."""
    old = (batch.positions, batch.slots, batch.parts)
    positions, slots, parts = map(torch.empty_like, old)
    counts = (len(positions), batch.decode_rows, len(parts))
    _shift_kernel[(-(-max(counts) // BLOCK),)](
        *old, batch.part_starts, batch.pages, ahead, beyond, positions, slots, parts, *counts, PAGE_SIZE, BLOCK
    )
    return replace(batch, positions=positions, slots=slots, parts=parts)


@triton.jit(do_not_specialize=["row_count", "decode_rows", "part_count"])
def _shift_kernel(
    positions: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    part_starts: tl.tensor,
    pages: tl.tensor,
    ahead: tl.tensor,
    beyond: tl.tensor,
    new_positions: tl.tensor,
    new_slots: tl.tensor,
    new_parts: tl.tensor,
    row_count: tl.tensor,
    decode_rows: tl.tensor,
    part_count: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_row = index < row_count
    steps = tl.load(ahead + index, index < decode_rows, 0)
    moves = steps > 0
    position = tl.load(positions + index, is_row, 0) + steps
    page_start = tl.load(parts + 5 * tl.load(part_starts + index, moves, 0) + 4, moves, 0)
    slot = tl.load(pages + page_start + position // PAGE, moves, 0) * PAGE + position % PAGE
    tl.store(new_positions + index, position, is_row)
    tl.store(new_slots + index, tl.where(moves, slot, tl.load(slots + index, is_row, 0)), is_row)

    is_part = index < part_count
    row = tl.load(parts + 5 * index, is_part, -1)
    growth = tl.load(ahead + row, row >= 0, 0)
    if beyond is not None:
        growth += tl.load(beyond + row, row >= 0, 0)
    for field in tl.static_range(5):
        value = tl.load(parts + 5 * index + field, is_part, 0)
        tl.store(new_parts + 5 * index + field, value + growth if field == 3 else value, is_part)
