"""Flash attention for prompt chunks on Hopper, in Gluon, which lets a kernel schedule its own warps.

A program stays on its processor and takes one job after another: a tile of queries, for one head. One warp fetches
tiles by TMA. Two warp groups have 64 queries each, so that one's softmax runs beside the other's products.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.rings import await_slot, fetch, free_slot, ring_for, slot_of, sums_layout, tiles_of
from fp8.ops.attention.batch import QUERY_TILE, AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.page_kernel import align_pages, dequantize_pages

HEAD_SIZES = (64, 128, 256)
_STAGES = gl.constexpr(2)
_ROWS = gl.constexpr(QUERY_TILE // 2)
_PAGE = gl.constexpr(PAGE_SIZE)


class _Work(NamedTuple):
    query_tiles: Any
    tile_count: Any
    context_tokens: Any
    score_scale: Any
    tile_scales: Any  # Only for FP8 operands: see `align_pages`.
    out: Any


class _Job(NamedTuple):
    first_row: Any
    rows: Any  # None are left once the work is done.
    position: Any  # Of its first row.
    head: Any
    keys_at: Any  # Where position 0 of its KV head lies among the keys.
    first_key: Any


class _Sums(NamedTuple):
    """The online softmax, after a tile's scores and before its values."""

    weights: Any  # The tile's.
    decay: Any  # What `sums` is yet to be multiplied by.
    peak: Any
    total: Any
    sums: Any
    unit: Any  # Of `sums`, once decayed: the scale of the tile's values.


class _Shape(NamedTuple):
    WINDOW: gl.constexpr
    HEADS: gl.constexpr
    KV_HEADS: gl.constexpr
    SIZE: gl.constexpr
    KEYS: gl.constexpr
    FP8: gl.constexpr


def attend_chunks(queries: Tensor, cache: KvCache, batch: AttentionBatch, out: Tensor) -> None:
    """Fill the rows of `out` [rows, heads * size] that belong to longer spans."""
    _, heads, size = queries.shape
    keys_per_tile = 128 if size <= 128 else 64
    if cache.fp8_operands:
        keys, values, tile_scales = align_pages(cache, batch.context_pages)
        value_tile = [size, keys_per_tile]
    else:
        keys, values = dequantize_pages(cache, batch.context_pages)
        tile_scales, value_tile = None, [keys_per_tile, size]
    tiles = batch.query_tiles.shape[0]
    shape = (batch.window or 0, heads, cache.kv_heads, size, keys_per_tile, cache.fp8_operands)
    _flash_kernel[(min(tiles * heads, hardware_of(queries.device).processors),)](
        tiles_of(queries.flatten(1), [QUERY_TILE // 2, size]),
        tiles_of(keys.view(-1, size), [keys_per_tile, size]),
        tiles_of(values.view(-1, value_tile[1]), value_tile),
        batch.query_tiles,
        tiles,
        keys.shape[1],
        math.log2(math.e) / math.sqrt(size),
        tile_scales,
        out,
        _Shape(*map(gl.constexpr, shape)),
        num_warps=4,
        **launch_options(queries.device),
    )


@gluon.jit(do_not_specialize=["tile_count", "context_tokens"])
def _flash_kernel(
    queries: tma.tensor_descriptor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    query_tiles: gl.tensor,
    tile_count: gl.tensor,
    context_tokens: gl.tensor,
    score_scale: gl.tensor,
    tile_scales: gl.tensor,
    out: gl.tensor,
    shape: _Shape,
    EARLY: gl.constexpr,
) -> None:
    rings = (ring_for(queries, 2, 1, 1), ring_for(keys, _STAGES, 1, 2), ring_for(values, _STAGES, 1, 2))
    await_inputs(EARLY)
    work = _Work(query_tiles, tile_count, context_tokens, score_scale, tile_scales if shape.FP8 else out, out)
    gl.warp_specialize(
        [
            (_attend, (work, rings, shape, 0)),
            (_attend, (work, rings, shape, 1)),
            (_fetch, (work, rings, (queries, keys, values), shape)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _job(work: _Work, done: gl.tensor, shape: _Shape) -> _Job:
    # Tiles get cheaper along the table, so after each job the programs change ends.
    programs = gl.num_programs(0)
    number = done * programs + gl.where(done % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    exists = number < work.tile_count * shape.HEADS
    tile, head = work.query_tiles + 4 * gl.where(exists, number // shape.HEADS, 0), number % shape.HEADS
    first_row, count, position = gl.load(tile), gl.where(exists, gl.load(tile + 1), 0), gl.load(tile + 2)
    keys_at = head // (shape.HEADS // shape.KV_HEADS) * work.context_tokens + gl.load(tile + 3) * _PAGE
    first_key = gl.maximum(position + 1 - shape.WINDOW, 0) // shape.KEYS * shape.KEYS * (shape.WINDOW > 0)
    return _Job(first_row, count, position, head, keys_at, first_key)


@gluon.jit
def _fetch(work: _Work, rings: gl.tuple, sources: gl.tuple, shape: _Shape) -> None:
    """Keys stay a tile ahead of values, as they are used."""
    done, fetched = gl.to_tensor(0), gl.to_tensor(0)
    job = _job(work, done, shape)
    while job.rows > 0:
        fetch(rings[1], fetched, sources[1], job.keys_at + job.first_key, 0)
        for half in gl.static_range(2):
            fetch(rings[0], 2 * done + half, sources[0], job.first_row + half * _ROWS, job.head * shape.SIZE)
        end = job.keys_at + job.position + job.rows
        for key in range(job.keys_at + job.first_key, end, shape.KEYS):
            if key + shape.KEYS < end:
                fetch(rings[1], fetched + 1, sources[1], key + shape.KEYS, 0)
            fetch(rings[2], fetched, sources[2], key // shape.KEYS * shape.SIZE if shape.FP8 else key, 0)
            fetched += 1
        done += 1
        job = _job(work, done, shape)


@gluon.jit
def _attend(work: _Work, rings: gl.tuple, shape: _Shape, HALF: gl.constexpr) -> None:
    SCORES: gl.constexpr = sums_layout(shape.KEYS, shape.FP8)
    SUMS: gl.constexpr = sums_layout(shape.SIZE, shape.FP8)
    done, taken = gl.to_tensor(0), gl.to_tensor(0)
    job = _job(work, done, shape)
    while job.rows > 0:
        await_slot(rings[0], 2 * done + HALF)
        query = slot_of(rings[0], 2 * done + HALF)
        zeros = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        gain = zeros + work.score_scale
        if shape.FP8:
            query, query_scale = _round_queries(query.load(SCORES))
            gain *= query_scale
        queries = (query, gain, job.position + HALF * _ROWS, job.keys_at)
        sums = gl.zeros([_ROWS, shape.SIZE], gl.float32, SUMS)
        state = _Sums(
            gl.zeros([_ROWS, shape.KEYS], gl.float32, SCORES), zeros, zeros - 1e30, zeros, sums, gl.to_tensor(1.0)
        )
        state = _score(work, rings, queries, state, taken, job.first_key, shape, True)
        masked_from = job.first_key + shape.KEYS
        if shape.WINDOW == 0:
            masked_from = gl.maximum((job.position + 1) // shape.KEYS * shape.KEYS, masked_from)
            for key in range(shape.KEYS, masked_from, shape.KEYS):
                state = _step(work, rings, queries, state, taken, key, shape, False)
                taken += 1
        for key in range(masked_from, job.position + job.rows, shape.KEYS):
            state = _step(work, rings, queries, state, taken, key, shape, True)
            taken += 1
        free_slot(rings[0], 2 * done + HALF)

        rows_left, first_row, head = job.rows - HALF * _ROWS, job.first_row + HALF * _ROWS, job.head
        done += 1
        job = _job(work, done, shape)  # Its loads take as long as the last product.
        means = _times(_add_values(rings, state, taken, shape), state.unit / state.total)
        taken += 1
        rows = gl.arange(0, _ROWS, gl.SliceLayout(1, SUMS))[:, None]
        offsets = rows * (shape.HEADS * shape.SIZE) + gl.arange(0, shape.SIZE, gl.SliceLayout(0, SUMS))[None, :]
        out = work.out + (first_row.to(gl.int64) * shape.HEADS + head) * shape.SIZE
        gl.store(out + offsets, means.to(out.dtype.element_ty), rows < rows_left)


@gluon.jit
def _step(
    work: _Work,
    rings: gl.tuple,
    queries: gl.tuple,
    state: _Sums,
    taken: gl.tensor,
    key: gl.tensor,
    shape: _Shape,
    MASKED: gl.constexpr,
) -> _Sums:
    """Add the values of tile number `taken`, and score the next, whose keys begin at `key`."""
    if shape.FP8:  # Its product of values is added apart, which leaves no registers for running both at once.
        sums = _add_values(rings, state, taken, shape)
        state = _score(work, rings, queries, state, taken + 1, key, shape, MASKED)
    else:
        sums = _times(state.sums, state.decay)
        weights = _as_operand(state.weights, rings[2][0].dtype, shape)
        scores = _start_scores(rings, queries[0], taken + 1, shape)
        product = warpgroup_mma(weights, slot_of(rings[2], taken), sums, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[scores])
        free_slot(rings[1], taken + 1)
        state = _weigh(scores, queries[1], queries[2] - key, state, state.unit, shape, MASKED)
        await_slot(rings[2], taken + 1)  # Here, or the assembler would move the next wait above the softmax.
        sums = warpgroup_mma_wait(0, deps=[product])
        free_slot(rings[2], taken)
    return _Sums(state.weights, state.decay, state.peak, state.total, sums, state.unit)


@gluon.jit
def _score(
    work: _Work,
    rings: gl.tuple,
    queries: gl.tuple,
    state: _Sums,
    taken: gl.tensor,
    key: gl.tensor,
    shape: _Shape,
    MASKED: gl.constexpr,
) -> _Sums:
    query, gain, position, keys_at = queries
    unit = state.unit
    if shape.FP8:
        scales = work.tile_scales + (keys_at + key) // shape.KEYS * 2
        gain, unit = gain * gl.load(scales), gl.load(scales + 1)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(rings, query, taken, shape)])
    free_slot(rings[1], taken)
    state = _weigh(scores, gain, position - key, state, unit, shape, MASKED)
    await_slot(rings[2], taken)
    return state


@gluon.jit
def _start_scores(rings: gl.tuple, query: gl.shared_memory_descriptor, taken: gl.tensor, shape: _Shape) -> Any:
    await_slot(rings[1], taken)
    unused = gl.zeros([_ROWS, shape.KEYS], gl.float32, sums_layout(shape.KEYS, shape.FP8))
    return warpgroup_mma(query, slot_of(rings[1], taken).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor,
    gain: gl.tensor,
    first_distance: gl.tensor,
    state: _Sums,
    unit: gl.tensor,
    shape: _Shape,
    MASKED: gl.constexpr,
) -> _Sums:
    if MASKED:
        rows = first_distance + gl.arange(0, _ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, shape.KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = rows >= columns
        if shape.WINDOW > 0:
            visible &= rows - shape.WINDOW < columns
        scores = gl.where(visible, scores, float("-inf"))
    peak = gl.maximum(state.peak, gl.max(scores, 1) * gain)
    offset = peak - 8.0 if shape.FP8 else peak  # Weights up to 256 use the codes' whole range.
    weights, decay = gl.exp2(scores * gain[:, None] - offset[:, None]), gl.exp2(state.peak - peak)
    total = state.total * decay + gl.sum(weights, 1)
    if shape.FP8:
        decay *= state.unit / unit
    return _Sums(weights, decay, peak, total, state.sums, unit)


@gluon.jit
def _add_values(rings: gl.tuple, state: _Sums, taken: gl.tensor, shape: _Shape) -> gl.tensor:
    weights, values = _as_operand(state.weights, rings[2][0].dtype, shape), slot_of(rings[2], taken)
    sums = _times(state.sums, state.decay)
    if shape.FP8:  # FP8 units sum in too few bits for a long context, so each tile is added in float32.
        sums += warpgroup_mma(weights, values.permute((1, 0)), gl.zeros_like(sums), use_acc=False)
    else:
        sums = warpgroup_mma(weights, values, sums)
    free_slot(rings[2], taken)
    return sums


@gluon.jit
def _times(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout))[:, None]


@gluon.jit
def _round_queries(queries: gl.tensor) -> tuple[gl.shared_memory_descriptor, gl.tensor]:
    queries = queries.to(gl.float32)
    scale = gl.maximum(gl.max(gl.abs(queries), 1), 1e-12) * (1.0 / 448.0)
    codes = (queries * (1.0 / scale)[:, None]).to(gl.float8e4nv)
    shared = gl.allocate_shared_memory(codes.dtype, codes.shape, gl.NVMMASharedLayout(codes.shape[1], 8, 2), codes)
    fence_async_shared()
    return shared, scale


@gluon.jit
def _as_operand(weights: gl.tensor, AS: gl.constexpr, shape: _Shape) -> gl.tensor:
    if AS.is_fp8():  # In the order of `align_pages`, in which no code moves between threads.
        KEYS: gl.constexpr = weights.shape[1]
        weights = weights.reshape(_ROWS, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(_ROWS, KEYS)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(shape.SIZE, shape.FP8), 32 // AS.primitive_bitwidth)
    return gl.convert_layout(weights, LAYOUT, assert_trivial=True).to(AS)
