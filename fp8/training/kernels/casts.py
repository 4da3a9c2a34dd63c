"""A matrix's maxima, and its codes in both of the layouts that a linear layer's products read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.formats import largest
from fp8.numbers.kernels.codes import as_argument, encode, format_name, scale_for
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.training.emulation.products import ALIGNMENT
from fp8.training.kernels.numbers import raise_to

# The rows and columns of a program, and its warps.
ABSMAX_TILE = (128, 128, 4)
CAST_TILE = (64, 128, 4)
TRANSPOSE_TILE = (128, 128, 8)


def absmax(x: Tensor, per_axis: bool, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows, cols = x.shape
    # Columns first: their count is aligned, and so the rows' maxima are too.
    maxima = x.new_zeros((cols + rows if per_axis else 1, 1), dtype=torch.float32)
    by_row, by_column = (maxima[cols:], maxima[:cols]) if per_axis else (maxima, maxima)
    *tile, warps = ABSMAX_TILE
    _absmax_kernel[_grid(x, *tile)](x, factors, by_row, by_column, rows, cols, per_axis, *tile, num_warps=warps)
    return by_row, by_column


def cast(
    x: Tensor,
    dtype: torch.dtype,
    row_absmax: Tensor | None,
    column_absmax: Tensor | None,
    factors: Tensor | None = None,
    seen: Tensor | None = None,
) -> tuple[ScaledTensor | None, ScaledTensor | None]:
    rows, cols = x.shape
    padded_rows = rows + -rows % ALIGNMENT
    plain = _empty((rows, cols), dtype, row_absmax)
    transposed = _empty((cols, padded_rows), dtype, column_absmax)
    *tile, warps = CAST_TILE
    _cast_kernel[_grid(x, *tile)](
        x,
        factors,
        seen,
        row_absmax,
        *((as_argument(plain.data), plain.scale) if plain else (None, None)),
        column_absmax,
        *((as_argument(transposed.data), transposed.scale) if transposed else (None, None)),
        rows,
        padded_rows,
        cols,
        any(side is not None and side.scale.numel() > 1 for side in (plain, transposed)),
        largest(dtype),
        format_name(dtype),
        *tile,
        num_warps=warps,
    )
    return plain, transposed


def transpose(codes: Tensor) -> Tensor:
    rows, cols = codes.shape
    out = codes.new_empty((cols, rows))
    *tile, warps = TRANSPOSE_TILE
    source, target = codes.view(torch.uint8), out.view(torch.uint8)
    _transpose_kernel[_grid(codes, *tile)](source, target, rows, cols, *tile, num_warps=warps)
    return out


def _grid(x: Tensor, tile_rows: int, tile_cols: int) -> tuple[int]:
    return (-(-x.shape[0] // tile_rows) * -(-x.shape[1] // tile_cols),)


def _empty(shape: tuple[int, int], dtype: torch.dtype, maxima: Tensor | None) -> ScaledTensor | None:
    if maxima is None:
        return None
    return ScaledTensor._unchecked(maxima.new_empty(shape, dtype=dtype), maxima.new_empty(maxima.shape), None)


@triton.jit
def _tile(cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and column."""
    across = tl.cdiv(cols, COLS)
    return tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLS


@triton.jit
def _places(r: tl.tensor, c: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return r.to(tl.int64)[:, None] * cols + c[None, :], (r < rows)[:, None] & (c < cols)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _absmax_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    PER_AXIS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top, left = _tile(cols, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    places, inside = _places(r, c, rows, cols)
    sizes = tl.abs(tl.load(x + places, inside, 0.0).to(tl.float32))
    if PER_AXIS:
        raise_to(by_column + c, tl.max(sizes, 0), c < cols)
        if factors is not None:
            sizes *= tl.load(factors + c, c < cols, 0.0)[None, :]
        raise_to(by_row + r, tl.max(sizes, 1), r < rows)
    else:
        raise_to(by_row, tl.max(sizes))


@triton.jit(do_not_specialize=["rows"])
def _cast_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    seen: tl.tensor,
    row_absmax: tl.tensor,
    plain: tl.tensor,
    row_scale: tl.tensor,
    column_absmax: tl.tensor,
    transposed: tl.tensor,
    column_scale: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    cols: tl.tensor,
    PER_AXIS: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top, left = _tile(cols, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    places, inside = _places(r, c, rows, cols)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if plain is not None:
        scale = _scales(row_absmax, row_scale, r[:, None], rows, left == 0, PER_AXIS, LIMIT)
        weighted = values if factors is None else values * tl.load(factors + c, c < cols, 0.0)[None, :]
        codes = encode(weighted, scale, LIMIT, FORMAT, plain.dtype.element_ty)
        tl.store(plain + places, codes, inside)
    if transposed is not None:
        scale_t = _scales(column_absmax, column_scale, c[None, :], cols, top == 0, PER_AXIS, LIMIT)
        if PER_AXIS or plain is None:
            codes = encode(values, scale_t, LIMIT, FORMAT, transposed.dtype.element_ty)
        places_t, inside_t = _places(c, r, cols, padded_rows)
        if x.dtype.element_ty.is_fp32() and not PER_AXIS:
            # The ptxas of Triton 3.6 garbles one byte in four of codes that are stored four at a time and transposed.
            tl.store(transposed + places_t, encode(values.T, scale_t, LIMIT, FORMAT, codes.dtype), inside_t)
        else:
            tl.store(transposed + places_t, codes.T, inside_t)
    if seen is not None:
        raise_to(seen, tl.max(tl.abs(values)))


@triton.jit
def _scales(
    maxima: tl.tensor,
    scales: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    PER_AXIS: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Every program computes the scales that it needs, and the first to need one stores it."""
    if PER_AXIS:
        scale = scale_for(tl.load(maxima + at, at < count, 1.0), LIMIT)
        tl.store(scales + at, scale, first & (at < count))
    else:
        scale = scale_for(tl.load(maxima), LIMIT)
        tl.store(scales, scale, tl.program_id(0) == 0)
    return scale


@triton.jit
def _transpose_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    top, left = _tile(cols, ROWS, COLS)
    r, c = top + tl.arange(0, ROWS), left + tl.arange(0, COLS)
    places, inside = _places(r, c, rows, cols)
    places_t, inside_t = _places(c, r, cols, rows)
    tl.store(out + places_t, tl.load(x + places, inside).T, inside_t)
