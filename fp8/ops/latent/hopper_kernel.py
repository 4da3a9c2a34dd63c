"""Weighted means of FP8 latents on Hopper, in Gluon: Triton cannot fetch ahead a tile that two products read.

Tokens are rows and heads are columns, since Hopper's products want 64 rows. Codes are read in pairs, because hardware
transposes 16-bit elements, so the even and the odd features each have their own product.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from fp8.numbers.kernels.codes import widen_pairs
from fp8.numbers.kernels.launch import await_inputs, launch_options, release_next_kernel
from fp8.numbers.kernels.rings import sums_layout
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent.operands import Store
from fp8.ops.latent.parts import Parts, locate_part

SIZES = ((256, 64), (512, 64))  # Of a latent and a rotated key.
_PAGE = gl.constexpr(PAGE_SIZE)
_TOKENS = gl.constexpr(64)
_STAGES = gl.constexpr(2)  # More would leave no shared memory for a second program.
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


def attend_codes(programs: int, arguments: tuple, device: torch.device) -> None:
    _attend_codes_kernel[(programs,)](*arguments, num_warps=4, **launch_options(device))


@gluon.jit(do_not_specialize=["per_row"])
def _attend_codes_kernel(
    absorbed: gl.tensor,
    rotated_queries: gl.tensor,
    latents: Store,
    rotated: Store,
    parts: Parts,
    per_row: gl.tensor,
    means: gl.tensor,
    log_weights: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """For a group of heads: the weighted mean of a part's latents, and log2 of its total weight."""
    release_next_kernel(EARLY)
    GROUPS: gl.constexpr = (HEADS + GROUP - 1) // GROUP
    PAIRS: gl.constexpr = latents.SIZE // 2
    SUMS: gl.constexpr = sums_layout(GROUP, False)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    part, first_head = gl.program_id(0) // GROUPS, gl.program_id(0) % GROUPS * GROUP
    row, table, begin, end = locate_part(parts, part, per_row, _TOKENS, EARLY)
    if row < 0:
        return
    stages = (
        gl.allocate_shared_memory(gl.uint16, [_STAGES, _TOKENS, PAIRS], _SHARED),
        gl.allocate_shared_memory(rotated.data.dtype.element_ty, [_STAGES, _TOKENS, rotated.SIZE], _SHARED),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _TOKENS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    await_inputs(EARLY, RELEASE=False)
    for index in gl.static_range(_STAGES):
        first = begin + index * _TOKENS
        _fetch(stages, index, latents, rotated, _entries(table, first, end, parts.KEPT), first, end, parts.KEPT)

    heads = first_head + gl.arange(0, GROUP, gl.SliceLayout(1, _ROWS))
    query_rows = row.to(gl.int64) * HEADS + gl.minimum(heads, HEADS - 1)
    even, odd = gl.split(gl.load(_places(absorbed, query_rows, latents.SIZE)).reshape(GROUP, PAIRS, 2))
    even_query, odd_query = _as_columns(even), _as_columns(odd)
    rotated_query = _as_columns(gl.load(_places(rotated_queries, query_rows, rotated.SIZE)))
    shared_weights = gl.allocate_shared_memory(gl.float16, [GROUP, _TOKENS], _SHARED).permute((1, 0))
    fence_async_shared()

    zeros = gl.zeros([_TOKENS, GROUP], gl.float32, SUMS)
    peak, totals = gl.full([GROUP], -1e30, gl.float32, gl.SliceLayout(0, SUMS)), zeros
    even_sums, odd_sums = gl.zeros([PAIRS, GROUP], gl.float32, SUMS), gl.zeros([PAIRS, GROUP], gl.float32, SUMS)
    for start in range(begin, end, _TOKENS):
        stage, ahead = (start - begin) // _TOKENS % _STAGES, start + _STAGES * _TOKENS
        entries = _entries(table, ahead, end, parts.KEPT)
        async_copy.wait_group(_STAGES - 1)
        held = start + gl.arange(0, _TOKENS, gl.SliceLayout(1, SUMS)) < end
        scales = gl.where(held, stages[2].index(stage).load(gl.SliceLayout(1, SUMS)), 1.0)[:, None]
        even_keys, odd_keys = widen_pairs(stages[0].index(stage).load(OPERAND), gl.float8e4nv, True)
        scores = warpgroup_mma(odd_keys, odd_query, warpgroup_mma(even_keys, even_query, zeros, use_acc=False))
        # A scale would underflow a float16 weight, so it joins the score instead.
        scores = warpgroup_mma(stages[1].index(stage).load(OPERAND), rotated_query, scores * scales + gl.log2(scales))
        scores = gl.where(held[:, None], scores, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 0))
        weights, decay = gl.exp2(scores - new_peak[None, :]), gl.exp2(peak - new_peak)[None, :]
        peak, totals = new_peak, totals * decay + weights * (1.0 / scales)
        shared_weights.store(weights.to(gl.float16))
        fence_async_shared()
        pairs = stages[0].index(stage).permute((1, 0)).load(OPERAND)
        _fetch(stages, stage, latents, rotated, entries, ahead, end, parts.KEPT)
        even_values, odd_values = widen_pairs(pairs, gl.float8e4nv, True)
        even_sums = warpgroup_mma(even_values, shared_weights, even_sums * decay)
        odd_sums = warpgroup_mma(odd_values, shared_weights, odd_sums * decay)
    async_copy.wait_group(0)

    total = gl.sum(totals, 0)
    share = (1.0 / gl.where(total == 0, 1.0, total))[None, :]
    mean = gl.join(even_sums * share, odd_sums * share).permute(1, 0, 2).reshape(GROUP, latents.SIZE)
    out_rows = part.to(gl.int64) * HEADS + heads
    gl.store(_places(means, out_rows, latents.SIZE), gl.convert_layout(mean, _ROWS), (heads < HEADS)[:, None])
    gl.store(log_weights + out_rows, gl.convert_layout(peak + gl.log2(total), heads.type.layout), heads < HEADS)


@gluon.jit
def _entries(table: gl.tensor, start: gl.tensor, end: gl.tensor, KEPT: gl.constexpr) -> gl.tensor:
    """For each token of a tile, its slot if it was selected, or else its page."""
    places = start + gl.arange(0, _TOKENS, gl.SliceLayout(1, _ROWS))
    return gl.load(table + (places if KEPT > 0 else places // _PAGE), places < end, 0)


@gluon.jit
def _fetch(
    stages: gl.tuple,
    stage: gl.tensor,
    latents: Store,
    rotated: Store,
    entries: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    KEPT: gl.constexpr,
) -> None:
    """Tokens from `end` on become zeros."""
    places = start + gl.arange(0, _TOKENS, gl.SliceLayout(1, _ROWS))
    slots, held = entries.to(gl.int64) if KEPT > 0 else entries.to(gl.int64) * _PAGE + places % _PAGE, places < end
    pairs = _places(latents.data.to(gl.pointer_type(gl.uint16)), slots, latents.SIZE // 2)
    async_copy.async_copy_global_to_shared(stages[0].index(stage), pairs, held[:, None])
    keys = _places(rotated.data, slots, rotated.SIZE)
    async_copy.async_copy_global_to_shared(stages[1].index(stage), keys, held[:, None])
    async_copy.async_copy_global_to_shared(stages[2].index(stage), latents.scales + slots, held)
    async_copy.commit_group()


@gluon.jit
def _places(matrix: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return matrix + rows[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _ROWS))[None, :]


@gluon.jit
def _as_columns(queries: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(queries.dtype, queries.shape, _SHARED, queries).permute((1, 0))
