"""The activation and the rounding for the next product, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs
from fp8.numbers.kernels.operands import Output, Source, Target, column_range, load_row, store_row
from fp8.numbers.kernels.rows import map_rows
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.activations import Activation, Gates


def activate(x: Product, activation: Activation, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    rows, cols = x.shape
    output = Output(rows, cols // (1 + activation.gated), dtype, x.parts.device, rounding)
    map_rows(_activate_kernel, x, output, activation.function.value, activation.gated)
    return output.result()


def gate_heads(heads: Tensor, product: Product, gates: Gates, rounding: Rounding | None) -> Activations:
    assert heads.is_contiguous()
    output = Output(heads.shape[0], heads.shape[1], heads.dtype, heads.device, rounding)
    map_rows(_gate_heads_kernel, product, output, heads, gates.function.value, *gates[1:])
    return output.result()


def soft_cap(x: Product, gain: float, cap: float) -> Tensor:
    output = Output(x.shape[0], x.shape[1], torch.float32, x.parts.device, None)
    map_rows(_soft_cap_kernel, x, output, gain, cap)
    return output.data


@triton.jit
def _activate_kernel(
    source: Source,
    target: Target,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + column_range(BLOCK)
    mask = columns < target.COLS
    values = apply(FUNCTION, load_row(source, columns, mask))
    if GATED:
        values *= load_row(source, columns + target.COLS, mask)
    store_row(target, values, first_column)


@triton.jit
def _gate_heads_kernel(
    product: Source,
    target: Target,
    heads: tl.tensor,
    FUNCTION: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    ONE_PER_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + column_range(BLOCK)
    mask = columns < target.COLS
    values = tl.load(heads + tl.program_id(0).to(tl.int64) * target.COLS + columns, mask, 0.0).to(tl.float32)
    places = columns // SIZE * STRIDE if ONE_PER_HEAD else columns + columns // SIZE * (STRIDE - SIZE)
    store_row(target, values * apply(FUNCTION, load_row(product, places + FIRST, mask)), first_column)


@triton.jit
def _soft_cap_kernel(
    source: Source, target: Target, GAIN: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + column_range(BLOCK)
    values = load_row(source, columns, columns < target.COLS)
    store_row(target, (2 * CAP) * sigmoid(values * (2 * GAIN / CAP)) - CAP, first_column)


@triton.jit
def apply(FUNCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if FUNCTION == "silu":
        result = x * sigmoid(x)
    elif FUNCTION == "gelu":
        result = x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))  # (1 + tanh(y)) / 2 = sigmoid(2y)
    elif FUNCTION == "squared_relu":
        result = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "sigmoid":
        result = sigmoid(x)
    else:
        tl.static_assert(FUNCTION == "softplus")
        result = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # Two instructions of the special function unit. tl.sigmoid adds as many again to care for subnormal numbers.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root
