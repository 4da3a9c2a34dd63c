"""Attention with FP8 operands, forward and backward."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8.numbers.quantize import require_usable_scale
from fp8.training import ops
from fp8.training.problem import HEAD_SIZES, HeadScales, Problem, Span


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    lengths: Sequence[int] | None = None,
    key_lengths: Sequence[int] | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """softmax(q k^T * softmax_scale) v, on [batch, heads, tokens, size]. k and v may have fewer heads than q.

    With `causal`, query i sees keys 0 to i of its sequence, as in torch. `lengths` cuts a batch of one into packed
    sequences; `key_lengths` does so for k and v, if theirs differ. Each of the three scales is [sequences, heads], in
    checkpoint form, and is computed if it is not given.
    """
    q, k, v = map(ops.autocast, (q, k, v))
    _check_operands(q, k, v)
    if softmax_scale is None:
        softmax_scale = q.shape[3] ** -0.5
    if not 0 < softmax_scale < math.inf:
        raise ValueError(f"softmax_scale is {softmax_scale}. Pass a positive number, or None for 1 / sqrt(size).")
    queries = _spans(q, lengths, "lengths")
    keys = _spans(k, lengths if key_lengths is None else key_lengths, "key_lengths")
    if len(queries) != len(keys):
        raise ValueError(f"q has {len(queries)} sequences and k {len(keys)}. Pass as many lengths as key_lengths.")
    scales = tuple(
        _checked_scale(scale, x, len(keys), name)
        for scale, x, name in ((q_scale, q, "q_scale"), (k_scale, k, "k_scale"), (v_scale, v, "v_scale"))
    )
    problem = Problem(queries, keys, k.shape, causal, float(softmax_scale), ops.format_on(q.device))
    return _Attention.apply(q, k, v, scales, problem)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scales: HeadScales, problem: Problem) -> Tensor:
        out, saved = ops.ops_for(q.device).attend(q, k, v, scales, problem)
        ctx.save_for_backward(out, *saved)
        ctx.problem = problem
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, *saved = ctx.saved_tensors
        return *ops.ops_for(grad.device).attend_backward(grad, out, tuple(saved), ctx.problem), None, None


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    shapes = f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3] or 0 in (*q.shape, *k.shape):
        raise ValueError(f"{shapes}. Pass [batch, heads, tokens, size], none empty, with one batch and one size.")
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{shapes}. Pass a number of query heads that is a multiple of the key heads.")
    if q.shape[3] not in HEAD_SIZES:
        raise ValueError(f"The head size is {q.shape[3]}, not one of {HEAD_SIZES}. Use torch's attention for it.")
    ops.require_trainable_dtype(q, "q")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        found = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise ValueError(f"q, k and v are {found}. Give them one dtype and one device.")


def _spans(x: Tensor, lengths: Sequence[int] | None, name: str) -> tuple[Span, ...]:
    batch, _, tokens, _ = x.shape
    if lengths is None:
        return tuple(Span(row, 0, tokens) for row in range(batch))
    if batch != 1:
        raise ValueError(f"{name} describes packed sequences, but the batch has {batch} rows. Join them into one.")
    if not all(isinstance(length, int) and length > 0 for length in lengths) or sum(lengths) != tokens:
        raise ValueError(f"{name} is {lengths}. Pass a list of positive integers that add up to {tokens} tokens.")
    return tuple(Span(0, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True))


def _checked_scale(scale: Tensor | None, x: Tensor, sequences: int, name: str) -> Tensor | None:
    if scale is None:
        return None
    if not isinstance(scale, Tensor) or scale.shape != (sequences, x.shape[1]):
        raise ValueError(f"{name} must be a [{sequences}, {x.shape[1]}] tensor. Pass one per sequence and head.")
    require_usable_scale(scale, name)
    # A copy, so that the backward reads the codes with the scale that they were written with.
    return scale.detach().to(x.device, torch.float32, copy=True).contiguous()
