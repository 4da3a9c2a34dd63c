"""Attention for a step that may hold both single tokens and prompt chunks."""

from dataclasses import replace

import torch
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.operands import Output
from fp8.numbers.kernels.rows import quantize
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention import hopper_kernel, prefill_kernel
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.decode_kernel import attend_single_tokens
from fp8.ops.attention.kv_cache import KvCache

# A scale for the whole row leaves its merging to one program, whose registers hold no more than this.
WIDEST_FUSED_ROW = 4096
# Picking the wanted tiles takes several launches, and a small step has few to leave out.
MOST_UNPICKED_ROWS = 2048


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, rounding: Rounding | None, wanted: Tensor | None = None
) -> Activations:
    rows, heads, size = queries.shape
    # A prefill program sees one head, too little to scale a row, so a step with chunks rounds afterwards.
    fused = rows == batch.decode_rows and size.bit_count() == 1
    if rounding and rounding.granularity == "row" and rounding.scale is None:
        fused &= heads * size <= WIDEST_FUSED_ROW
    output = Output(rows, heads * size, queries.dtype, queries.device, rounding if fused else None)
    if batch.decode_rows:
        attend_single_tokens(queries, cache, batch, output)
    if fused:
        return output.result()
    if rows > batch.decode_rows:
        if wanted is not None and rows > MOST_UNPICKED_ROWS:
            batch = replace(batch, query_tiles=_tiles_holding(wanted, batch.query_tiles))
        on_hopper = hardware_of(queries.device).capability == 90 and size in hopper_kernel.HEAD_SIZES
        (hopper_kernel if on_hopper else prefill_kernel).attend_chunks(queries, cache, batch, output.data)
    return quantize(output.data, rounding)


def _tiles_holding(rows: Tensor, tiles: Tensor) -> Tensor:
    """The others become unused. They go last, since the first unused tile ends a program's work."""
    first_row, count, position, _ = tiles.split(1, dim=1)
    held = ((rows >= first_row) & (rows < first_row + count)).any(1, keepdim=True)
    return (tiles * held)[torch.where(held, position, -1).flatten().argsort(descending=True)]
