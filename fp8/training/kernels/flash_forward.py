"""Flash attention's forward pass, with FP8 operands in both products.

Here and in the backward pass, a loop's turn ends with the next tile's scores. Triton asks for a turn's tiles only as
the turn before ends, so they arrive during the arithmetic that then comes first. And the one tile that needs a mask
is scored before the loop.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.formats import largest
from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import format_name
from fp8.training.kernels.heads import (
    TILE,
    cast_heads,
    locate,
    operand_order,
    places_of,
    product,
    tile_table,
    token_tiles,
    transposed_tiles,
)
from fp8.training.kernels.numbers import narrow
from fp8.training.problem import FORWARD_KEYS, HeadScales, Problem, empty_heads

# A program's queries, warps and stages.
TILING = (64, 4, 2)
# So few let three programs share a Hopper processor, where one's softmax runs beside the others' products.
HOPPER_REGISTERS = 168
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def attend(q: Tensor, k: Tensor, v: Tensor, scales: HeadScales, problem: Problem) -> tuple[Tensor, tuple[Tensor, ...]]:
    _, heads, _, size = q.shape
    query_table = tile_table(problem.queries, problem.keys, q.device)
    key_table = tile_table(problem.keys, problem.queries, q.device)
    queries, keys, values = (
        cast_heads(x, scale, table, len(problem.keys), problem.dtype)
        for x, scale, table in zip((q, k, v), scales, (query_table, key_table, key_table), strict=True)
    )
    query_tokens = len(query_table) * TILE
    out = empty_heads(q.shape, q)
    log_totals = q.new_empty((heads, query_tokens), dtype=torch.float32)
    tile, warps, stages = TILING
    _forward_kernel[(query_tokens // tile * heads,)](
        token_tiles(queries.plain, tile),
        token_tiles(keys.plain, FORWARD_KEYS),
        transposed_tiles(values.transposed, size, FORWARD_KEYS),
        queries.scale,
        keys.scale,
        values.scale,
        query_table,
        out,
        out.stride()[:3],
        log_totals,
        query_tokens,
        len(key_table) * TILE,
        heads,
        heads // k.shape[1],
        problem.softmax_scale * math.log2(math.e),
        problem.causal,
        largest(problem.dtype),
        math.log2(largest(problem.dtype)),
        format_name(problem.dtype),
        size,
        tile,
        FORWARD_KEYS,
        num_warps=warps,
        num_stages=stages,
        **({"maxnreg": HOPPER_REGISTERS} if hardware_of(q.device).capability == 90 else {}),
    )
    return out, (query_table, key_table, log_totals, values.plain, values.scale, *queries, *keys)


@triton.jit
def last_tile(
    position: tl.tensor, key_count: tl.tensor, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the last key tile of the queries from `position` on starts, and what each sees of it: one key at least."""
    tl.static_assert(KEYS % QUERIES == 0)
    if CAUSAL:
        last = tl.minimum(position, key_count - 1) // KEYS * KEYS
        ends = tl.minimum(position + 1 + tl.arange(0, QUERIES), key_count)
    else:
        last = (key_count - 1) // KEYS * KEYS
        ends = key_count + tl.zeros((QUERIES,), tl.int32)
    return last, tl.arange(0, KEYS)[None, :] < (ends - last)[:, None]


@triton.jit(do_not_specialize=["heads", "group"])
def _forward_kernel(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values_t: tl.tensor_descriptor,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    log_totals: tl.tensor,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    score_scale: tl.tensor,
    CAUSAL: tl.constexpr,
    LIMIT: tl.constexpr,
    LOG_LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Last queries first: they have the most keys.
    at, head = query_tokens - (tl.program_id(0) // heads + 1) * QUERIES, tl.program_id(0) % heads
    sequence, position, key_start, key_count = locate(table, at)
    slot, key_head = sequence * heads + head, head // group
    # Never zero, which would make NaN of a masked score.
    gain = tl.maximum(tl.load(query_scales + slot) * tl.load(key_scales + slot // group) * score_scale, _TINY)
    query, first_key = queries.load([head * query_tokens + at, 0]), key_head * key_tokens + key_start
    last, visible = last_tile(position, key_count, CAUSAL, QUERIES, KEYS)

    scores = tl.where(visible, product(query, keys.load([first_key + last, 0]), FORMAT), float("-inf"))
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, SIZE), tl.float32)
    for done in range(0, last + KEYS, KEYS):
        key = last - done
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        # The largest weight so far becomes the largest code. The total carries the same factor.
        weights = tl.exp2(scores * gain + (LOG_LIMIT - new_peak)[:, None])
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights, 1)
        codes = operand_order(narrow(weights, LIMIT, FORMAT, query.dtype))
        sums = sums * decay[:, None] + product(codes, values_t.load([key_head * SIZE, key_start + key]), FORMAT)
        scores = product(query, keys.load([first_key + tl.maximum(key - KEYS, 0), 0]), FORMAT)

    places, exists = places_of(out, out_strides, table, at, head, QUERIES, SIZE)
    sums *= (tl.load(value_scales + slot // group) / total)[:, None]
    tl.store(places, sums.to(out.dtype.element_ty), exists[:, None])
    # An endless total gives padding no weight in the backward pass.
    log_total = tl.where(exists, peak - LOG_LIMIT + tl.log2(total), float("inf"))
    tl.store(log_totals + head * query_tokens + at + tl.arange(0, QUERIES), log_total)
