"""The expansion and a gated activation in one pass, so that a prompt's widest sums are not written a second time."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.rows import quantize
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput, Rounding
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.ops.activations import Activation
from fp8.ops.activations.kernel import activate, apply
from fp8.ops.lora import kernel
from fp8.ops.lora.kernel import add_ranks, add_splits, load_scaled, read_tile
from fp8.ops.lora.operands import RANK_BLOCK, LoraStack


def activate_updated(
    multiply: Callable[[], Product],
    x: Tensor,
    stack: LoraStack,
    tiles: Tensor,
    activation: Activation,
    rounding: Rounding | None,
) -> Activations:
    tiling = kernel.TILINGS[tiles.shape[1] - 1]
    product, shrunk = kernel.multiply_and_shrink(multiply, x, stack, tiles)
    if not (tiling.activates and activation.gated) or len(product.parts) > 1 or product.bias is not None:
        return activate(kernel.expand(product, shrunk, stack, tiles), activation, x.dtype, rounding)
    splits, rows, modules, most_rank = shrunk.shape
    inner = torch.empty((rows, product.shape[1] // 2), dtype=x.dtype, device=x.device)
    _expand_gated_kernel[(-(-inner.shape[1] // (tiling.outputs * tiling.repeats)), len(tiles))](
        product.parts,
        product.row_scale,
        product.column_scale,
        shrunk,
        stack.b,
        stack.gains,
        stack.ranks,
        tiles,
        inner,
        rows,
        inner.shape[1],
        modules,
        most_rank,
        splits,
        tiles.shape[1] - 1,
        tiling.outputs,
        tiling.repeats,
        tiling.expand_stages,
        RANK_BLOCK,
        activation.function.value,
        num_warps=tiling.expand_warps,
        **launch_options(x.device),
    )
    rounded = quantize(inner, rounding and replace(rounding, kept_as=None))
    if rounding and rounding.kept_as and isinstance(rounded, ScaledTensor):
        return KeptInput.of(rounded, inner.to(rounding.kept_as))
    return rounded


@triton.jit(do_not_specialize=["row_count"])
def _expand_gated_kernel(
    sums: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    gains: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    inner: tl.tensor,
    row_count: tl.tensor,
    INNER: tl.constexpr,
    MODULES: tl.constexpr,  # 1 if gates and values are stored as one.
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    N: tl.constexpr = 2 * INNER
    slot, rank, rows = read_tile(tiles, tl.program_id(1), ranks, HEIGHT)
    exists = rows[:, None] >= 0
    b_rows = b + (slot * MOST_RANK + tl.arange(0, BLOCK)[:, None]) * N
    own_gate = shrunk + rows[:, None] * (MODULES * MOST_RANK) + tl.arange(0, BLOCK)[None, :]
    own_up = own_gate + (MODULES - 1) * MOST_RANK
    stride = row_count * (MODULES * MOST_RANK)
    gate_gain = tl.load(gains + slot * MODULES, rank > 0, 0.0)
    up_gain = tl.load(gains + slot * MODULES + (MODULES - 1), rank > 0, 0.0)
    await_inputs(EARLY)
    if tl.max(rows) >= 0:
        row_factors = 1.0 if row_scale is None else tl.load(row_scale + tl.maximum(rows, 0))[:, None]
        low_gate = add_splits(own_gate, exists & (rank > 0), stride, SPLITS).to(b.dtype.element_ty)
        low_up = add_splits(own_up, exists & (rank > 0), stride, SPLITS).to(b.dtype.element_ty)
        for repeat in tl.range(REPEATS, num_stages=STAGES):
            at = ((tl.program_id(0) * REPEATS + repeat) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
            inside = at < INNER
            gate = tl.dot(low_gate, tl.load(b_rows + at, inside & (rank > 0), 0.0), input_precision="ieee")
            up = tl.dot(low_up, tl.load(b_rows + INNER + at, inside & (rank > 0), 0.0), input_precision="ieee")
            if MOST_RANK > BLOCK:
                gate = add_ranks(gate, own_gate, exists, stride, b_rows + at, inside, rank, N, SPLITS)
                up = add_ranks(up, own_up, exists, stride, b_rows + INNER + at, inside, rank, N, SPLITS)
            gate = gate * gate_gain + load_scaled(sums, row_factors, column_scale, rows, at, INNER, N)
            up = up * up_gain + load_scaled(sums, row_factors, column_scale, rows, INNER + at, N, N)
            tl.store(inner + rows[:, None] * INNER + at, apply(FUNCTION, gate) * up, exists & inside)
