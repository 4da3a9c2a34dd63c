"""Kernels that work along a row, with the rounding for the next product fused in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.kernels.operands import Output, Source, Target, load_row, source_of, store_row
from fp8.product import Product
from fp8.reference import Norm
from fp8.rounding import Activations, Rounding

COLUMNS_PER_PROGRAM = 1024
ELEMENTS_PER_THREAD = 8


def quantize(x: Tensor, rounding: Rounding | None) -> Activations:
    if rounding is None:
        return x
    return _map_rows(Product(x.contiguous()[None]), x.shape[1], x.dtype, rounding, gated=False)


def finish(product: Product, dtype: torch.dtype) -> Tensor:
    pending = (product.row_scale, product.column_scale, product.bias)
    if product.parts.shape[0] == 1 and all(step is None for step in pending):
        return product.parts[0].to(dtype)
    result = _map_rows(product, product.shape[1], dtype, None, gated=False)
    assert isinstance(result, Tensor)
    return result


def swiglu(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    return _map_rows(gate_up, gate_up.shape[1] // 2, dtype, rounding, gated=True)


def add_norm(residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None) -> Activations:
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
        update is not None,
        block,
        num_warps=warps_for(block, ELEMENTS_PER_THREAD),
        **launch_options(residual.device),
    )
    return output.result()


def _map_rows(product: Product, cols: int, dtype: torch.dtype, rounding: Rounding | None, gated: bool) -> Activations:
    rows, device = product.shape[0], product.parts.device
    output = Output(rows, cols, dtype, device, rounding)
    block = power_of_two_above(cols) if output.mode == "row" else max(COLUMNS_PER_PROGRAM, output.group)
    _map_rows_kernel[(rows, -(-cols // block))](
        source_of(product),
        output.target,
        gated,
        block,
        num_warps=warps_for(block, ELEMENTS_PER_THREAD),
        **launch_options(device),
    )
    return output.result()


@triton.jit
def _map_rows_kernel(
    source: Source, target: Target, GATED: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)
    mask = columns < target.COLS
    values = load_row(source, columns, mask)
    if GATED:
        values *= _sigmoid(values) * load_row(source, columns + target.COLS, mask)
    store_row(target, values, first_column)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    # Two instructions of the special function unit. tl.sigmoid adds as many again to care for subnormal numbers.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _add_norm_kernel(
    residual: tl.tensor,
    update: Source,
    weight: tl.tensor,
    eps: tl.tensor,
    target: Target,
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
    store_row(target, values * tl.rsqrt(tl.sum(values * values) / target.COLS + eps) * gains.to(tl.float32), 0)
