"""The residual's update, its norm and the rounding for the next product, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Output, Source, Target, load_row, source_of, store_row
from fp8.numbers.kernels.rows import ELEMENTS_PER_THREAD
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.norms import Norm


def add_norm_twice(
    residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None
) -> tuple[Tensor, Activations]:
    plain = torch.empty_like(residual)
    return plain, add_norm(residual, update, norm, rounding, plain)


def add_norm(
    residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None, plain: Tensor | None = None
) -> Activations:
    rows, cols = residual.shape
    assert residual.is_contiguous()
    output = Output(rows, cols, residual.dtype, residual.device, rounding)
    block = max(power_of_two_above(cols), output.group)
    _add_norm_kernel[(rows,)](
        residual,
        update and source_of(update),
        norm.weight,
        norm.eps,
        output.target,
        plain,
        update is not None,
        block,
        num_warps=warps_for(block, ELEMENTS_PER_THREAD),
        **launch_options(residual.device),
    )
    return output.result()


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    update: Source,
    weight: tl.tensor,
    eps: tl.tensor,
    target: Target,
    plain: tl.tensor,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    mask = columns < target.COLS
    gains = tl.load(weight + columns, mask, 0.0)
    await_inputs(EARLY)
    places = residual + tl.program_id(0).to(tl.int64) * target.COLS + columns
    hidden = tl.load(places, mask, 0.0)
    if ADDS:
        hidden = (hidden.to(tl.float32) + load_row(update, columns, mask)).to(hidden.dtype)
        tl.store(places, hidden, mask)
    values = hidden.to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values) / target.COLS + eps) * gains.to(tl.float32)
    if plain is not None:
        tl.store(plain + tl.program_id(0).to(tl.int64) * target.COLS + columns, values.to(hidden.dtype), mask)
    store_row(target, values, 0)
