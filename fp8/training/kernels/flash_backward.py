"""Flash attention's backward pass: one kernel for the queries, one for the keys and values. Neither needs atomics.

A "slope" is the gradient of a score. Slopes and probabilities get a scale for each row of each tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8.numbers.formats import largest
from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.codes import format_name
from fp8.training.kernels.flash_forward import last_tile
from fp8.training.kernels.heads import (
    Heads,
    cast_heads,
    locate,
    operand_order,
    places_of,
    product,
    token_tiles,
    transposed_tiles,
)
from fp8.training.kernels.numbers import narrow
from fp8.training.problem import (
    BACKWARD_KEYS,
    BACKWARD_QUERIES,
    SMALLEST_EXPONENT,
    SMALLEST_GRADIENT,
    Problem,
    empty_heads,
)

QUERY_TILING = (64, 4, 2)  # A program's queries, warps and stages.
KEY_WARPS = 4
KEY_HEADS_AT_ONCE = 4  # With more, the queries that running programs share fall out of the L2 cache.
_SMALLEST_EXPONENT = tl.constexpr(SMALLEST_EXPONENT)
_SMALLEST_GRADIENT = tl.constexpr(SMALLEST_GRADIENT)


def attend_backward(
    grad: Tensor, out: Tensor, saved: tuple[Tensor, ...], problem: Problem
) -> tuple[Tensor, Tensor, Tensor]:
    query_table, key_table, log_totals, values, value_scale = saved[:5]
    queries, keys = Heads(*saved[5:8]), Heads(*saved[8:])
    heads, key_heads, size = out.shape[1], problem.key_shape[1], out.shape[3]
    query_tokens, key_tokens = queries.transposed.shape[1], keys.transposed.shape[1]
    means = torch.empty_like(log_totals)
    grads = cast_heads(grad, None, query_table, len(problem.keys), problem.dtype, (out, value_scale, means))
    grad_q, grad_k, grad_v = (empty_heads(shape, out) for shape in (out.shape, problem.key_shape, problem.key_shape))
    shared = (
        *(queries.scale, keys.scale, value_scale, grads.scale),
        *(query_tokens, key_tokens, heads, heads // key_heads, problem.softmax_scale, math.log2(math.e)),
        *(problem.causal, largest(problem.dtype), format_name(problem.dtype), size),
    )
    tile = BACKWARD_QUERIES
    at_once = math.gcd(key_heads, KEY_HEADS_AT_ONCE)
    _key_gradients_kernel[(key_tokens // tile * at_once, key_heads // at_once)](
        token_tiles(queries.plain, tile),
        transposed_tiles(queries.transposed, size, tile),
        token_tiles(grads.plain, tile),
        transposed_tiles(grads.transposed, size, tile),
        token_tiles(keys.plain, tile),
        token_tiles(values, tile),
        # Through descriptors, because this kernel has no registers left for addresses.
        TensorDescriptor.from_tensor(log_totals, [1, tile]),
        TensorDescriptor.from_tensor(means, [1, tile]),
        key_table,
        grad_k,
        grad_v,
        grad_k.stride()[:3],
        *shared,
        tile,
        math.log2(largest(problem.dtype)),
        hardware_of(out.device).capability > 0,
        num_warps=KEY_WARPS,
    )
    tile, warps, stages = QUERY_TILING
    _query_gradients_kernel[(query_tokens // tile * heads,)](
        token_tiles(queries.plain, tile),
        token_tiles(grads.plain, tile),
        token_tiles(keys.plain, BACKWARD_KEYS),
        transposed_tiles(keys.transposed, size, BACKWARD_KEYS),
        token_tiles(values, BACKWARD_KEYS),
        log_totals,
        means,
        query_table,
        grad_q,
        grad_q.stride()[:3],
        *shared,
        tile,
        BACKWARD_KEYS,
        num_warps=warps,
        num_stages=stages,
    )
    return grad_q, grad_k, grad_v


@triton.jit
def _computed_here(x: tl.tensor) -> tl.tensor:
    """Stops NVIDIA's compiler from putting off a sum until after the next product, which would spill its terms."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)


@triton.jit
def _round_rows(
    slopes: tl.tensor, LIMIT: tl.constexpr, FORMAT: tl.constexpr, AS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.maximum(tl.max(tl.abs(slopes), 1), _SMALLEST_GRADIENT) * (1.0 / LIMIT)
    return operand_order(narrow(slopes * (1.0 / scale)[:, None], LIMIT, FORMAT, AS)), scale


@triton.jit(do_not_specialize=["heads", "group"])
def _query_gradients_kernel(
    queries: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    keys_t: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    log_totals: tl.tensor,
    means: tl.tensor,
    table: tl.tensor,
    grad_q: tl.tensor,
    strides: tl.tuple,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    grad_scales: tl.tensor,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    softmax_scale: tl.tensor,
    LOG2_E: tl.constexpr,
    CAUSAL: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    at, head = query_tokens - (tl.program_id(0) // heads + 1) * QUERIES, tl.program_id(0) % heads
    sequence, position, key_start, key_count = locate(table, at)
    slot, key_head, first = sequence * heads + head, head // group, head * query_tokens + at
    key_scale = tl.load(key_scales + slot // group)
    gain = tl.load(query_scales + slot) * key_scale * (softmax_scale * LOG2_E)
    query, grad = queries.load([first, 0]), grads.load([first, 0])
    log_total = tl.load(log_totals + first + tl.arange(0, QUERIES))[:, None]
    mean = tl.load(means + first + tl.arange(0, QUERIES))[:, None]
    first_key = key_head * key_tokens + key_start
    last, visible = last_tile(position, key_count, CAUSAL, QUERIES, KEYS)

    exponents = product(query, keys.load([first_key + last, 0]), FORMAT) * gain - log_total
    exponents = tl.where(visible, exponents, float("-inf"))
    centred = product(grad, values.load([first_key + last, 0]), FORMAT) - mean
    sums = tl.zeros((QUERIES, SIZE), tl.float32)
    for done in range(0, last + KEYS, KEYS):
        key = last - done
        codes, scale = _round_rows(tl.exp2(exponents) * centred, LIMIT, FORMAT, query.dtype)
        sums += product(codes, keys_t.load([key_head * SIZE, key_start + key]), FORMAT) * scale[:, None]
        before = first_key + tl.maximum(key - KEYS, 0)
        exponents = product(query, keys.load([before, 0]), FORMAT) * gain - log_total
        centred = product(grad, values.load([before, 0]), FORMAT) - mean

    sums *= tl.load(grad_scales + slot) * tl.load(value_scales + slot // group) * key_scale * softmax_scale
    places, exists = places_of(grad_q, strides, table, at, head, QUERIES, SIZE)
    tl.store(places, sums.to(grad_q.dtype.element_ty), exists[:, None])


@triton.jit(do_not_specialize=["heads", "group"])
def _key_gradients_kernel(
    queries: tl.tensor_descriptor,
    queries_t: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    grads_t: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    log_totals: tl.tensor_descriptor,
    means: tl.tensor_descriptor,
    table: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    strides: tl.tuple,
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    grad_scales: tl.tensor,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    softmax_scale: tl.tensor,
    LOG2_E: tl.constexpr,
    CAUSAL: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    LOG_LIMIT: tl.constexpr,
    PIN: tl.constexpr,
) -> None:
    """Everything is transposed here: a row is a key. Rows of padding hold nonsense, and are not stored."""
    key_heads = heads // group
    at_once = key_heads // tl.num_programs(1)
    at, key_head = tl.program_id(0) // at_once * TILE, tl.program_id(1) * at_once + tl.program_id(0) % at_once
    sequence, position, query_start, query_count = locate(table, at)
    key, value = keys.load([key_head * key_tokens + at, 0]), values.load([key_head * key_tokens + at, 0])
    key_scale = tl.load(key_scales + sequence * key_heads + key_head)
    begin = query_start + position if CAUSAL else query_start

    key_sums, value_sums = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        query_scale = tl.load(query_scales + sequence * heads + head)
        grad_scale = tl.load(grad_scales + sequence * heads + head)
        gain, first = query_scale * key_scale * (softmax_scale * LOG2_E), head * query_tokens
        exponents = product(key, queries.load([first + begin, 0]), FORMAT) * gain - log_totals.load([head, begin])
        if CAUSAL:
            exponents = tl.where(tl.arange(0, TILE)[None, :] >= tl.arange(0, TILE)[:, None], exponents, float("-inf"))
        centred = product(value, grads.load([first + begin, 0]), FORMAT) - means.load([head, begin])
        # Without stages of its own, the loop would fetch ahead only what its products read.
        for query in tl.range(begin, query_start + query_count, TILE, num_stages=2):
            shift = tl.maximum(tl.max(exponents, 1), _SMALLEST_EXPONENT) - LOG_LIMIT
            weights, weight_scale = tl.exp2(exponents - shift[:, None]), tl.exp2(shift) * grad_scale
            weight_codes = operand_order(narrow(weights, LIMIT, FORMAT, key.dtype))
            slope_codes, slope_scale = _round_rows(weights * centred, LIMIT, FORMAT, key.dtype)
            slope_scale *= weight_scale * query_scale
            value_sums += product(weight_codes, grads_t.load([head * SIZE, query]), FORMAT) * weight_scale[:, None]
            if PIN:
                value_sums = _computed_here(value_sums)
            key_sums += product(slope_codes, queries_t.load([head * SIZE, query]), FORMAT) * slope_scale[:, None]
            if PIN:
                key_sums = _computed_here(key_sums)
            after = query + TILE
            exponents = product(key, queries.load([first + after, 0]), FORMAT) * gain - log_totals.load([head, after])
            centred = product(value, grads.load([first + after, 0]), FORMAT) - means.load([head, after])

    key_sums *= tl.load(value_scales + sequence * key_heads + key_head) * softmax_scale
    places, exists = places_of(grad_k, strides, table, at, key_head, TILE, SIZE)
    tl.store(places, key_sums.to(grad_k.dtype.element_ty), exists[:, None])
    places, exists = places_of(grad_v, strides, table, at, key_head, TILE, SIZE)
    tl.store(places, value_sums.to(grad_v.dtype.element_ty), exists[:, None])
