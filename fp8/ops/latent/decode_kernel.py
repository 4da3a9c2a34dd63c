"""Weighted means of latents, straight from the pages. To absorbed queries, a latent is both key and value."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import widen_pairs
from fp8.numbers.kernels.launch import await_inputs, launch_options, prefetch_lines, release_next_kernel
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent import hopper_kernel
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.operands import Store, load_vectors, store_of
from fp8.ops.latent.parts import Parts, locate_part
from fp8.ops.latent.weights import HEADS_AT_ONCE

PAGE = tl.constexpr(PAGE_SIZE)
MERGED_AT_ONCE = 8
LEAST_SELECTED_PER_PART = 128


class Tiling(NamedTuple):
    """Measured with benchmarks/latent_attention.py."""

    tokens: int = 32
    warps: int = 4
    stages: int = 5
    prefetched: int = 2  # Tiles ahead, into the L2 cache. Triton cannot pipeline a tile that two products read.


def mean_latents(
    absorbed: Tensor,
    rotated: Tensor,
    cache: LatentCache,
    batch: AttentionBatch,
    selection: Tensor | None,
    tiling: Tiling = Tiling(),  # noqa: B008 (immutable)
) -> Tensor:
    """[rows, heads, latent], for the queries of the decode rows, or of all rows if there is a `selection`."""
    rows, heads, size = absorbed.shape
    device = absorbed.device
    hardware = hardware_of(device)
    groups = -(-heads // HEADS_AT_ONCE)
    kept = 0 if selection is None else selection.shape[1]
    per_row = max(min(2 * hardware.processors // (rows * groups), kept // LEAST_SELECTED_PER_PART), 1)
    count = rows * per_row if kept else batch.parts.shape[0]
    tables = (batch.parts, batch.part_starts, batch.pages, selection, batch.positions, batch.slots)
    parts = Parts(*tables, tl.constexpr(kept))
    means = torch.empty((count, heads, size), dtype=torch.float32, device=device)
    log_weights = torch.empty((count, heads), dtype=torch.float32, device=device)
    stores = (store_of(cache.latents), store_of(cache.rotated))
    arguments = (absorbed, rotated, *stores, parts, per_row, means, log_weights, heads, HEADS_AT_ONCE)
    on_hopper = hardware.capability == 90
    if on_hopper and cache.latents.scales is not None and (size, cache.rotated.size) in hopper_kernel.SIZES:
        hopper_kernel.attend_codes(count * groups, arguments, device)
    else:
        _attend_latents_kernel[(count * groups,)](
            *arguments,
            tiling.tokens,
            tiling.stages if on_hopper else 1,
            tiling.prefetched if hardware.capability else 0,
            hardware.capability > 0,
            num_warps=tiling.warps,
            **launch_options(device),
        )
    merged = torch.empty((rows, heads, size), dtype=cache.dtype, device=device)
    _merge_latents_kernel[(rows, heads)](
        means, log_weights, parts, per_row, merged, heads, size, MERGED_AT_ONCE, **launch_options(device)
    )
    return merged


@triton.jit(do_not_specialize=["per_row"])
def _attend_latents_kernel(
    absorbed: tl.tensor,
    rotated_queries: tl.tensor,
    latents: Store,
    rotated: Store,
    parts: Parts,
    per_row: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCHED: tl.constexpr,
    ON_NVIDIA: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For a group of heads: the weighted mean of a part's latents, and log2 of its total weight."""
    release_next_kernel(EARLY)
    GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    part = tl.program_id(0) // GROUPS
    row, table, begin, end = locate_part(parts, part, per_row, TOKENS, EARLY)
    if row < 0:
        return
    for ahead in tl.static_range(PREFETCHED):
        _prefetch(latents, table, begin + ahead * TOKENS, end, TOKENS, parts.KEPT)
    await_inputs(EARLY, RELEASE=False)

    # Queries are columns throughout, since Hopper's products want at least 64 rows.
    CODED: tl.constexpr = latents.scales is not None
    WIDTH: tl.constexpr = latents.SIZE // 2 if CODED else latents.SIZE
    heads = tl.program_id(0) % GROUPS * GROUP + tl.arange(0, GROUP)
    query_rows = row.to(tl.int64) * HEADS + tl.minimum(heads, HEADS - 1)
    dims, rotated_dims = tl.arange(0, WIDTH), tl.arange(0, rotated.SIZE)
    whole = tl.load(absorbed + query_rows[:, None] * latents.SIZE + tl.arange(0, latents.SIZE)[None, :])
    if CODED:
        query, odd_query = tl.split(tl.reshape(whole, (GROUP, WIDTH, 2)))
        query, odd_query = query.T, odd_query.T
    else:
        query = whole.T
    rotated_query = tl.load(rotated_queries + query_rows[None, :] * rotated.SIZE + rotated_dims[:, None])

    peak = tl.full((GROUP,), -1e30, tl.float32)
    totals = tl.zeros((TOKENS, GROUP), tl.float32)
    sums, odd_sums = tl.zeros((WIDTH, GROUP), tl.float32), tl.zeros((WIDTH, GROUP), tl.float32)
    for start in tl.range(begin, end, TOKENS, num_stages=STAGES):  # Only so are the scales fetched ahead too.
        held = start + tl.arange(0, TOKENS) < end
        slots = _slots(table, start, end, TOKENS, parts.KEPT)
        if CODED:
            # Codes are read in pairs: hardware transposes 16-bit elements, but would fetch bytes one at a time.
            CODE: tl.constexpr = latents.data.dtype.element_ty
            places = latents.data.to(tl.pointer_type(tl.uint16)) + slots[:, None] * WIDTH + dims[None, :]
            tile = tl.load(places, held[:, None], 0)
            even, odd = widen_pairs(tile, CODE, ON_NVIDIA)
            scales = tl.load(latents.scales + slots, held, 1.0)[:, None]
            # A scale would underflow a float16 weight, so it joins the score instead.
            scores = tl.dot(odd, odd_query, tl.dot(even, query)) * scales + tl.log2(scales)
        else:
            tile = load_vectors(latents, slots, held, dims, query.dtype)
            scores = tl.dot(tile, query)
        scores = tl.dot(load_vectors(rotated, slots, held, rotated_dims, rotated_query.dtype), rotated_query, scores)
        if PREFETCHED > 0:
            _prefetch(latents, table, start + PREFETCHED * TOKENS, end, TOKENS, parts.KEPT)
        scores = tl.where(held[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        if CODED:
            totals = totals * decay + weights * (1.0 / scales)
            even, odd = widen_pairs(tile.T, CODE, ON_NVIDIA)
            sums = tl.dot(even, weights.to(query.dtype), sums * decay)
            odd_sums = tl.dot(odd, weights.to(query.dtype), odd_sums * decay)
        else:
            totals = totals * decay + weights
            sums = tl.dot(tile.T, weights.to(query.dtype), sums * decay)

    total = tl.sum(totals, 0)
    mean = (tl.interleave(sums.T, odd_sums.T) if CODED else sums.T) * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    out_rows = part.to(tl.int64) * HEADS + heads
    out = means + out_rows[:, None] * latents.SIZE + tl.arange(0, latents.SIZE)[None, :]
    tl.store(out, mean, (heads < HEADS)[:, None])
    tl.store(log_weights + out_rows, peak + tl.log2(total), heads < HEADS)


@triton.jit
def _slots(table: tl.tensor, start: tl.tensor, end: tl.tensor, TOKENS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """Where a tile's tokens lie. Those from `end` on are somewhere in the first page, or in the tile's own."""
    places = start + tl.arange(0, TOKENS)
    if KEPT > 0:
        slots = tl.load(table + places, places < end, 0).to(tl.int64)
    elif TOKENS == PAGE:
        slots = tl.load(table + start // PAGE, start < end, 0).to(tl.int64) * PAGE + tl.arange(0, TOKENS)
    else:
        slots = tl.load(table + places // PAGE, places < end, 0).to(tl.int64) * PAGE + places % PAGE
    return slots


@triton.jit
def _prefetch(
    store: Store, table: tl.tensor, start: tl.tensor, end: tl.tensor, TOKENS: tl.constexpr, KEPT: tl.constexpr
) -> None:
    LINE: tl.constexpr = min(1024 // store.data.dtype.element_ty.primitive_bitwidth, store.SIZE)
    slots = _slots(table, start, end, TOKENS, KEPT)
    prefetch_lines(store.data + slots[:, None] * store.SIZE + tl.arange(0, store.SIZE // LINE)[None, :] * LINE)


@triton.jit(do_not_specialize=["per_row"])
def _merge_latents_kernel(
    means: tl.tensor,
    log_weights: tl.tensor,
    parts: Parts,
    per_row: tl.tensor,
    merged: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    if parts.KEPT > 0:
        begin, end = row * per_row, (row + 1) * per_row
    else:
        begin, end = tl.load(parts.starts + row), tl.load(parts.starts + row + 1)
    await_inputs(EARLY)
    dims = tl.arange(0, SIZE)
    peak = tl.full((), -1e30, tl.float32)
    total, sums = tl.zeros((), tl.float32), tl.zeros((SIZE,), tl.float32)
    for start in range(begin, end, AT_ONCE):
        own = start + tl.arange(0, AT_ONCE)
        places = own.to(tl.int64) * HEADS + head
        logs = tl.load(log_weights + places, own < end, float("-inf"))
        tile = tl.load(means + places[:, None] * SIZE + dims[None, :], (own < end)[:, None], 0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        sums = sums * decay + tl.sum(tile * weights[:, None], 0)
        total = total * decay + tl.sum(weights)
        peak = new_peak
    mean = sums / tl.where(total == 0, 1.0, total)
    tl.store(merged + (row.to(tl.int64) * HEADS + head) * SIZE + dims, mean.to(merged.dtype.element_ty))
