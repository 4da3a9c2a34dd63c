"""Attention that rounds where the kernels do. It holds all the scores of one sequence and key head at once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8.numbers.formats import largest, widen
from fp8.numbers.quantize import quantize_unchecked
from fp8.training.problem import (
    BACKWARD_KEYS,
    BACKWARD_QUERIES,
    FORWARD_KEYS,
    SMALLEST_EXPONENT,
    SMALLEST_GRADIENT,
    HeadScales,
    Problem,
    Span,
    empty_heads,
)


def attend(q: Tensor, k: Tensor, v: Tensor, scales: HeadScales, problem: Problem) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output, and what `attend_backward` needs."""
    out = empty_heads(q.shape, q)
    q = _round_heads(q, scales[0], problem.queries, problem.dtype)
    k = _round_heads(k, scales[1], problem.keys, problem.dtype)
    v = _round_heads(v, scales[2], problem.keys, problem.dtype)
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys in _groups(q, problem):
            scores = _scores(q[queries], k[keys], problem)
            # The online softmax goes from the last tile to the first, and rounds against the largest score so far.
            maxima = _group_maxima(scores, FORWARD_KEYS).flip(-1).cummax(-1).values.flip(-1)
            maxima = _spread(maxima.clamp(min=torch.finfo(maxima.dtype).min), FORWARD_KEYS, scores)
            probs = _round_below((scores - maxima).exp(), 1.0, problem.dtype)
            out[queries] = ((probs * (maxima - scores.logsumexp(-1, keepdim=True)).exp()) @ v[keys]).to(out.dtype)
    return out, (q, k, v)


def attend_backward(
    grad: Tensor, out: Tensor, saved: tuple[Tensor, ...], problem: Problem
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    q, k, v = saved
    grad_q, grad_k, grad_v = (empty_heads(x.shape, out) for x in saved)
    grad = _round_heads(grad, None, problem.queries, problem.dtype)
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys in _groups(q, problem):
            probs = _scores(q[queries], k[keys], problem).softmax(-1)
            # Taken with the rounded gradient, so that a row of the scores' gradients still adds up to zero.
            means = (grad[queries] * out[queries]).sum(-1, keepdim=True)
            grad_scores = probs * (grad[queries] @ v[keys].mT - means) * problem.softmax_scale
            by_query = _round_groups(grad_scores, BACKWARD_KEYS, SMALLEST_GRADIENT, problem.dtype)
            by_key = _round_groups(grad_scores.mT, BACKWARD_QUERIES, SMALLEST_GRADIENT, problem.dtype)
            probs = _round_groups(probs.mT, BACKWARD_QUERIES, 2**SMALLEST_EXPONENT, problem.dtype)
            grad_q[queries] = (by_query @ k[keys]).to(out.dtype)
            grad_k[keys] = (by_key @ q[queries]).sum(0).to(out.dtype)
            grad_v[keys] = (probs @ grad[queries]).sum(0).to(out.dtype)
    return grad_q, grad_k, grad_v


def _groups(q: Tensor, problem: Problem) -> Iterator[tuple[tuple[int | slice, ...], tuple[int | slice, ...]]]:
    """For each sequence and key head, the index of its queries [group, tokens, size] and keys [tokens, size]."""
    key_heads = problem.key_shape[1]
    group = q.shape[1] // key_heads
    for queries, keys in zip(problem.queries, problem.keys, strict=True):
        for head in range(key_heads):
            heads = slice(head * group, (head + 1) * group)
            yield (
                (queries.row, heads, slice(queries.start, queries.start + queries.length)),
                (keys.row, head, slice(keys.start, keys.start + keys.length)),
            )


def _round_heads(x: Tensor, scales: Tensor | None, spans: tuple[Span, ...], dtype: torch.dtype) -> Tensor:
    """The float32 values that the codes of `x` stand for."""
    values = torch.empty_like(x, dtype=torch.float32)
    for sequence, span in enumerate(spans):
        heads = span.of(x)
        scale = None if scales is None else scales[sequence]
        rounded = quantize_unchecked(heads.flatten(1), scale, None, "row", False, dtype, largest(dtype))
        span.of(values).copy_(rounded.dequantize().reshape(heads.shape))
    return values


def _scores(q: Tensor, k: Tensor, problem: Problem) -> Tensor:
    scores = q @ k.mT * problem.softmax_scale
    if problem.causal:
        scores.masked_fill_(scores.new_ones(scores.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _group_maxima(x: Tensor, group: int) -> Tensor:
    return pad(x, (0, -x.shape[-1] % group), value=-math.inf).unflatten(-1, (-1, group)).amax(-1)


def _spread(maxima: Tensor, group: int, over: Tensor) -> Tensor:
    return maxima.repeat_interleave(group, -1)[..., : over.shape[-1]]


def _round_groups(x: Tensor, group: int, floor: float, dtype: torch.dtype) -> Tensor:
    return _round_below(x, _spread(_group_maxima(x.abs(), group).clamp(min=floor), group, x), dtype)


def _round_below(x: Tensor, maxima: Tensor | float, dtype: torch.dtype) -> Tensor:
    scale = maxima / largest(dtype)
    return widen((x / scale).to(dtype), torch.float32) * scale
