"""Block-scaled experts for many tokens on Hopper, in Gluon. The first product activates and rounds its own result.

A program stays on its processor. A job is up to 128 of an expert's pairs times two blocks of its outputs: a gate's
and the matching up's, or two neighbours. One warp group gathers the tokens and fetches the weights, and two multiply.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma, warpgroup_mma

from fp8.matmul.routing import Routing
from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import encode
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.kernels.operands import Output, Target, dynamic_scale
from fp8.numbers.kernels.rings import (
    await_slot,
    claim_slot,
    free_slot,
    ring_for,
    slot_of,
    slots_for,
    sums_layout,
    tiles_of,
)
from fp8.numbers.rounding import Activations
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.ops.activations.kernel import apply
from fp8.ops.experts import BLOCK, FusedExperts

_STAGES = tl.constexpr(4)
_BLOCK = tl.constexpr(BLOCK)
_LISTED = tl.constexpr(16)  # Tiles that one program lists.
_ROWS = tl.constexpr(BLOCK // 2)


class _Work(NamedTuple):
    tiles: Any  # [tiles, 3]: expert, first place in `members`, pairs. The unused ones have no pairs.
    members: Any
    x: Any
    x_scale: Any
    w_scale: Any
    rows: Any  # Of x.
    pairs: Any


class _Shape(NamedTuple):
    N: tl.constexpr
    K: tl.constexpr
    FUNCTION: tl.constexpr  # Empty for the second product.


def through_experts(x: Activations, routing: Routing, fused: FusedExperts) -> Tensor:
    assert routing.counts is not None
    device, experts, pairs = x.data.device, routing.counts.shape[0], routing.experts.numel()
    # More than can be used, since every program ends at an unused one.
    count = pairs // BLOCK + min(experts, pairs) + hardware_of(device).processors
    tiles = torch.empty((count, 3), dtype=torch.int32, device=device)
    _list_tiles_kernel[(-(-count // _LISTED.value),)](
        routing.counts,
        tiles,
        count,
        routing.experts.shape[1],
        experts,
        power_of_two_above(experts),
        **launch_options(device),
    )
    inner = Output(pairs, fused.down.data.shape[1], fused.dtype, device, fused.rounding)
    _multiply(x, fused.gate_up, tiles, routing, inner, fused.activation.function.value)
    routed = Output(pairs, x.data.shape[1], fused.dtype, device, None)
    _multiply(inner.result(), fused.down, tiles, routing, routed, "")
    return routed.data.view(*routing.experts.shape, -1)


def _multiply(x: Any, weight: ScaledTensor, tiles: Tensor, routing: Routing, output: Output, function: str) -> None:
    rows, depth = x.data.shape
    assert x.scale.stride(0) == 1 and x.data.is_contiguous()
    outputs = output.data.shape[1] * (2 if function else 1)
    _experts_kernel[(hardware_of(x.data.device).processors,)](
        tiles,
        routing.members,
        x.data,
        x.scale,
        tiles_of(weight.data, [BLOCK, BLOCK]),
        weight.scale.contiguous(),
        routing.weights,
        rows,
        routing.experts.numel(),
        output.target,
        _Shape(*map(tl.constexpr, (outputs, depth, function))),
        num_warps=4,
        **launch_options(x.data.device),
    )


@triton.jit(do_not_specialize=["tile_count", "tokens"])
def _list_tiles_kernel(
    counts: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    experts, numbers = tl.arange(0, SLOTS)[None, :], tl.program_id(0) * _LISTED + tl.arange(0, _LISTED)
    pairs = tl.load(counts + experts, experts < EXPERTS, 0)
    needed = tl.cdiv(pairs, _BLOCK)
    passed = tl.cumsum(needed, 1) <= numbers[:, None]
    expert = tl.sum(passed.to(tl.int32), 1)
    first = (numbers - tl.sum(tl.where(passed, needed, 0), 1)) * _BLOCK
    left = tl.sum(tl.where(experts == expert[:, None], pairs, 0), 1) - first
    tl.store(tiles + 3 * numbers, expert, numbers < tile_count)
    tl.store(tiles + 3 * numbers + 1, expert * tokens + first, numbers < tile_count)
    tl.store(tiles + 3 * numbers + 2, tl.minimum(left, _BLOCK), numbers < tile_count)


@gluon.jit(do_not_specialize=["rows", "pairs"])
def _experts_kernel(
    tiles: gl.tensor,
    members: gl.tensor,
    x: gl.tensor,
    x_scale: gl.tensor,
    w: tma.tensor_descriptor,
    w_scale: gl.tensor,
    shares: gl.tensor,
    rows: gl.tensor,
    pairs: gl.tensor,
    target: Target,
    shape: _Shape,
    EARLY: gl.constexpr,
) -> None:
    # The ring holds the tokens, and its barriers stand for the weights too. Each of 128 threads reports its own copies.
    ring = ring_for(w, _STAGES, 129, 2)
    w_slots = slots_for(w, 2 * _STAGES)
    await_inputs(EARLY)
    work = _Work(tiles, members, x, x_scale, w_scale, rows, pairs)
    gl.warp_specialize(
        [
            (_multiply_half, (work, ring, w_slots, shares, target, shape, 0)),
            (_multiply_half, (work, ring, w_slots, shares, target, shape, 1)),
            (_fetch, (work, ring, w_slots, w, shape)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def _job(work: _Work, number: gl.tensor, shape: _Shape) -> tuple[gl.tensor, ...]:
    """Its first place in `members`, its pairs, its place among the outputs, and the weight's two blocks of rows."""
    BLOCKS: gl.constexpr = shape.N // _BLOCK
    tile, column = work.tiles + 3 * (number // (BLOCKS // 2)), number % (BLOCKS // 2)
    first = gl.load(tile) * BLOCKS + (column if shape.FUNCTION != "" else 2 * column)
    return gl.load(tile + 1), gl.load(tile + 2), column, first, first + (BLOCKS // 2 if shape.FUNCTION != "" else 1)


@gluon.jit
def _fetch(
    work: _Work, ring: gl.tuple, w_slots: gl.shared_memory_descriptor, w: tma.tensor_descriptor, shape: _Shape
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    places, depths = gl.arange(0, _BLOCK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, _BLOCK, gl.SliceLayout(0, LAYOUT))
    number, fetched = gl.program_id(0), gl.to_tensor(0)
    start, count, _, first, second = _job(work, number, shape)
    while count > 0:
        rows = gl.load(work.members + start + gl.minimum(places, count - 1)) % work.rows
        offsets = rows[:, None] * shape.K + depths[None, :]
        for depth in range(0, shape.K, _BLOCK):
            filled = claim_slot(ring, fetched)
            slot = fetched % _STAGES
            mbarrier.expect(filled, 2 * _BLOCK * _BLOCK)
            tma.async_copy_global_to_shared(w, [first * _BLOCK, depth], filled, w_slots.index(2 * slot))
            tma.async_copy_global_to_shared(w, [second * _BLOCK, depth], filled, w_slots.index(2 * slot + 1))
            async_copy.async_copy_global_to_shared(
                slot_of(ring, fetched), work.x + depth + offsets, places[:, None] < count
            )
            async_copy.mbarrier_arrive(filled, increment_count=False)
            fetched += 1
        number += gl.num_programs(0)
        start, count, _, first, second = _job(work, number, shape)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _multiply_half(
    work: _Work,
    ring: gl.tuple,
    w_slots: gl.shared_memory_descriptor,
    shares: gl.tensor,
    target: Target,
    shape: _Shape,
    HALF: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = sums_layout(_BLOCK, True)
    STEPS: gl.constexpr = shape.K // _BLOCK
    places = HALF * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, SUMS))
    number, taken = gl.program_id(0), gl.to_tensor(0)
    start, count, column, first, second = _job(work, number, shape)
    while count > 0:
        if count > HALF * _ROWS:
            pairs = gl.load(work.members + start + places, places < count, -1)
            x_rows = gl.maximum(pairs, 0) % work.rows
            first_sums = gl.zeros([_ROWS, _BLOCK], gl.float32, SUMS)
            second_sums = gl.zeros_like(first_sums)
            for step in range(STEPS):
                x_scale = gl.load(work.x_scale + step * work.rows + x_rows)
                first_scale = gl.load(work.w_scale + first * STEPS + step)
                second_scale = gl.load(work.w_scale + second * STEPS + step)
                await_slot(ring, taken + step)
                x = slot_of(ring, taken + step).slice(HALF * _ROWS, _ROWS)
                slot = (taken + step) % _STAGES
                first_sums += _product(x, w_slots.index(2 * slot)) * (x_scale * first_scale)[:, None]
                partial = _product(x, w_slots.index(2 * slot + 1))
                free_slot(ring, taken + step)
                second_sums += partial * (x_scale * second_scale)[:, None]
            if shape.FUNCTION != "":
                values = apply(shape.FUNCTION, first_sums) * second_sums
                scale = dynamic_scale(target, gl.max(gl.abs(values), 1))
                gl.store(target.scale + column * work.pairs + pairs, scale, pairs >= 0)
                codes = encode(values, scale[:, None], target.LIMIT, target.FORMAT, target.data.dtype.element_ty)
                _store(target, codes, pairs, column)
            else:
                share = gl.load(shares + gl.maximum(pairs, 0))[:, None]
                _store(target, (first_sums * share).to(target.data.dtype.element_ty), pairs, 2 * column)
                _store(target, (second_sums * share).to(target.data.dtype.element_ty), pairs, 2 * column + 1)
        else:
            for step in range(STEPS):
                await_slot(ring, taken + step)
                free_slot(ring, taken + step)
        taken += STEPS
        number += gl.num_programs(0)
        start, count, column, first, second = _job(work, number, shape)


@gluon.jit
def _product(x: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor) -> gl.tensor:
    unused = gl.zeros([_ROWS, _BLOCK], gl.float32, sums_layout(_BLOCK, True))
    return warpgroup_mma(x, w.permute((1, 0)), unused, use_acc=False)


@gluon.jit
def _store(target: Target, values: gl.tensor, pairs: gl.tensor, block: gl.tensor) -> None:
    WIDTH: gl.constexpr = 128 // values.dtype.primitive_bitwidth  # So that each thread stores 16 bytes at once.
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH], [32 * WIDTH // _BLOCK, _BLOCK // WIDTH], [4, 1], [1, 0])
    rows = gl.convert_layout(pairs, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = block * _BLOCK + gl.arange(0, _BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(target.data + rows.to(gl.int64) * target.COLS + columns, gl.convert_layout(values, LAYOUT), rows >= 0)
