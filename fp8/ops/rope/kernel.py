"""RoPE, fused with the norms before it and with quantizing keys and values into the cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.codes import encode, scale_for
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, release_next_kernel, warps_for
from fp8.numbers.kernels.operands import Source, column_range, load_row, source_of
from fp8.numbers.product import Product
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache
from fp8.ops.attention.page_kernel import Pages, padded_head_size, pages_of
from fp8.ops.rope import PLAIN_LAYOUT, HeadNorms, QkvLayout, Rotary


class _Turns(NamedTuple):
    table: Any
    position_gains: Any
    PAIRS: tl.constexpr
    PAIRING: tl.constexpr


class _Norms(NamedTuple):
    query_gains: Any
    key_gains: Any
    mean_squares: Any
    EPS: tl.constexpr
    VALUES: tl.constexpr
    ACROSS_HEADS: tl.constexpr


def rope_append(
    qkv: Product,
    rotary: Rotary | None,
    norms: HeadNorms | None,
    cache: KvCache,
    batch: AttentionBatch,
    layout: QkvLayout = PLAIN_LAYOUT,
) -> Tensor:
    rows = qkv.shape[0]
    heads = layout.query_heads(qkv, cache)
    queries = torch.empty((rows, heads, cache.head_size), dtype=cache.dtype, device=qkv.parts.device)
    _rope_append_kernel[(rows,)](
        source_of(qkv),
        _turns_of(rotary),
        _norms_of(norms),
        batch.positions,
        batch.slots,
        queries,
        pages_of(cache),
        layout.keys,
        layout.values,
        cache.head_size * (1 + layout.gated_queries),
        heads,
        power_of_two_above(heads),
        power_of_two_above(cache.kv_heads),
        num_warps=warps_for(heads * padded_head_size(cache), 32),
        **launch_options(qkv.parts.device),
    )
    return queries


def _turns_of(rotary: Rotary | None) -> _Turns:
    if rotary is None:
        return _Turns(None, None, tl.constexpr(0), tl.constexpr(""))
    pairs = rotary.table.shape[1] // 2
    return _Turns(rotary.table, rotary.query_gains, tl.constexpr(pairs), tl.constexpr(rotary.pairing.value))


def _norms_of(norms: HeadNorms | None) -> _Norms:
    if norms is None:
        return _Norms(None, None, None, *map(tl.constexpr, (0.0, False, False)))
    constants = map(tl.constexpr, (norms.query.eps, norms.values, norms.across_heads))
    return _Norms(norms.query.weight, norms.key and norms.key.weight, norms.mean_squares, *constants)


@triton.jit
def _rope_append_kernel(
    qkv: Source,
    turns: _Turns,
    norms: _Norms,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    pages: Pages,
    HAS_KEYS: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next_kernel(EARLY)
    SIZE: tl.constexpr = pages.SIZE
    HALF: tl.constexpr = pages.SIZE // 2
    PAIRS: tl.constexpr = turns.PAIRS
    KV_HEADS: tl.constexpr = pages.HEADS
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    # A head is handled as two halves, in which RoPE's partners face each other. Features that stay fill them up.
    dims = column_range(pages.BLOCK // 2)[None, :]
    low, high = dims, dims + HALF
    if turns.PAIRING == "neighbours":
        low, high = 2 * dims, 2 * dims + 1
    elif turns.PAIRING == "halves" and PAIRS < HALF:
        low, high = tl.where(dims < PAIRS, dims, dims + PAIRS), tl.where(dims < PAIRS, dims + PAIRS, high)
    if PAIRS > 0:
        angles = turns.table + tl.load(positions + row).to(tl.int64) * (2 * PAIRS) + dims
        cos, sin = tl.load(angles, dims < PAIRS, 1.0), tl.load(angles + PAIRS, dims < PAIRS, 0.0)
    await_inputs(EARLY, RELEASE=False)

    heads, kv_heads = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, KV_HEADS_BLOCK)[:, None]
    mask, kv_mask = (heads < HEADS) & (dims < HALF), (kv_heads < KV_HEADS) & (dims < HALF)
    columns, key_columns = heads * QUERY_STRIDE, kv_heads * SIZE + HEADS * QUERY_STRIDE
    value_columns = key_columns + dims + (KV_HEADS * SIZE if HAS_VALUES else 0)
    # All loads come before the first store, so that their latencies overlap.
    query_low, query_high = load_row(qkv, columns + low, mask), load_row(qkv, columns + high, mask)
    if HAS_KEYS:
        key_low, key_high = load_row(qkv, key_columns + low, kv_mask), load_row(qkv, key_columns + high, kv_mask)
        value_low, value_high = load_row(qkv, value_columns, kv_mask), load_row(qkv, value_columns + HALF, kv_mask)

    if norms.query_gains is not None:
        inverse = _inverse_rms(query_low, query_high, norms, 0, HEADS, SIZE)
        query_low *= inverse * _gains(norms, norms.query_gains, heads, low, dims, HEADS, SIZE)
        query_high *= inverse * _gains(norms, norms.query_gains, heads, high, dims, HEADS, SIZE)
    if norms.key_gains is not None:
        key_inverse = _inverse_rms(key_low, key_high, norms, 1, KV_HEADS, SIZE)
        key_low *= key_inverse * _gains(norms, norms.key_gains, kv_heads, low, dims, KV_HEADS, SIZE)
        key_high *= key_inverse * _gains(norms, norms.key_gains, kv_heads, high, dims, KV_HEADS, SIZE)
    if PAIRS > 0:
        query_low, query_high = query_low * cos - query_high * sin, query_high * cos + query_low * sin
    if turns.position_gains is not None:
        gain = tl.load(turns.position_gains + tl.load(positions + row))
        query_low, query_high = query_low * gain, query_high * gain
    places = queries + (row * HEADS + heads) * SIZE
    tl.store(places + low, query_low.to(queries.dtype.element_ty), mask)
    tl.store(places + high, query_high.to(queries.dtype.element_ty), mask)
    if HAS_KEYS:
        if PAIRS > 0:
            key_low, key_high = key_low * cos - key_high * sin, key_high * cos + key_low * sin
        if norms.VALUES:
            squares = tl.sum(value_low * value_low + value_high * value_high, 1, keep_dims=True)
            value_inverse = tl.rsqrt(squares / SIZE + norms.EPS)
            value_low, value_high = value_low * value_inverse, value_high * value_inverse
        if slot >= 0:
            _append(pages, pages.key_store, pages.key_scales, slot, kv_heads, low, high, kv_mask, key_low, key_high)
            store, scales = pages.value_store, pages.value_scales
            _append(pages, store, scales, slot, kv_heads, dims, dims + HALF, kv_mask, value_low, value_high)


@triton.jit
def _inverse_rms(
    low: tl.tensor, high: tl.tensor, norms: _Norms, WHICH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """For the queries if `WHICH` is 0, and for the keys if it is 1."""
    if norms.mean_squares is not None:
        mean_square = tl.load(norms.mean_squares + 2 * tl.program_id(0) + WHICH)
    elif norms.ACROSS_HEADS:
        mean_square = tl.sum(low * low + high * high) / (HEADS * SIZE)
    else:
        mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE
    return tl.rsqrt(mean_square + norms.EPS)


@triton.jit
def _gains(
    norms: _Norms,
    weight: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    dims: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    if norms.ACROSS_HEADS:
        gains = tl.load(weight + heads * SIZE + features, (heads < HEADS) & (dims < SIZE // 2), 0.0)
    else:
        gains = tl.load(weight + features, dims < SIZE // 2, 0.0)
    return gains.to(tl.float32)


@triton.jit
def _append(
    pages: Pages,
    store: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    low_dims: tl.tensor,
    high_dims: tl.tensor,
    mask: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> None:
    AS: tl.constexpr = store.dtype.element_ty
    rows = ((slot // pages.TOKENS).to(tl.int64) * pages.HEADS + heads) * pages.TOKENS + slot % pages.TOKENS
    if pages.SCALES == "none":
        stored_low, stored_high = low.to(AS), high.to(AS)
    else:
        if pages.SCALES == "head":
            scale = tl.load(scales + heads, heads < pages.HEADS, 1.0)
        else:
            scale = scale_for(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), 448.0)
            tl.store(scales + rows, scale, heads < pages.HEADS)
        stored_low, stored_high = encode(low, scale, 448.0, "e4m3fn", AS), encode(high, scale, 448.0, "e4m3fn", AS)
    tl.store(store + rows * pages.SIZE + low_dims, stored_low, mask)
    tl.store(store + rows * pages.SIZE + high_dims, stored_high, mask)
