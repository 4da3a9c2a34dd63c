"""Attention for one new token per sequence, straight from the pages, with long contexts split among programs."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import widen, widen_pairs
from fp8.numbers.kernels.launch import (
    await_inputs,
    launch_options,
    most_warps,
    power_of_two_above,
    release_next_kernel,
    warps_for,
)
from fp8.numbers.kernels.operands import Output, Target, column_range, store_row
from fp8.ops.attention import stream_kernel
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache
from fp8.ops.attention.page_kernel import (
    Pages,
    load_rows,
    locate_part,
    padded_group,
    padded_head_size,
    page_rows,
    pages_of,
    prefetch_page,
)
from fp8.ops.attention.softmax_kernel import add_exponents, into_float16, weigh_page

WARPS = 1
STAGES = 3
MERGED_AT_ONCE = tl.constexpr(4)  # Parts. It fixes the order of the sums, however many are loaded together.
PREFETCHED_PAGES = tl.constexpr(3)


def attend_single_tokens(queries: Tensor, cache: KvCache, batch: AttentionBatch, output: Output) -> None:
    """Fill the first `batch.decode_rows` rows of `output`."""
    heads = queries.shape[1]
    count, block = batch.parts.shape[0], padded_head_size(cache)
    means = torch.empty((count, heads, block), dtype=torch.float32, device=queries.device)
    log_weights = torch.empty((count, heads), dtype=torch.float32, device=queries.device)
    # Layers of other shapes may share these tables, and either kernel can read any parts.
    if batch.streams and stream_kernel.suits(queries, cache):
        stream_kernel.attend_parts(queries, cache, batch, means, log_weights)
    else:
        _attend_parts(queries, cache, batch, means, log_weights)
    _merge_parts(queries, batch, means, log_weights, output)


def _merge_parts(queries: Tensor, batch: AttentionBatch, means: Tensor, log_weights: Tensor, output: Output) -> None:
    (rows, heads, size), (count, _, block) = queries.shape, means.shape
    # Only a scale for the whole row ties the heads together.
    heads_at_once = power_of_two_above(heads) if output.mode == "row" else max(4, output.group // block)
    usual_parts = batch.decode_rows + batch.streams if batch.streams else count
    # Loads that are masked out take time too. Steps with prompts keep one variant, which start-up is sure to compile.
    has_few_parts = rows == batch.decode_rows and usual_parts <= MERGED_AT_ONCE.value * rows
    warps = warps_for(heads_at_once * block, 8)
    _merge_kernel[(batch.decode_rows, -(-heads // heads_at_once))](
        queries if batch.batch_invariant else None,
        means,
        log_weights,
        batch.part_starts,
        output.target,
        heads,
        heads_at_once,
        size,
        block,
        MERGED_AT_ONCE.value * (1 if has_few_parts else 2),
        num_warps=min(2 * warps, most_warps(queries.device)) if has_few_parts and output.mode == "row" else warps,
        **launch_options(queries.device),
    )


def _attend_parts(queries: Tensor, cache: KvCache, batch: AttentionBatch, means: Tensor, log_weights: Tensor) -> None:
    count, heads, block = means.shape
    group = heads // cache.kv_heads
    hardware = hardware_of(queries.device)
    _attend_part_kernel[(count * cache.kv_heads,)](
        queries,
        pages_of(cache),
        batch.parts,
        batch.pages,
        means,
        log_weights,
        math.log2(math.e) / math.sqrt(cache.head_size),
        batch.window or 0,
        group,
        padded_group(group),
        hardware.capability > 0,
        num_warps=WARPS * max(block // 128, 1),
        num_stages=STAGES if STAGES * cache.head_page_bytes < hardware.shared_memory else 1,
        **launch_options(queries.device),
    )


@triton.jit
def _attend_part_kernel(
    queries: tl.tensor,
    pages: Pages,
    parts: tl.tensor,
    page_table: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    score_scale: tl.tensor,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ON_NVIDIA: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For the queries of one KV head: the weighted mean of a part's values, and log2 of its total weight."""
    release_next_kernel(EARLY)
    part, head = tl.program_id(0) // pages.HEADS, tl.program_id(0) % pages.HEADS
    row, length, start, begin, end = locate_part(parts, part, WINDOW, pages.TOKENS)
    if row < 0:
        if part == 0:  # A step may hold only padding, and some program must still wait.
            await_inputs(EARLY, RELEASE=False)
        return
    first = tl.maximum(length - WINDOW, 0) if WINDOW > 0 else 0
    page_table += start
    if EARLY:
        for ahead in tl.static_range(PREFETCHED_PAGES):
            early_page = tl.load(page_table + tl.maximum(tl.minimum(begin + ahead, end - 1), 0))
            prefetch_page(pages, page_rows(pages, early_page, head))
    await_inputs(EARLY, RELEASE=False)

    # Queries are columns throughout: as the narrow operand of each product, their padding costs half as much.
    members, dims = tl.arange(0, GROUP_BLOCK), tl.arange(0, pages.BLOCK)
    heads = head * GROUP + members
    mask = (members < GROUP)[None, :] & (dims < pages.SIZE)[:, None]
    query_rows = row.to(tl.int64) * pages.HEADS * GROUP + heads
    query = tl.load(queries + query_rows[None, :] * pages.SIZE + dims[:, None], mask, 0.0)
    factor = tl.full((GROUP_BLOCK,), 1.0, tl.float32) * score_scale
    CODED: tl.constexpr = pages.SCALES != "none"
    if CODED:
        query, gain = into_float16(query, 0)
        factor /= gain
    if pages.SCALES == "head":
        factor *= tl.load(pages.key_scales + head)

    peak = tl.full((GROUP_BLOCK,), -1e30, tl.float32)
    totals = tl.zeros((pages.TOKENS, GROUP_BLOCK), tl.float32)
    sums = tl.zeros((pages.BLOCK // 2 if CODED else pages.BLOCK, GROUP_BLOCK), tl.float32)
    odd_sums = tl.zeros_like(sums)
    for page in range(begin, end):
        rows = page_rows(pages, tl.load(page_table + page), head)
        positions = page * pages.TOKENS + tl.arange(0, pages.TOKENS)
        held = (positions < length) & (positions >= first) if WINDOW > 0 else positions < length
        # A key that is not held may be NaN, but it spoils only its own score, which is replaced below.
        keys = widen(load_rows(pages, pages.key_store, rows, None), "e4m3fn", query.dtype)
        scores = tl.dot(keys, query) * factor[None, :]
        value_scales = None
        if pages.SCALES == "token":
            value_scales = tl.load(pages.value_scales + rows, held, 0.0)[:, None]
            scores, value_scales = add_exponents(scores * tl.load(pages.key_scales + rows)[:, None], value_scales)
        weights, decay, peak, totals = weigh_page(scores, held[:, None], value_scales, peak, totals, 0)
        if CODED:
            values, odd_values = _load_value_pairs(pages, rows, held, ON_NVIDIA)
            odd_sums = tl.dot(odd_values, weights.to(query.dtype), odd_sums * decay)
        else:
            values = load_rows(pages, pages.value_store, rows, held).T
        sums = tl.dot(values, weights.to(query.dtype), sums * decay)

    # A window can leave a part with no tokens, and so with no weight.
    total = tl.sum(totals, 0)
    mean = (tl.interleave(sums.T, odd_sums.T) if CODED else sums.T) * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    if pages.SCALES == "head":
        mean *= tl.load(pages.value_scales + head)
    out_rows = part.to(tl.int64) * pages.HEADS * GROUP + heads
    tl.store(means + out_rows[:, None] * pages.BLOCK + dims[None, :], mean, (members < GROUP)[:, None])
    tl.store(log_weights + out_rows, peak + tl.log2(total), members < GROUP)


@triton.jit
def _load_value_pairs(
    pages: Pages, rows: tl.tensor, held: tl.tensor, ON_NVIDIA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd features of a page's values, each float16 [BLOCK / 2, TOKENS].

    Hardware transposes 16-bit elements on their way to the tensor cores, but would fetch bytes one at a time.
    """
    CODE: tl.constexpr = pages.value_store.dtype.element_ty
    columns = tl.arange(0, pages.BLOCK // 2)[None, :]
    places = pages.value_store.to(tl.pointer_type(tl.uint16)) + rows[:, None] * (pages.SIZE // 2) + columns
    pairs = tl.load(places, held[:, None] & (columns < pages.SIZE // 2), 0).T
    return widen_pairs(pairs, CODE, ON_NVIDIA)


@triton.jit
def _merge_kernel(
    rounded_like: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    part_starts: tl.tensor,
    target: Target,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LOADED_AT_ONCE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    begin, end = tl.load(part_starts + row), tl.load(part_starts + row + 1)
    await_inputs(EARLY)
    first_head = tl.program_id(1) * HEADS_BLOCK
    heads, dims = first_head + tl.arange(0, HEADS_BLOCK)[:, None], column_range(BLOCK)[None, :]
    peak = tl.full(heads.shape, -1e30, tl.float32)
    total, sums = tl.zeros_like(peak), tl.zeros((HEADS_BLOCK, BLOCK), tl.float32)
    for start in range(begin, end, LOADED_AT_ONCE):
        loaded: tl.tuple = ()
        for ahead in tl.static_range(LOADED_AT_ONCE):
            rows, mask = (start + ahead) * HEADS + heads, (heads < HEADS) & (start + ahead < end)
            log_weight = tl.load(log_weights + rows, mask, float("-inf"))
            loaded += ((log_weight, tl.load(means + rows * BLOCK + dims, mask, 0.0)),)
        for first in tl.static_range(0, LOADED_AT_ONCE, MERGED_AT_ONCE):
            peak, total, sums = _add_parts(peak, total, sums, loaded, first)
    merged = sums * (1.0 / tl.where(total == 0, 1.0, total))
    if rounded_like is not None:
        merged = merged.to(rounded_like.dtype.element_ty).to(tl.float32)
    if SIZE == BLOCK:
        store_row(target, tl.reshape(merged, (HEADS_BLOCK * BLOCK,)), first_head * BLOCK)
    else:
        tl.static_assert(target.MODE == "plain")
        places = target.data + row.to(tl.int64) * target.COLS + heads * SIZE + dims
        tl.store(places, merged.to(target.data.dtype.element_ty), (heads < HEADS) & (dims < SIZE))


@triton.jit
def _add_parts(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, parts: tl.tuple, FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each `fma` is spelled out, so that no variant of the kernel can fuse another pair, and round differently."""
    new_peak = peak
    for part in tl.static_range(FIRST, FIRST + MERGED_AT_ONCE):
        new_peak = tl.maximum(new_peak, parts[part][0])
    decay = tl.exp2(peak - new_peak)
    sums, added = sums * decay, tl.zeros_like(total)
    for part in tl.static_range(FIRST, FIRST + MERGED_AT_ONCE):
        weight = tl.exp2(parts[part][0] - new_peak)
        sums, added = tl.fma(parts[part][1], weight, sums), added + weight
    return new_peak, tl.fma(total, decay, added), sums
