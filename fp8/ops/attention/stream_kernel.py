"""Attention for many single tokens on Hopper, in Gluon. It does what `decode_kernel` does, nearer the memory's limit.

A program stays on its processor and reads its share of all pages. One warp fetches them by TMA, and goes on from one
part to the next without a pause. Each of the other warps has one KV head, which is the first axis of every tensor.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import widen_pairs
from fp8.numbers.kernels.launch import await_inputs, launch_options, release_next_kernel
from fp8.numbers.kernels.rings import (
    await_other_warps,
    await_slot,
    barriers,
    claim_slot,
    free_slot,
    slots_for,
    tiles_of,
)
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.page_kernel import Pages, locate_part, padded_group, pages_of, prefetch_page
from fp8.ops.attention.parts import STREAMED_HEADS, Readers
from fp8.ops.attention.softmax_kernel import add_exponents, into_float16, weigh_page

LARGEST_GROUP = 16
RING_BYTES = 64 << 10  # With more in flight, the memory serves some programs far later than others.
_HEADS = gl.constexpr(STREAMED_HEADS)
_TOKENS = gl.constexpr(PAGE_SIZE)
_KEYS, _VALUES, _KEY_SCALES, _VALUE_SCALES = map(gl.constexpr, range(4))  # Among the sources, and their slots.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [STREAMED_HEADS, 1, 1], [1, 16, 8]))


class _Work(NamedTuple):
    parts: Any
    page_table: Any
    first_part: Any
    end_part: Any


class _Shape(NamedTuple):
    WINDOW: gl.constexpr
    GROUP: gl.constexpr
    GROUP_BLOCK: gl.constexpr
    STAGES: gl.constexpr


def suits(queries: Tensor, cache: KvCache) -> bool:
    readers = Readers.of(cache.kv_heads, cache.head_size, hardware_of(queries.device))
    return readers.streams > 0 and queries.itemsize == 2 and queries.shape[1] <= LARGEST_GROUP * cache.kv_heads


def attend_parts(queries: Tensor, cache: KvCache, batch: AttentionBatch, means: Tensor, log_weights: Tensor) -> None:
    """For each part, fill `means` [parts, heads, size] and `log_weights` [parts, heads]."""
    group = queries.shape[1] // cache.kv_heads
    # Hardware transposes only 16-bit elements, so codes of values go in pairs.
    stores = [cache.keys, cache.values if cache.key_scales is None else cache.values.view(torch.int16)]
    sources = [tiles_of(store.flatten(0, 1), [STREAMED_HEADS, *store.shape[2:]]) for store in stores]
    scales = [
        tiles_of(each.flatten(0, 1), [STREAMED_HEADS, PAGE_SIZE], swizzled=False)
        if each is not None and cache.scales_per_token
        else None
        for each in (cache.key_scales, cache.value_scales)
    ]
    stages = RING_BYTES // (STREAMED_HEADS * cache.head_page_bytes)
    shape = (batch.window or 0, group, padded_group(group), max(stages, 2))
    _stream_kernel[(cache.kv_heads // STREAMED_HEADS, batch.streams)](
        queries,
        pages_of(cache),
        *sources,
        *scales,
        batch.stream_starts,
        batch.parts,
        batch.pages,
        means,
        log_weights,
        math.log2(math.e) / math.sqrt(cache.head_size),
        _Shape(*map(gl.constexpr, shape)),
        num_warps=STREAMED_HEADS,
        maxnreg=168,  # Leaves room on the processor for the small kernels before and after it.
        **launch_options(queries.device),
    )


@gluon.jit
def _stream_kernel(
    queries: gl.tensor,
    pages: Pages,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    key_scales: tma.tensor_descriptor,
    value_scales: tma.tensor_descriptor,
    stream_starts: gl.tensor,
    parts: gl.tensor,
    page_table: gl.tensor,
    means: gl.tensor,
    log_weights: gl.tensor,
    score_scale: gl.tensor,
    shape: _Shape,
    EARLY: gl.constexpr,
) -> None:
    release_next_kernel(EARLY)
    stream = stream_starts + gl.program_id(1)
    work = _Work(parts, page_table, gl.load(stream), gl.load(stream + 1))
    sources = (keys, values, key_scales, value_scales) if pages.SCALES == "token" else (keys, values)
    # The barriers of the keys' ring stand for the other slots too.
    slots = [slots_for(source, shape.STAGES) for source in sources]
    ring = (slots[_KEYS], barriers(shape.STAGES, len(sources)), barriers(shape.STAGES, 1))
    gl.warp_specialize(
        [
            (_attend, (work, pages, ring, slots, queries, means, log_weights, score_scale, shape, EARLY)),
            (_fetch, (work, pages, ring, slots, sources, shape, EARLY)),
        ],
        [1],
        [40],
    )


@gluon.jit
def _fetch(
    work: _Work, pages: Pages, ring: gl.tuple, slots: gl.tuple, sources: gl.tuple, shape: _Shape, EARLY: gl.constexpr
) -> None:
    first_head = gl.program_id(0) * _HEADS
    fetched = gl.to_tensor(0)
    for part in range(work.first_part, work.end_part):
        _row, _length, start, begin, end = locate_part(work.parts, part, shape.WINDOW, _TOKENS)
        if part == work.first_part:
            rows = gl.arange(0, _HEADS * _TOKENS, gl.BlockedLayout([1], [32], [1], [0])) + first_head * _TOKENS
            for page in range(begin, gl.minimum(begin + shape.STAGES, end)):
                prefetch_page(
                    pages, gl.load(work.page_table + start + page).to(gl.int64) * pages.HEADS * _TOKENS + rows
                )
            await_inputs(EARLY, RELEASE=False)
        for page in range(begin, end):
            head = gl.load(work.page_table + start + page) * pages.HEADS + first_head
            filled = claim_slot(ring, fetched)
            for each in gl.static_range(len(sources)):
                slot = slots[each].index(fetched % shape.STAGES)
                mbarrier.expect(filled, sources[each].block_type.nbytes)
                corner = [head, 0] if len(slot.shape) == 2 else [head, 0, 0]
                tma.async_copy_global_to_shared(sources[each], corner, filled, slot)
            fetched += 1


@gluon.jit
def _attend(
    work: _Work,
    pages: Pages,
    ring: gl.tuple,
    slots: gl.tuple,
    queries: gl.tensor,
    means: gl.tensor,
    log_weights: gl.tensor,
    score_scale: gl.tensor,
    shape: _Shape,
    EARLY: gl.constexpr,
) -> None:
    CODED: gl.constexpr = pages.SCALES != "none"
    PAIRED: gl.constexpr = 2 if CODED else 1
    KEY_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _SUMS, 2 * PAIRED)
    VALUE_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _SUMS, 2)
    heads = gl.program_id(0) * _HEADS + _along(0, _HEADS, _SUMS)
    taken = gl.to_tensor(0)
    await_inputs(EARLY, RELEASE=False)
    for part in range(work.first_part, work.end_part):
        row, length, _start, begin, end = locate_part(work.parts, part, shape.WINDOW, _TOKENS)
        query, factor = _load_query(queries, row, pages, shape, gl.DotOperandLayout(1, _SUMS, 2 * PAIRED))
        factor *= score_scale
        if pages.SCALES == "head":
            factor *= gl.load(pages.key_scales + heads)
        peak = gl.full([_HEADS, shape.GROUP_BLOCK], -1e30, gl.float32, gl.SliceLayout(1, _SUMS))
        totals = gl.zeros([_HEADS, _TOKENS, shape.GROUP_BLOCK], gl.float32, _SUMS)
        sums = gl.zeros([_HEADS, pages.SIZE // PAIRED, shape.GROUP_BLOCK], gl.float32, _SUMS)
        odd_sums = gl.zeros_like(sums)
        for page in range(begin, end):
            slot = taken % shape.STAGES
            left = length - page * _TOKENS
            held = _along(1, _TOKENS, _SUMS) < left
            if shape.WINDOW > 0:
                held &= _along(1, _TOKENS, _SUMS) >= left - shape.WINDOW
            await_slot(ring, taken)
            scores = (
                mma_v2(slots[_KEYS].index(slot).load(KEY_LAYOUT).to(query.dtype), query, gl.zeros_like(totals)) * factor
            )
            value_scales = None
            if pages.SCALES == "token":
                scores *= slots[_KEY_SCALES].index(slot).load(gl.SliceLayout(2, _SUMS))[:, :, None]
                value_scales = slots[_VALUE_SCALES].index(slot).load(gl.SliceLayout(2, _SUMS))[:, :, None]
                scores, value_scales = add_exponents(scores, gl.where(held, value_scales, 0.0))
            values = slots[_VALUES].index(slot).permute((0, 2, 1)).load(VALUE_LAYOUT)
            if left < _TOKENS:  # The rest of the page may be NaN.
                values = gl.where(_along(2, _TOKENS, VALUE_LAYOUT) < left, values, gl.zeros_like(values))
            weights, decay, peak, totals = weigh_page(scores, held, value_scales, peak, totals, 1)
            weights = gl.convert_layout(weights.to(query.dtype), gl.DotOperandLayout(1, _SUMS, 2))
            if CODED:
                values, odd_values = widen_pairs(values, gl.float8e4nv, True)
                odd_sums = mma_v2(odd_values, weights, odd_sums * decay)
            sums = mma_v2(values, weights, sums * decay)
            await_other_warps()
            free_slot(ring, taken)
            taken += 1

        total = gl.sum(totals, 1)[:, None, :]
        gain = 1.0 / gl.where(total == 0, 1.0, total)
        if pages.SCALES == "head":
            gain *= gl.load(pages.value_scales + heads)
        mean = sums * gain
        if CODED:
            mean = gl.join(mean, odd_sums * gain).permute(0, 1, 3, 2).reshape(_HEADS, pages.SIZE, shape.GROUP_BLOCK)
        MEAN: gl.constexpr = mean.type.layout
        mean_rows, exist = _head_rows(part, pages, shape, MEAN)
        gl.store(means + (mean_rows * pages.SIZE + _along(1, pages.SIZE, MEAN)), mean, exist)
        weight_rows, exist = _head_rows(part, pages, shape, _SUMS)
        gl.store(log_weights + weight_rows, peak[:, None, :] + gl.log2(total), exist)


@gluon.jit
def _head_rows(row: gl.tensor, pages: Pages, shape: _Shape, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Where this program's query heads lie in [rows, heads], and which of them are not padding."""
    members = _along(2, shape.GROUP_BLOCK, LAYOUT)
    kv_heads = row * pages.HEADS + gl.program_id(0) * _HEADS + _along(0, _HEADS, LAYOUT)
    return kv_heads * shape.GROUP + members, members < shape.GROUP


@gluon.jit
def _load_query(
    queries: gl.tensor, row: gl.tensor, pages: Pages, shape: _Shape, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """[heads, features, members of the group], and what it has been divided by."""
    rows, exist = _head_rows(row, pages, shape, LAYOUT)
    query = gl.load(queries + (rows * pages.SIZE + _along(1, pages.SIZE, LAYOUT)), exist, 0.0)
    factor = gl.full([_HEADS, shape.GROUP_BLOCK], 1.0, gl.float32, gl.SliceLayout(1, _SUMS))
    if pages.SCALES != "none":
        query, gain = into_float16(query, 1)
        factor /= gl.convert_layout(gain, factor.type.layout)
    return query, factor[:, None, :]


@gluon.jit
def _along(AXIS: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Indices along one of three axes."""
    LAST: gl.constexpr = 1 if AXIS == 2 else 2
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    return gl.arange(0, COUNT, gl.SliceLayout(FIRST, gl.SliceLayout(LAST, LAYOUT))).expand_dims(FIRST).expand_dims(LAST)
