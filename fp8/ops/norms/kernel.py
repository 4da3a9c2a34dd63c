"""The residual's update, its norm and the rounding for the next product, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, most_warps, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Output, Source, Target, column_range, load_row, source_of, store_row
from fp8.numbers.kernels.rows import ELEMENTS_PER_THREAD
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.norms import Norm, NormedUpdate, Update


def add_norm_twice(
    residual: Tensor, update: Update | None, norm: Norm | None, rounding: Rounding | None
) -> tuple[Tensor, Activations]:
    plain = torch.empty_like(residual)
    return plain, add_norm(residual, update, norm, rounding, plain)


def add_norm(
    residual: Tensor, update: Update | None, norm: Norm | None, rounding: Rounding | None, plain: Tensor | None = None
) -> Activations:
    rows, cols = residual.shape
    assert residual.is_contiguous()
    product, update_norm, gain = update if isinstance(update, NormedUpdate) else (update, None, None)
    output = Output(rows, cols, residual.dtype, residual.device, rounding)
    block = max(power_of_two_above(cols), output.group)
    warps = warps_for(block, ELEMENTS_PER_THREAD)
    if product and len(product.parts) > 1 and product.parts.itemsize == 4:
        # Only few rows have their sums split, and then a row's time is that of its loads.
        warps = min(2 * warps, most_warps(residual.device))
    _add_norm_kernel[(rows,)](
        residual,
        product and source_of(product),
        *(update_norm or (None, None)),
        gain,
        *(norm or (None, None)),
        output.target,
        plain,
        product is not None,
        block,
        num_warps=warps,
        **launch_options(residual.device),
    )
    return output.result()


def sum_of_norms(first: Product, second: Product, norms: tuple[Norm, Norm]) -> Product:
    rows, cols = first.shape
    output = Output(rows, cols, torch.float32, first.parts.device, None)
    block = power_of_two_above(cols)
    _sum_of_norms_kernel[(rows,)](
        source_of(first),
        *norms[0],
        source_of(second),
        *norms[1],
        output.target,
        block,
        num_warps=warps_for(block, ELEMENTS_PER_THREAD),
        **launch_options(first.parts.device),
    )
    return Product(output.data[None])


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    update: Source,
    update_weight: tl.tensor,
    update_eps: tl.tensor,
    sum_gain: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    target: Target,
    plain: tl.tensor,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = column_range(BLOCK)
    mask = columns < target.COLS
    if weight is not None:
        gains = tl.load(weight + columns, mask, 0.0)
    if update_weight is not None:
        update_gains = tl.load(update_weight + columns, mask, 0.0)
    if sum_gain is not None:
        gain = tl.load(sum_gain).to(tl.float32)
    await_inputs(EARLY)
    places = residual + tl.program_id(0).to(tl.int64) * target.COLS + columns
    hidden = tl.load(places, mask, 0.0)
    if ADDS:
        added = load_row(update, columns, mask)
        if update_weight is not None:
            added = _normalize(added, update_gains, update_eps, target.COLS)
        total = hidden.to(tl.float32) + added
        if sum_gain is not None:
            total *= gain
        hidden = total.to(hidden.dtype)
        tl.store(places, hidden, mask)
    values = hidden.to(tl.float32)
    if weight is not None:
        values = _normalize(values, gains, eps, target.COLS)
    if plain is not None:
        tl.store(plain + tl.program_id(0).to(tl.int64) * target.COLS + columns, values.to(hidden.dtype), mask)
    store_row(target, values, 0)


@triton.jit
def _sum_of_norms_kernel(
    first: Source,
    first_weight: tl.tensor,
    first_eps: tl.tensor,
    second: Source,
    second_weight: tl.tensor,
    second_eps: tl.tensor,
    target: Target,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = column_range(BLOCK)
    mask = columns < target.COLS
    first_gains = tl.load(first_weight + columns, mask, 0.0)
    second_gains = tl.load(second_weight + columns, mask, 0.0)
    await_inputs(EARLY)
    total = _normalize(load_row(first, columns, mask), first_gains, first_eps, target.COLS)
    total += _normalize(load_row(second, columns, mask), second_gains, second_eps, target.COLS)
    store_row(target, total, 0)


@triton.jit
def _normalize(values: tl.tensor, gains: tl.tensor, eps: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values) / COLS + eps) * gains.to(tl.float32)
