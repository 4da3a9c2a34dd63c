"""The gated delta net in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, as_input
from fp8.ops.attention.batch import Span
from fp8.ops.norms import Norm
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache, Slots
from fp8.ops.recurrent.weights import DeltaWeights


def delta_net(
    qkvz: Product,
    steps: Product,
    weights: DeltaWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    _, heads, key_size, value_size = cache.states.shape
    columns, key_heads = weights.columns, weights.key_heads
    group = heads // key_heads

    def gather(values: Tensor, first: int, stride: int, width: int) -> Tensor:
        return values[:, first:].unfold(1, width, stride)[:, :key_heads].flatten(1)

    projected, step_inputs = qkvz.finish(torch.float32), steps.finish(torch.float32)
    queries, keys = (gather(projected, first, columns.key_stride, key_size) for first in (columns.query, columns.key))
    values, gates = (
        gather(projected, first, columns.value_stride, group * value_size) for first in (columns.value, columns.gate)
    )
    inputs = torch.cat((queries, keys, values), 1).to(cache.inputs.dtype)
    strengths = gather(step_inputs, 0, columns.step_stride, group).sigmoid()
    time_steps = softplus(gather(step_inputs, columns.step, columns.step_stride, group) + weights.step_biases)
    decays = (weights.decay_rates * time_steps).exp()

    read = projected.new_zeros(len(projected), heads, value_size)
    row = 0
    for span in batch.spans:
        rows = slice(row, row + span.length)
        mixed = silu(_convolve(inputs[rows], weights.convolution, cache.inputs, span))
        read[rows] = _recur(mixed, strengths[rows], decays[rows], key_heads, cache.states, span)
        row = rows.stop
    return as_input(norm.apply(read).flatten(1) * silu(gates), cache.inputs.dtype, rounding)


def _saves(span: Span) -> dict[int, int]:
    slots = Slots.of(span)
    return dict(slots.snapshots) | {span.start + span.length: slots.target}


def _convolve(inputs: Tensor, taps: Tensor, rings: Tensor, span: Span) -> Tensor:
    width = len(taps)
    earlier = torch.arange(span.start + 1 - width, span.start, device=inputs.device)
    held = torch.where(earlier[:, None] >= 0, rings[Slots.of(span).source, earlier % width], 0)
    padded = torch.cat((held, inputs))
    for end, slot in _saves(span).items():
        rings[slot, (earlier + end - span.start) % width] = padded[end - span.start :][: width - 1]
    return (padded.float().unfold(0, width, 1) * taps.T).sum(2)


def _recur(mixed: Tensor, strengths: Tensor, decays: Tensor, key_heads: int, states: Tensor, span: Span) -> Tensor:
    _, heads, key_size, value_size = states.shape
    paired = mixed[:, : 2 * key_heads * key_size].unflatten(1, (2, key_heads, 1, key_size))
    paired = paired * (paired.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = paired.repeat_interleave(heads // key_heads, 2).unbind(1)
    values = mixed[:, 2 * key_heads * key_size :].unflatten(1, (heads, 1, value_size))
    state = states[Slots.of(span).source].float() if span.start else mixed.new_zeros(states.shape[1:])
    saves = _saves(span)
    read = []
    for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        state = state * decays[token, :, None, None]
        state.baddbmm_(key.mT, strengths[token, :, None, None] * (value - key @ state))
        read.append(query @ state)
        if (end := span.start + token + 1) in saves:
            states[saves[end]] = state
    return torch.stack(read)[:, :, 0] * key_size**-0.5
