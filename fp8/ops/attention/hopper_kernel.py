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
from fp8.numbers.kernels.rings import await_slot, codes_in, fetch, free_slot, ring_for, slot_of, sums_layout, tiles_of
from fp8.ops.attention.batch import NEAR_KEYS, QUERY_TILE, AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.page_kernel import align_pages, dequantize_pages

HEAD_SIZES = (64, 128, 256)
_STAGES = gl.constexpr(2)
_ROWS = gl.constexpr(QUERY_TILE // 2)
_PAGE = gl.constexpr(PAGE_SIZE)
_NEAR_KEYS = gl.constexpr(NEAR_KEYS)
_WEIGHT_BITS = gl.constexpr(8)  # Weights up to 256 use the codes' whole range.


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
    far_tiles: Any  # As `far_tiles` counts them.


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
    FAR_IN_FP8: gl.constexpr


def attend_chunks(queries: Tensor, cache: KvCache, batch: AttentionBatch, out: Tensor) -> None:
    """Fill the rows of `out` [rows, heads * size] that belong to longer spans."""
    _, heads, size = queries.shape
    keys_per_tile = 128 if size <= 128 else 64
    context = dequantize_pages(cache, batch.context_pages, batch.tile_uses if cache.fp8_operands else None)
    keys, values = far_keys, far_values = [tiles_of(each.view(-1, size), [keys_per_tile, size]) for each in context]
    tile_scales = out  # Any pointer, where it is not read.
    if cache.fp8_operands:
        key_codes, value_codes, tile_scales = align_pages(cache, batch.context_pages, batch.tile_uses)
        far_keys = tiles_of(key_codes.view(-1, size), [keys_per_tile, size])
        far_values = tiles_of(value_codes.view(-1, keys_per_tile), [size, keys_per_tile])
    tiles = batch.query_tiles.shape[0]
    shape = (batch.window or 0, heads, cache.kv_heads, size, keys_per_tile, cache.fp8_operands)
    _flash_kernel[(min(tiles * heads, hardware_of(queries.device).processors),)](
        tiles_of(queries.flatten(1), [QUERY_TILE // 2, size]),
        keys,
        values,
        far_keys,
        far_values,
        batch.query_tiles,
        tiles,
        context.shape[2],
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
    far_keys: tma.tensor_descriptor,
    far_values: tma.tensor_descriptor,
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
    work = _Work(query_tiles, tile_count, context_tokens, score_scale, tile_scales, out)
    gl.warp_specialize(
        [
            (_attend, (work, rings, shape, 0)),
            (_attend, (work, rings, shape, 1)),
            (_fetch, (work, rings, (queries, keys, values, far_keys, far_values), shape)),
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
    far_tiles = gl.maximum((position - _NEAR_KEYS) // shape.KEYS - 1, 0) * (1 if shape.FAR_IN_FP8 else 0)
    return _Job(first_row, count, position, head, keys_at, first_key, far_tiles)


@gluon.jit
def _fetch(work: _Work, rings: gl.tuple, sources: gl.tuple, shape: _Shape) -> None:
    """Keys stay a tile ahead of values, as they are used."""
    done, fetched = gl.to_tensor(0), gl.to_tensor(0)
    job = _job(work, done, shape)
    while job.rows > 0:
        _fetch_tile(rings, sources, fetched, job, 0, shape, 1)
        for half in gl.static_range(2):
            fetch(rings[0], 2 * done + half, sources[0], job.first_row + half * _ROWS, job.head * shape.SIZE)
        count = gl.cdiv(job.position + job.rows - job.first_key, shape.KEYS)
        for turn in range(count):
            if turn + 1 < count:
                _fetch_tile(rings, sources, fetched + 1, job, turn + 1, shape, 1)
            _fetch_tile(rings, sources, fetched, job, turn, shape, 2)
            fetched += 1
        done += 1
        job = _job(work, done, shape)


@gluon.jit
def _fetch_tile(
    rings: gl.tuple, sources: gl.tuple, number: gl.tensor, job: _Job, turn: gl.tensor, shape: _Shape, RING: gl.constexpr
) -> None:
    """The far tiles have the first turns, then comes the first tile, and then the rest."""
    key = job.keys_at + job.first_key + gl.where(turn == job.far_tiles, 0, turn * shape.KEYS)
    if shape.FAR_IN_FP8 and turn < job.far_tiles:
        tile = key // shape.KEYS + 1
        fetch(rings[RING], number, sources[RING + 2], tile * (shape.KEYS if RING == 1 else shape.SIZE), 0)
    else:
        fetch(rings[RING], number, sources[RING], key, 0)


@gluon.jit
def _attend(work: _Work, rings: gl.tuple, shape: _Shape, HALF: gl.constexpr) -> None:
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])  # So that a warp writes whole cache lines.
    done, taken = gl.to_tensor(0), gl.to_tensor(0)
    job = _job(work, done, shape)
    while job.rows > 0:
        await_slot(rings[0], 2 * done + HALF)
        query = slot_of(rings[0], 2 * done + HALF)
        state = _no_sums(shape, False)
        if shape.FAR_IN_FP8 and job.far_tiles > 0:
            state = _attend_far(work, rings, query, job, taken, shape)
            taken += job.far_tiles
        queries = (query, gl.zeros_like(state.peak) + work.score_scale, job.position + HALF * _ROWS)
        scores = _score_first(rings, query, taken, shape, False)
        state = _weigh(scores, queries[1], queries[2] - job.first_key, state, state.unit, shape, True, False)
        await_slot(rings[2], taken)
        masked_from = job.first_key + shape.KEYS
        if shape.WINDOW == 0:
            masked_from = gl.maximum((job.position + 1) // shape.KEYS * shape.KEYS, masked_from)
            for key in range((1 + job.far_tiles) * shape.KEYS, masked_from, shape.KEYS):
                state = _step(rings, queries, state, taken, key, shape, False)
                taken += 1
        for key in range(masked_from, job.position + job.rows, shape.KEYS):
            state = _step(rings, queries, state, taken, key, shape, True)
            taken += 1
        free_slot(rings[0], 2 * done + HALF)

        rows_left, first_row, head = job.rows - HALF * _ROWS, job.first_row + HALF * _ROWS, job.head
        done += 1
        job = _job(work, done, shape)  # Its loads take as long as the last product.
        weights = _as_operand(state.weights, query.dtype, shape)
        sums = warpgroup_mma(weights, slot_of(rings[2], taken), _times(state.sums, state.decay))
        free_slot(rings[2], taken)
        means = _times(sums, 1.0 / state.total)
        taken += 1
        rows = gl.arange(0, _ROWS, gl.SliceLayout(1, OUT))[:, None]
        offsets = rows * (shape.HEADS * shape.SIZE) + gl.arange(0, shape.SIZE, gl.SliceLayout(0, OUT))[None, :]
        out = work.out + (first_row.to(gl.int64) * shape.HEADS + head) * shape.SIZE
        gl.store(out + offsets, gl.convert_layout(means.to(out.dtype.element_ty), OUT), rows < rows_left)


@gluon.jit
def _attend_far(
    work: _Work, rings: gl.tuple, query: gl.shared_memory_descriptor, job: _Job, taken: gl.tensor, shape: _Shape
) -> _Sums:
    """In FP8. Returns the state from which the other tiles go on in 16 bits."""
    codes, scale = _round_queries(query.load(sums_layout(shape.KEYS, True)))
    gain, scales = scale * work.score_scale, work.tile_scales + (job.keys_at // shape.KEYS + 1) * 2
    scores = _score_first(rings, codes, taken, shape, True)
    far = _weigh(scores, gain * gl.load(scales), 0, _no_sums(shape, True), gl.load(scales + 1), shape, False, True)
    await_slot(rings[2], taken)
    for turn in range(1, job.far_tiles):
        # The registers hold both products, but not the one of values beside the softmax.
        product = _start_far_values(rings, far, taken + turn - 1, shape)
        scores = _start_scores(rings, codes, taken + turn, shape, True)
        key_scale, unit = gl.load(scales + 2 * turn), gl.load(scales + 2 * turn + 1)
        sums = _times(far.sums, far.decay) + warpgroup_mma_wait(1, deps=[product])
        free_slot(rings[2], taken + turn - 1)
        await_slot(rings[2], taken + turn)
        scores = warpgroup_mma_wait(0, deps=[scores])
        free_slot(rings[1], taken + turn)
        far = _Sums(far.weights, far.decay, far.peak, far.total, sums, far.unit)
        far = _weigh(scores, gain * key_scale, 0, far, unit, shape, False, True)
    last = taken + job.far_tiles - 1
    sums = _times(far.sums, far.decay) + warpgroup_mma_wait(0, deps=[_start_far_values(rings, far, last, shape)])
    free_slot(rings[2], last)
    sums *= far.unit / 2**_WEIGHT_BITS
    near = _no_sums(shape, False)
    peak, total = _like(far.peak, near.peak), _like(far.total / 2**_WEIGHT_BITS, near.total)
    return _Sums(near.weights, near.decay, peak, total, _like(sums, near.sums), near.unit)


@gluon.jit
def _no_sums(shape: _Shape, FP8: gl.constexpr) -> _Sums:
    SCORES: gl.constexpr = sums_layout(shape.KEYS, FP8)
    zeros = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    sums = gl.zeros([_ROWS, shape.SIZE], gl.float32, sums_layout(shape.SIZE, FP8))
    return _Sums(gl.zeros([_ROWS, shape.KEYS], gl.float32, SCORES), zeros, zeros - 1e30, zeros, sums, gl.to_tensor(1.0))


@gluon.jit
def _like(values: gl.tensor, other: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, other.type.layout, assert_trivial=True)


@gluon.jit
def _step(
    rings: gl.tuple,
    queries: gl.tuple,
    state: _Sums,
    taken: gl.tensor,
    key: gl.tensor,
    shape: _Shape,
    MASKED: gl.constexpr,
) -> _Sums:
    """In 16 bits, add the values of tile number `taken`, and score the next, whose keys begin at `key`."""
    sums = _times(state.sums, state.decay)
    weights = _as_operand(state.weights, rings[2][0].dtype, shape)
    scores = _start_scores(rings, queries[0], taken + 1, shape, False)
    product = warpgroup_mma(weights, slot_of(rings[2], taken), sums, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    free_slot(rings[1], taken + 1)
    state = _weigh(scores, queries[1], queries[2] - key, state, state.unit, shape, MASKED, False)
    await_slot(rings[2], taken + 1)  # Here, or the assembler would move the next wait above the softmax.
    sums = warpgroup_mma_wait(0, deps=[product])
    free_slot(rings[2], taken)
    return _Sums(state.weights, state.decay, state.peak, state.total, sums, state.unit)


@gluon.jit
def _score_first(
    rings: gl.tuple, query: gl.shared_memory_descriptor, taken: gl.tensor, shape: _Shape, FP8: gl.constexpr
) -> gl.tensor:
    scores = warpgroup_mma_wait(0, deps=[_start_scores(rings, query, taken, shape, FP8)])
    free_slot(rings[1], taken)
    return scores


@gluon.jit
def _start_scores(
    rings: gl.tuple, query: gl.shared_memory_descriptor, taken: gl.tensor, shape: _Shape, FP8: gl.constexpr
) -> Any:
    await_slot(rings[1], taken)
    keys = slot_of(rings[1], taken)
    if FP8:
        keys = codes_in(keys, shape.KEYS, shape.SIZE)
    unused = gl.zeros([_ROWS, shape.KEYS], gl.float32, sums_layout(shape.KEYS, FP8))
    return warpgroup_mma(query, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor,
    gain: gl.tensor,
    first_distance: gl.tensor,
    state: _Sums,
    unit: gl.tensor,
    shape: _Shape,
    MASKED: gl.constexpr,
    FP8: gl.constexpr,
) -> _Sums:
    if MASKED:
        rows = first_distance + gl.arange(0, _ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, shape.KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = rows >= columns
        if shape.WINDOW > 0:
            visible &= rows - shape.WINDOW < columns
        scores = gl.where(visible, scores, float("-inf"))
    peak = gl.maximum(state.peak, gl.max(scores, 1) * gain)
    offset = peak - _WEIGHT_BITS if FP8 else peak
    weights, decay = gl.exp2(scores * gain[:, None] - offset[:, None]), gl.exp2(state.peak - peak)
    total = state.total * decay + gl.sum(weights, 1)
    if FP8:
        decay *= state.unit / unit
    return _Sums(weights, decay, peak, total, state.sums, unit)


@gluon.jit
def _start_far_values(rings: gl.tuple, state: _Sums, taken: gl.tensor, shape: _Shape) -> Any:
    """FP8 units sum in too few bits for a long context, so each tile's product is added apart, in float32."""
    values = codes_in(slot_of(rings[2], taken), shape.SIZE, shape.KEYS).permute((1, 0))
    weights = _as_operand(state.weights, values.dtype, shape)
    return warpgroup_mma(weights, values, gl.zeros_like(state.sums), use_acc=False, is_async=True)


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
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(shape.SIZE, AS.is_fp8()), 32 // AS.primitive_bitwidth)
    return gl.convert_layout(weights, LAYOUT, assert_trivial=True).to(AS)
