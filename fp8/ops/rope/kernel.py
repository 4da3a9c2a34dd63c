"""RoPE, fused with the norms before it and with quantizing keys and values into the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.codes import encode, scale_for
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Source, load_row, source_of
from fp8.numbers.product import Product
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache
from fp8.ops.attention.page_kernel import Pages, padded_head_size, pages_of
from fp8.ops.norms import Norm
from fp8.ops.rope import Rotary


def rope_append(
    qkv: Product,
    rotary: Rotary,
    norms: tuple[Norm, Norm] | None,
    cache: KvCache,
    batch: AttentionBatch,
    gated: bool = False,
) -> Tensor:
    rows, cols = qkv.shape
    heads = (cols // cache.head_size - 2 * cache.kv_heads) // (1 + gated)
    queries = torch.empty((rows, heads, cache.head_size), dtype=cache.dtype, device=qkv.parts.device)
    query_gains, key_gains, eps = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
    _rope_append_kernel[(rows,)](
        source_of(qkv),
        *rotary,
        query_gains,
        key_gains,
        eps,
        batch.positions,
        batch.slots,
        queries,
        pages_of(cache),
        rotary.table.shape[1] // 2,
        cache.head_size * (1 + gated),
        heads,
        power_of_two_above(heads),
        power_of_two_above(cache.kv_heads),
        num_warps=warps_for(heads * padded_head_size(cache), 32),
        **launch_options(qkv.parts.device),
    )
    return queries


@triton.jit
def _rope_append_kernel(
    qkv: Source,
    rotary: tl.tensor,
    position_gains: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    pages: Pages,
    PAIRS: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    HALF: tl.constexpr = pages.SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    # A head is handled as two halves, in which RoPE's partners face each other. Features that stay fill them up.
    dims = tl.arange(0, pages.BLOCK // 2)[None, :]
    low, high = dims, dims + HALF
    if PAIRS < HALF:
        low, high = tl.where(dims < PAIRS, dims, dims + PAIRS), tl.where(dims < PAIRS, dims + PAIRS, high)
    angles = rotary + tl.load(positions + row).to(tl.int64) * (2 * PAIRS) + dims
    cos, sin = tl.load(angles, dims < PAIRS, 1.0), tl.load(angles + PAIRS, dims < PAIRS, 0.0)

    heads, kv_heads = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, KV_HEADS_BLOCK)[:, None]
    mask, kv_mask = (heads < HEADS) & (dims < HALF), (kv_heads < pages.HEADS) & (dims < HALF)
    columns, key_columns = heads * QUERY_STRIDE, kv_heads * pages.SIZE + HEADS * QUERY_STRIDE
    value_columns = key_columns + pages.HEADS * pages.SIZE + dims
    # All loads come before the first store, so that their latencies overlap.
    query_low, query_high = load_row(qkv, columns + low, mask), load_row(qkv, columns + high, mask)
    key_low, key_high = load_row(qkv, key_columns + low, kv_mask), load_row(qkv, key_columns + high, kv_mask)
    value_low, value_high = load_row(qkv, value_columns, kv_mask), load_row(qkv, value_columns + HALF, kv_mask)

    if query_gains is not None:
        query_low, query_high = _normalize(
            query_low, query_high, query_gains + low, query_gains + high, eps, dims, HALF
        )
        key_low, key_high = _normalize(key_low, key_high, key_gains + low, key_gains + high, eps, dims, HALF)
    query_low, query_high = query_low * cos - query_high * sin, query_high * cos + query_low * sin
    key_low, key_high = key_low * cos - key_high * sin, key_high * cos + key_low * sin
    if position_gains is not None:
        gain = tl.load(position_gains + tl.load(positions + row))
        query_low, query_high = query_low * gain, query_high * gain
    places = queries + (row * HEADS + heads) * pages.SIZE
    tl.store(places + low, query_low.to(queries.dtype.element_ty), mask)
    tl.store(places + high, query_high.to(queries.dtype.element_ty), mask)
    if slot >= 0:
        _append(pages, pages.key_store, pages.key_scales, slot, kv_heads, low, high, kv_mask, key_low, key_high)
        _append(
            pages,
            pages.value_store,
            pages.value_scales,
            slot,
            kv_heads,
            dims,
            dims + HALF,
            kv_mask,
            value_low,
            value_high,
        )


@triton.jit
def _normalize(
    low: tl.tensor,
    high: tl.tensor,
    low_gains: tl.tensor,
    high_gains: tl.tensor,
    eps: tl.tensor,
    dims: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
    low *= inverse * tl.load(low_gains, dims < HALF, 0.0).to(tl.float32)
    high *= inverse * tl.load(high_gains, dims < HALF, 0.0).to(tl.float32)
    return low, high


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
