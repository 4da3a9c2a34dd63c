"""The activation and the rounding for the next product, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs
from fp8.numbers.kernels.operands import Output, Source, Target, load_row, store_row
from fp8.numbers.kernels.rows import map_rows
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding


def swiglu(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    rows, cols = gate_up.shape
    output = Output(rows, cols // 2, dtype, gate_up.parts.device, rounding)
    map_rows(_swiglu_kernel, gate_up, output)
    return output.result()


def gate_heads(attended: Tensor, qkv: Product, head_size: int, rounding: Rounding | None) -> Activations:
    output = Output(attended.shape[0], attended.shape[1], attended.dtype, attended.device, rounding)
    map_rows(_gate_heads_kernel, qkv, output, attended, head_size)
    return output.result()


@triton.jit
def _gate_heads_kernel(
    qkv: Source, target: Target, attended: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)
    mask = columns < target.COLS
    values = tl.load(attended + tl.program_id(0).to(tl.int64) * target.COLS + columns, mask, 0.0).to(tl.float32)
    store_row(target, values * sigmoid(load_row(qkv, columns + (columns // SIZE + 1) * SIZE, mask)), first_column)


@triton.jit
def _swiglu_kernel(source: Source, target: Target, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)
    mask = columns < target.COLS
    gate = load_row(source, columns, mask)
    store_row(target, gate * (sigmoid(gate) * load_row(source, columns + target.COLS, mask)), first_column)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # Two instructions of the special function unit. tl.sigmoid adds as many again to care for subnormal numbers.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root
