"""The products that spare expanding the cache: a query is taken into the latents' space, and their mean out of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.operands import Source
from fp8.numbers.product import Product
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.operands import (
    Angles,
    Expansion,
    expansion_of,
    load_expansion,
    load_plain_query,
    load_rotated_query,
    query_arguments,
    reading_dtype,
)
from fp8.ops.latent.weights import Heads

ROWS = 32
COLUMNS = 64
VALUE_FEATURES = 32
DEPTH = 128


def absorb(
    queries: Product, rows: int, heads: Heads, cache: LatentCache, batch: AttentionBatch
) -> tuple[Tensor, Tensor]:
    """The first `rows` queries, scaled: what multiplies a latent, and what multiplies a rotated key."""
    device, size = queries.parts.device, cache.latents.size
    absorbed = torch.empty((rows, heads.count, size), dtype=reading_dtype(cache), device=device)
    rotated = torch.empty((rows, heads.count, cache.rotated.size), dtype=cache.dtype, device=device)
    columns = min(COLUMNS, size)
    _absorb_kernel[(-(-rows // ROWS), heads.count, size // columns)](
        *query_arguments(queries, heads, batch),
        expansion_of(heads),
        absorbed,
        rotated,
        rows,
        ROWS,
        columns,
        **launch_options(device),
    )
    return absorbed, rotated


def expand_means(means: Tensor, heads: Heads, out: Tensor) -> None:
    """Fill the first rows of `out` [rows, heads * value size] with the values of `means` [rows, heads, latent]."""
    rows, _, size = means.shape
    grid = (-(-rows // ROWS), heads.count, -(-heads.value_size // VALUE_FEATURES))
    _expand_means_kernel[grid](
        means, expansion_of(heads), out, rows, ROWS, VALUE_FEATURES, min(DEPTH, size), **launch_options(means.device)
    )


@triton.jit(do_not_specialize=["row_count", "wanted_rows"])
def _absorb_kernel(
    queries: Source,
    angles: Angles,
    row_count: tl.tensor,
    scale: tl.tensor,
    expansion: Expansion,
    absorbed: tl.tensor,
    rotated: tl.tensor,
    wanted_rows: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, first = tl.program_id(1), tl.program_id(2) * COLS
    DTYPE: tl.constexpr = rotated.dtype.element_ty
    weights = load_expansion(expansion, head, tl.arange(0, expansion.KEY_BLOCK), first, COLS, False).to(DTYPE)
    await_inputs(EARLY)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exists = (rows < wanted_rows)[:, None]
    rows = tl.minimum(rows, wanted_rows - 1)
    out_rows = rows.to(tl.int64)[:, None] * expansion.HEADS + head
    plain = load_plain_query(queries, angles, row_count, scale, expansion, rows, head)
    product = tl.dot(plain.to(DTYPE), weights).to(absorbed.dtype.element_ty)
    tl.store(absorbed + out_rows * expansion.LATENT + first + tl.arange(0, COLS)[None, :], product, exists)
    if first == 0:
        turned = load_rotated_query(queries, angles, row_count, scale, expansion, rows, head).to(DTYPE)
        tl.store(rotated + out_rows * (2 * angles.PAIRS) + tl.arange(0, 2 * angles.PAIRS)[None, :], turned, exists)


@triton.jit(do_not_specialize=["row_count"])
def _expand_means_kernel(
    means: tl.tensor,
    expansion: Expansion,
    out: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
    head_rows = rows.to(tl.int64) * expansion.HEADS + head
    sums = tl.zeros((ROWS, FEATURES), tl.float32)
    for first in tl.static_range(0, expansion.LATENT, DEPTH):
        tile = tl.load(
            means + head_rows * expansion.LATENT + first + tl.arange(0, DEPTH)[None, :], rows < row_count, 0.0
        )
        sums = tl.dot(tile, load_expansion(expansion, head, dims, first, DEPTH, True).to(tile.dtype).T, sums)
    mask = (rows < row_count) & (dims < expansion.VALUE)[None, :]
    tl.store(out + head_rows * expansion.VALUE + dims[None, :], sums.to(out.dtype.element_ty), mask)
