"""Flash attention's backward pass: one kernel for the queries, one for the keys and values. Neither needs atomics.

A "slope" is the gradient of a score. Slopes and probabilities get a scale for each row of each tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8.formats import largest
from fp8.hardware import hardware_of
from fp8.kernels.codes import format_name
from fp8.training.kernels.flash_forward import key_range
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

# A program's own tokens, warps and stages.
QUERY_TILING = (64, 4, 2)
KEY_TILING = (64, 4, 2)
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
    tile, warps, stages = KEY_TILING
    _key_gradients_kernel[(key_tokens // tile * key_heads,)](
        token_tiles(queries.plain, BACKWARD_QUERIES),
        transposed_tiles(queries.transposed, size, BACKWARD_QUERIES),
        token_tiles(grads.plain, BACKWARD_QUERIES),
        transposed_tiles(grads.transposed, size, BACKWARD_QUERIES),
        token_tiles(keys.plain, tile),
        token_tiles(values, tile),
        # Through descriptors, because this kernel has no registers left for addresses.
        TensorDescriptor.from_tensor(log_totals, [1, BACKWARD_QUERIES]),
        TensorDescriptor.from_tensor(means, [1, BACKWARD_QUERIES]),
        key_table,
        grad_k,
        grad_v,
        grad_k.stride()[:3],
        *shared,
        BACKWARD_QUERIES,
        tile,
        math.log2(largest(problem.dtype)),
        hardware_of(out.device).capability > 0,
        num_warps=warps,
        num_stages=stages,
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
    log_total = tl.load(log_totals + first + tl.arange(0, QUERIES))
    mean = tl.load(means + first + tl.arange(0, QUERIES))
    masked_from, end, ends = key_range(position, key_count, CAUSAL, QUERIES, KEYS)

    sums = tl.zeros((QUERIES, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for key in range(masked_from if masked else 0, end if masked else masked_from, KEYS):
            row = key_head * key_tokens + key_start + key
            weights = tl.exp2(product(query, keys.load([row, 0]), FORMAT) * gain - log_total[:, None])
            if masked:
                weights = tl.where(tl.arange(0, KEYS)[None, :] < (ends - key)[:, None], weights, 0.0)
            slopes = weights * (product(grad, values.load([row, 0]), FORMAT) - mean[:, None])
            codes, scale = _round_rows(slopes, LIMIT, FORMAT, query.dtype)
            sums += product(codes, keys_t.load([key_head * SIZE, key_start + key]), FORMAT) * scale[:, None]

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
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LOG_LIMIT: tl.constexpr,
    PIN: tl.constexpr,
) -> None:
    """Everything is transposed here: a row is a key. Rows of padding hold nonsense, and are not stored."""
    key_heads = heads // group
    at, key_head = tl.program_id(0) // key_heads * KEYS, tl.program_id(0) % key_heads
    sequence, position, query_start, query_count = locate(table, at)
    key, value = keys.load([key_head * key_tokens + at, 0]), values.load([key_head * key_tokens + at, 0])
    key_scale = tl.load(key_scales + sequence * key_heads + key_head)
    begin = position // QUERIES * QUERIES if CAUSAL else 0
    steps = tl.cdiv(tl.maximum(query_count - begin, 0), QUERIES)

    key_sums, value_sums = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        query_scale = tl.load(query_scales + sequence * heads + head)
        grad_scale = tl.load(grad_scales + sequence * heads + head)
        gain = query_scale * key_scale * (softmax_scale * LOG2_E)
        masked_steps = tl.minimum((KEYS + QUERIES - 1) // QUERIES, steps) if CAUSAL else 0
        for masked in tl.static_range(2 if CAUSAL else 1):
            for step in range(0 if masked else masked_steps, masked_steps if masked else steps):
                query = begin + step * QUERIES
                column = query_start + query
                first = head * query_tokens + column
                exponents = product(key, queries.load([first, 0]), FORMAT) * gain - log_totals.load([head, column])
                if masked:
                    visible = tl.arange(0, QUERIES)[None, :] >= (position - query + tl.arange(0, KEYS))[:, None]
                    exponents = tl.where(visible, exponents, float("-inf"))
                shift = tl.maximum(tl.max(exponents, 1), _SMALLEST_EXPONENT) - LOG_LIMIT
                weights, weight_scale = tl.exp2(exponents - shift[:, None]), tl.exp2(shift) * grad_scale
                slopes = weights * (product(value, grads.load([first, 0]), FORMAT) - means.load([head, column]))
                weight_codes = operand_order(narrow(weights, LIMIT, FORMAT, key.dtype))
                slope_codes, slope_scale = _round_rows(slopes, LIMIT, FORMAT, key.dtype)
                slope_scale *= weight_scale * query_scale
                value_sums += product(weight_codes, grads_t.load([head * SIZE, column]), FORMAT) * weight_scale[:, None]
                if PIN:
                    value_sums = _computed_here(value_sums)
                key_sums += product(slope_codes, queries_t.load([head * SIZE, column]), FORMAT) * slope_scale[:, None]

    key_sums *= tl.load(value_scales + sequence * key_heads + key_head) * softmax_scale
    places, exists = places_of(grad_k, strides, table, at, key_head, KEYS, SIZE)
    tl.store(places, key_sums.to(grad_k.dtype.element_ty), exists[:, None])
    places, exists = places_of(grad_v, strides, table, at, key_head, KEYS, SIZE)
    tl.store(places, value_sums.to(grad_v.dtype.element_ty), exists[:, None])
