"""The cache, the heads and RoPE as the kernels see them."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fp8.numbers.kernels.codes import as_argument, encode, format_name, scale_for, widen
from fp8.numbers.kernels.operands import Source, load_at, source_of
from fp8.numbers.product import Product
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.latent.cache import LatentCache, Vectors
from fp8.ops.latent.weights import Heads, padded
from fp8.ops.rope import Pairing, Rotary


class Store(NamedTuple):
    data: Any
    scales: Any
    SIZE: tl.constexpr


class Angles(NamedTuple):
    table: Any
    gains: Any
    positions: Any
    PAIRS: tl.constexpr
    NEIGHBOURS: tl.constexpr


class Expansion(NamedTuple):
    data: Any
    scale: Any
    FORMAT: tl.constexpr
    BLOCK_ROWS: tl.constexpr  # These two share a scale.
    BLOCK_COLS: tl.constexpr
    LATENT: tl.constexpr
    HEADS: tl.constexpr
    KEY: tl.constexpr
    VALUE: tl.constexpr
    KEY_BLOCK: tl.constexpr  # These two are padded to a power of two.
    VALUE_BLOCK: tl.constexpr


def store_of(vectors: Vectors) -> Store:
    return Store(as_argument(vectors.data), vectors.scales, tl.constexpr(vectors.size))


def angles_of(rotary: Rotary, batch: AttentionBatch) -> Angles:
    constants = map(tl.constexpr, (rotary.table.shape[1] // 2, rotary.pairing == Pairing.NEIGHBOURS))
    return Angles(rotary.table, rotary.query_gains, batch.positions, *constants)


def expansion_of(heads: Heads) -> Expansion:
    weight = heads.expansion
    rows, cols = weight.data.shape
    scale, block = None, (rows, cols)
    if isinstance(weight, ScaledTensor):
        scale = weight.scale.contiguous()
        block = weight.block_shape or (1 if weight.granularity == "row" else rows, cols)
    sizes = (cols, heads.count, heads.key_size, heads.value_size, padded(heads.key_size), padded(heads.value_size))
    constants = map(tl.constexpr, (format_name(weight.data.dtype), *block, *sizes))
    return Expansion(as_argument(weight.data), scale, *constants)


def query_arguments(queries: Product, heads: Heads, batch: AttentionBatch) -> tuple[Source, Angles, int, float]:
    """What `load_plain_query` and `load_rotated_query` need. With this scale, scores are powers of two."""
    return source_of(queries), angles_of(heads.rotary, batch), queries.shape[0], heads.score_scale * math.log2(math.e)


def reading_dtype(cache: LatentCache) -> torch.dtype:
    """What multiplies the latents. Codes widen fastest to float16."""
    return cache.dtype if cache.latents.scales is None else torch.float16


@triton.jit
def partners(angles: Angles, dims: tl.tensor) -> tl.tensor:
    """The feature that RoPE mixes each with. Those that it leaves alone are their own."""
    return tl.where(dims < 2 * angles.PAIRS, dims ^ (1 if angles.NEIGHBOURS else angles.PAIRS), dims)


@triton.jit
def rotate(angles: Angles, rows: tl.tensor, dims: tl.tensor, own: tl.tensor, partner: tl.tensor) -> tl.tensor:
    turns = dims < 2 * angles.PAIRS
    pairs = tl.where(turns, dims // 2 if angles.NEIGHBOURS else dims % angles.PAIRS, 0)
    places = angles.table + tl.load(angles.positions + rows).to(tl.int64) * (2 * angles.PAIRS) + pairs
    cos, sin = tl.load(places), tl.load(places + angles.PAIRS)
    return tl.where(turns, own * cos + partner * tl.where(dims < partners(angles, dims), -sin, sin), own)


@triton.jit
def load_rotated(
    source: Source, angles: Angles, rows: tl.tensor, starts: tl.tensor, dims: tl.tensor, row_count: tl.tensor
) -> tl.tensor:
    """Features `dims` of the heads that begin at columns `starts`. All must exist."""
    own = load_at(source, rows, dims + starts, dims >= 0, row_count)
    partner = load_at(source, rows, partners(angles, dims) + starts, dims >= 0, row_count)
    return rotate(angles, rows, dims, own, partner)


@triton.jit
def load_plain_query(
    queries: Source,
    angles: Angles,
    row_count: tl.tensor,
    scale: tl.tensor,
    expansion: Expansion,
    rows: tl.tensor,
    head: tl.tensor,
) -> tl.tensor:
    """float32 [rows, KEY_BLOCK], scaled."""
    dims = tl.arange(0, expansion.KEY_BLOCK)[None, :]
    columns = head * (expansion.KEY + 2 * angles.PAIRS) + dims
    return _scaled(load_at(queries, rows[:, None], columns, dims < expansion.KEY, row_count), angles, rows, scale)


@triton.jit
def load_rotated_query(
    queries: Source,
    angles: Angles,
    row_count: tl.tensor,
    scale: tl.tensor,
    expansion: Expansion,
    rows: tl.tensor,
    head: tl.tensor,
) -> tl.tensor:
    """float32 [rows, 2 * PAIRS], scaled."""
    dims = tl.arange(0, 2 * angles.PAIRS)[None, :]
    start = head * (expansion.KEY + 2 * angles.PAIRS) + expansion.KEY
    return _scaled(load_rotated(queries, angles, rows[:, None], start, dims, row_count), angles, rows, scale)


@triton.jit
def _scaled(query: tl.tensor, angles: Angles, rows: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if angles.gains is not None:
        query *= tl.load(angles.gains + tl.load(angles.positions + rows))[:, None]
    return query * scale


@triton.jit
def load_expansion(
    expansion: Expansion, head: tl.tensor, dims: tl.tensor, first: tl.tensor, COLS: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    """float32 [dims, COLS] from column `first`, of the weights that make a head's key or value. Zero past its size."""
    exists = dims < (expansion.VALUE if VALUES else expansion.KEY)
    rows = head * (expansion.KEY + expansion.VALUE) + dims + (expansion.KEY if VALUES else 0)
    columns = first + tl.arange(0, COLS)[None, :]
    tile = tl.load(expansion.data + rows[:, None] * expansion.LATENT + columns, exists[:, None], 0.0)
    tile = widen(tile, expansion.FORMAT, tl.float32)
    if expansion.scale is not None:
        scales = expansion.scale + rows // expansion.BLOCK_ROWS * ((expansion.LATENT - 1) // expansion.BLOCK_COLS + 1)
        if expansion.BLOCK_COLS % COLS == 0:
            tile *= tl.load(scales + first // expansion.BLOCK_COLS, exists, 0.0)[:, None]
        else:
            tile *= tl.load(scales[:, None] + columns // expansion.BLOCK_COLS, exists[:, None], 0.0)
    return tile


@triton.jit
def load_vectors(store: Store, slots: tl.tensor, held: tl.tensor, dims: tl.tensor, AS: tl.constexpr) -> tl.tensor:
    """[slots, dims], without their scales. Those not `held` are zero."""
    return widen(tl.load(store.data + slots[:, None] * store.SIZE + dims[None, :], held[:, None], 0.0), "e4m3fn", AS)


@triton.jit
def store_vector(store: Store, slot: tl.tensor, values: tl.tensor, stored_scale: tl.tensor) -> None:
    AS: tl.constexpr = store.data.dtype.element_ty
    if store.scales is None:
        stored = values.to(AS)
    else:
        scale = scale_for(tl.max(tl.abs(values)), 448.0) if stored_scale is None else tl.load(stored_scale)
        tl.store(store.scales + slot, scale)
        stored = encode(values, scale, 448.0, "e4m3fn", AS)
    tl.store(store.data + slot.to(tl.int64) * store.SIZE + tl.arange(0, store.SIZE), stored)
