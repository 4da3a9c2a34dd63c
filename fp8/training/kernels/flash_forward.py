"""Flash attention's forward pass, with FP8 operands in both products."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.formats import largest
from fp8.kernels.codes import format_name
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

# A program's queries, warps and stages. Two programs share a processor, so one's softmax runs beside the other's sums.
TILING = (64, 4, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, scales: HeadScales, problem: Problem) -> tuple[Tensor, tuple[Tensor, ...]]:
    _, heads, _, size = q.shape
    query_table = tile_table(problem.queries, problem.keys, q.device)
    key_table = tile_table(problem.keys, problem.queries, q.device)
    queries, keys, values = (
        cast_heads(x, scale, table, len(problem.keys), problem.dtype)
        for x, scale, table in zip((q, k, v), scales, (query_table, key_table, key_table), strict=True)
    )
    query_tokens = len(query_table) * TILE
    out, log_totals = empty_heads(q.shape, q), q.new_empty((heads, query_tokens), dtype=torch.float32)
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
    )
    return out, (query_table, key_table, log_totals, values.plain, values.scale, *queries, *keys)


@triton.jit
def key_range(
    position: tl.tensor, key_count: tl.tensor, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the queries from `position` on: the first key tile that needs a mask, the keys' end, and each one's end."""
    if CAUSAL:
        whole, end = tl.minimum(position + 1, key_count), tl.minimum(position + QUERIES, key_count)
        ends = tl.minimum(position + 1 + tl.arange(0, QUERIES), key_count)
    else:
        whole, end = key_count, key_count
        ends = key_count + tl.zeros((QUERIES,), tl.int32)
    return whole // KEYS * KEYS, end, ends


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
    gain = tl.load(query_scales + slot) * tl.load(key_scales + slot // group) * score_scale
    query = queries.load([head * query_tokens + at, 0])
    masked_from, end, ends = key_range(position, key_count, CAUSAL, QUERIES, KEYS)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for key in range(masked_from if masked else 0, end if masked else masked_from, KEYS):
            scores = product(query, keys.load([key_head * key_tokens + key_start + key, 0]), FORMAT)
            factor = gain
            if masked:
                # Scaled before they are masked, since the gain can underflow to zero.
                visible = tl.arange(0, KEYS)[None, :] < (ends - key)[:, None]
                scores, factor = tl.where(visible, scores * gain, float("-inf")), 1.0
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            # The largest weight so far becomes the largest code. The total carries the same factor.
            weights = tl.exp2(scores * factor + (LOG_LIMIT - new_peak)[:, None])
            decay, peak = tl.exp2(peak - new_peak), new_peak
            total = total * decay + tl.sum(weights, 1)
            codes = operand_order(narrow(weights, LIMIT, FORMAT, query.dtype))
            sums = sums * decay[:, None] + product(codes, values_t.load([key_head * SIZE, key_start + key]), FORMAT)

    places, exists = places_of(out, out_strides, table, at, head, QUERIES, SIZE)
    sums *= (tl.load(value_scales + slot // group) / total)[:, None]
    tl.store(places, sums.to(out.dtype.element_ty), exists[:, None])
    # An endless total gives padding no weight in the backward pass.
    log_total = tl.where(exists, peak - LOG_LIMIT + tl.log2(total), float("inf"))
    tl.store(log_totals + head * query_tokens + at + tl.arange(0, QUERIES), log_total)
