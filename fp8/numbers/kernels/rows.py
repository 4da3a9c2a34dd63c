"""Finishing a product and rounding it, a row at a time."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import encode
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Output, Source, Target, column_range, load_at, load_row, source_of, store_row
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding

COLUMNS_PER_PROGRAM = 1024
ELEMENTS_PER_THREAD = 8
WIDE_ROW = 16384
MANY_ROWS = 192


def quantize(x: Tensor, rounding: Rounding | None) -> Activations:
    if rounding is None:
        return x
    output = Output(x.shape[0], x.shape[1], x.dtype, x.device, rounding)
    map_rows(_copy_kernel, Product(x.contiguous()[None]), output)
    return output.result()


def quantize_by_choice(x: Tensor, rounding: Rounding, choices: Tensor) -> Activations:
    output = Output(len(choices), x.shape[1], x.dtype, x.device, replace(rounding, scale=None))
    map_rows(_choice_kernel, Product(x.contiguous()[None]), output, rounding.scale, choices, len(x))
    return output.result()


def add(first: Product, second: Product, dtype: torch.dtype) -> Product:
    output = Output(first.shape[0], first.shape[1], dtype, first.parts.device, None)
    map_rows(_add_kernel, first, output, source_of(second))
    return Product(output.data[None])


def finish(product: Product, dtype: torch.dtype) -> Tensor:
    pending = (product.row_scale, product.column_scale, product.bias)
    if product.parts.shape[0] == 1 and all(step is None for step in pending):
        return product.parts[0].to(dtype)
    output = Output(product.shape[0], product.shape[1], dtype, product.parts.device, None)
    map_rows(_copy_kernel, product, output)
    return output.data


def map_rows(kernel: triton.JITFunction, product: Product, output: Output, *arguments: object) -> None:
    """Launch `kernel(source, target, *arguments, BLOCK, EARLY)` on a grid of rows and blocks of columns."""
    rows, cols = output.data.shape
    block = power_of_two_above(cols) if output.mode == "row" else max(COLUMNS_PER_PROGRAM, output.group)
    options = {"num_warps": warps_for(block, ELEMENTS_PER_THREAD), **launch_options(output.data.device)}
    if block == WIDE_ROW and hardware_of(output.data.device).capability == 90:
        # Of many rows, two are to fit a processor: one loads while one computes. Few rows have one each.
        options |= {"num_warps": 8, "maxnreg": 128} if rows >= MANY_ROWS else {"num_warps": 32}
    kernel[(rows, -(-cols // block))](source_of(product), output.target, *arguments, block, **options)


@triton.jit
def _copy_kernel(source: Source, target: Target, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + column_range(BLOCK)
    store_row(target, load_row(source, columns, columns < target.COLS), first_column)


@triton.jit(do_not_specialize=["source_rows"])
def _choice_kernel(
    source: Source,
    target: Target,
    scales: tl.tensor,
    choices: tl.tensor,
    source_rows: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, columns = tl.program_id(0), column_range(BLOCK)
    values = load_at(source, row % source_rows, columns, columns < target.COLS, source_rows)
    scale = tl.load(scales + tl.load(choices + row))
    tl.store(target.scale + row, scale)
    codes = encode(values, scale, target.LIMIT, target.FORMAT, target.data.dtype.element_ty)
    tl.store(target.data + row.to(tl.int64) * target.COLS + columns, codes, columns < target.COLS)


@triton.jit
def _add_kernel(first: Source, target: Target, second: Source, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    await_inputs(EARLY)
    first_column = tl.program_id(1) * BLOCK
    columns = first_column + column_range(BLOCK)
    mask = columns < target.COLS
    store_row(target, load_row(first, columns, mask) + load_row(second, columns, mask), first_column)
