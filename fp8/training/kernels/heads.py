"""Attention's operands as codes, in the two layouts that its products read.

Every sequence is padded with zeros to whole tiles, so that the main kernels load without masks.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8.numbers.formats import largest
from fp8.numbers.kernels.codes import as_argument, encode, format_name, scale_for, widen
from fp8.training.kernels.numbers import raise_to
from fp8.training.problem import Span

TILE = 128
_TILE = tl.constexpr(TILE)
CAST_TOKENS, CAST_WARPS = 64, 4


class Heads(NamedTuple):
    plain: Tensor  # [heads * padded tokens, size]
    transposed: Tensor  # [heads * size, padded tokens], with the tokens in `operand_order`.
    scale: Tensor  # [sequences, heads]


def tile_table(own: tuple[Span, ...], other: tuple[Span, ...], device: torch.device) -> Tensor:
    """A row for each tile of `own`, as `locate` reads it. `other` is the keys for queries, and the reverse."""
    other_starts = accumulate((span.length + -span.length % TILE for span in other), initial=0)
    rows = [
        (sequence, span.row, span.start, span.length, position, other_start, opposite.length)
        for sequence, (span, opposite, other_start) in enumerate(zip(own, other, other_starts, strict=False))
        for position in range(0, span.length, TILE)
    ]
    return torch.tensor(rows, dtype=torch.int32).to(device, non_blocking=True)


def token_tiles(plain: Tensor, tokens: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(as_argument(plain), [tokens, plain.shape[1]])


def transposed_tiles(transposed: Tensor, size: int, tokens: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(as_argument(transposed), [size, tokens])


def cast_heads(
    x: Tensor,
    scale: Tensor | None,
    table: Tensor,
    sequences: int,
    dtype: torch.dtype,
    means: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Heads:
    """`means` is for the output's gradient: the output, v's scale, and where to put each token's mean of dO V^T."""
    x = x if x.stride(3) == 1 else x.contiguous()
    _, heads, _, size = x.shape
    tokens = len(table) * TILE
    maxima = None
    if scale is None:
        maxima = x.new_zeros((sequences, heads), dtype=torch.float32)
        scale = torch.empty_like(maxima)
        _head_absmax_kernel[(len(table) * heads,)](x, x.stride()[:3], table, maxima, heads, size, num_warps=8)
    plain = x.new_empty((heads * tokens, size), dtype=dtype)
    transposed = x.new_empty((heads * size, tokens), dtype=dtype)
    out, value_scale, results = means or (None, None, None)
    _head_cast_kernel[(tokens // CAST_TOKENS * heads,)](
        x,
        x.stride()[:3],
        table,
        maxima,
        scale,
        as_argument(plain),
        as_argument(transposed),
        out,
        None if out is None else out.stride()[:3],
        value_scale,
        results,
        tokens,
        heads,
        1 if value_scale is None else heads // value_scale.shape[1],
        size,
        largest(dtype),
        format_name(dtype),
        CAST_TOKENS,
        num_warps=CAST_WARPS,
    )
    return Heads(plain, transposed, scale)


@triton.jit
def locate(table: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of the padded token `at`: its sequence, its position there, and the other side's padded start and length."""
    entry = table + at // _TILE * 7
    return tl.load(entry), tl.load(entry + 4) + at % _TILE, tl.load(entry + 5), tl.load(entry + 6)


@triton.jit
def places_of(
    x: tl.tensor,
    strides: tl.tuple,
    table: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    TOKENS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the padded tokens from `at` on lie in `x` [batch, heads, tokens, size], and which of them exist."""
    entry = table + at // _TILE * 7
    positions = tl.load(entry + 4) + at % _TILE + tl.arange(0, TOKENS)
    start = x + tl.load(entry + 1).to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    tokens = (tl.load(entry + 2) + positions).to(tl.int64)
    return start + tokens[:, None] * strides[2] + tl.arange(0, SIZE)[None, :], positions < tl.load(entry + 3)


@triton.jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """`x` with each 16 columns reordered. A product is the same when both operands' summed axes are.

    On Hopper a thread holds pairs of a product's columns, but fours of an FP8 operand's. In this order, one product's
    result feeds the next without moving between threads.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLS: tl.constexpr = x.shape[1]
    return x.reshape(ROWS, COLS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLS)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`a @ b.T`. Callers add it to their sums apart: the tensor cores' own running sums lose small terms."""
    if a.dtype.is_int():
        a, b = widen(a, FORMAT, tl.float16), widen(b, FORMAT, tl.float16)
    return tl.dot(a, b.T)


@triton.jit(do_not_specialize=["heads"])
def _head_absmax_kernel(
    x: tl.tensor, strides: tl.tuple, table: tl.tensor, maxima: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr
) -> None:
    at, head = tl.program_id(0) // heads * _TILE, tl.program_id(0) % heads
    sequence, _, _, _ = locate(table, at)
    places, exists = places_of(x, strides, table, at, head, _TILE, SIZE)
    raise_to(maxima + sequence * heads + head, tl.max(tl.abs(tl.load(places, exists[:, None], 0.0).to(tl.float32))))


@triton.jit(do_not_specialize=["heads", "group"])
def _head_cast_kernel(
    x: tl.tensor,
    strides: tl.tuple,
    table: tl.tensor,
    maxima: tl.tensor,
    scales: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    value_scales: tl.tensor,
    means: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    at, head = tl.program_id(0) // heads * TOKENS, tl.program_id(0) % heads
    sequence, position, _, _ = locate(table, at)
    slot = sequence * heads + head
    if maxima is None:
        scale = tl.load(scales + slot)
    else:
        scale = scale_for(tl.load(maxima + slot), LIMIT)
        tl.store(scales + slot, scale, position == 0)
    places, exists = places_of(x, strides, table, at, head, TOKENS, SIZE)
    codes = encode(tl.load(places, exists[:, None], 0.0).to(tl.float32), scale, LIMIT, FORMAT, plain.dtype.element_ty)
    members, dims, wide_head = at + tl.arange(0, TOKENS), tl.arange(0, SIZE), head.to(tl.int64)
    plain += (wide_head * tokens + members)[:, None] * SIZE + dims[None, :]
    tl.store(plain, codes)
    # Read back, or Triton rounds `x` a second time, and its ptxas in 3.6 garbles one in four codes of a float32 `x`.
    tl.debug_barrier()
    codes = tl.load(plain)
    tl.store(transposed + (wide_head * SIZE + dims)[:, None] * tokens + members[None, :], operand_order(codes.T))
    if out is not None:
        out_places, _ = places_of(out, out_strides, table, at, head, TOKENS, SIZE)
        sums = tl.sum(tl.load(out_places, exists[:, None], 0.0).to(tl.float32) * widen(codes, FORMAT, tl.float32), 1)
        # In the units of a product of codes, like the dO V^T that it is taken from.
        tl.store(means + wide_head * tokens + members, sums / tl.load(value_scales + slot // group))
