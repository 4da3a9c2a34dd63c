"""The recurrent layers in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, as_input
from fp8.ops.attention.batch import Span
from fp8.ops.norms import Norm
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache, Slots
from fp8.ops.recurrent.weights import RecurrentWeights


def recur(
    qkvz: Product,
    steps: Product,
    weights: RecurrentWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    read, gates = _read(qkvz.finish(torch.float32), steps.finish(torch.float32), weights, cache, batch)
    if weights.is_delta_net:
        return as_input(norm.apply(read).flatten(1) * silu(gates), cache.inputs.dtype, rounding)
    groups = (read.flatten(1) * silu(gates)).unflatten(1, (weights.key_heads, -1))
    by_group = norm._replace(weight=norm.weight.view(weights.key_heads, -1))
    return as_input(by_group.apply(groups).flatten(1), cache.inputs.dtype, rounding)


def _read(
    projected: Tensor, step_inputs: Tensor, weights: RecurrentWeights, cache: RecurrentCache, batch: RecurrentBatch
) -> tuple[Tensor, Tensor]:
    """What the tokens read [rows, heads, value size], and their output gates [rows, heads * value size]."""
    _, heads, key_size, value_size = cache.states.shape
    columns, key_heads = weights.columns, weights.key_heads
    group = heads // key_heads

    def gather(values: Tensor, first: int, stride: int, width: int) -> Tensor:
        return values[:, first:].unfold(1, width, stride)[:, :key_heads].flatten(1)

    queries, keys = (gather(projected, first, columns.key_stride, key_size) for first in (columns.query, columns.key))
    values, gates = (
        gather(projected, first, columns.value_stride, group * value_size) for first in (columns.value, columns.gate)
    )
    inputs = torch.cat((queries, keys, values), 1).to(cache.inputs.dtype)
    time_steps = softplus(gather(step_inputs, columns.step, columns.step_stride, group) + weights.step_biases)
    strengths = gather(step_inputs, 0, columns.step_stride, group).sigmoid() if weights.is_delta_net else time_steps
    decays = (weights.decay_rates * time_steps).exp()

    read = projected.new_zeros(len(projected), heads, value_size)
    row = 0
    for span, behind in _rounds(batch):
        rows = slice(row, row + span.length)
        row = rows.stop
        slots = Slots.of(span)
        saves = dict(slots.snapshots) | {span.start + span.length: slots.target}
        if behind is not None:
            saves = dict.fromkeys(range(span.start + 1, span.start + span.length + 1), slots.target)
        mixed = _convolve(inputs[rows], weights.convolution, cache.inputs, span, saves)
        if weights.convolution_bias is not None:
            mixed += weights.convolution_bias
        entries = (silu(mixed), strengths[rows], decays[rows])
        if behind is not None and cache.journal is not None:
            journal = cache.journal[slots.target]
            places = torch.arange(span.start - behind, span.start + span.length) % len(journal)
            journal[places[behind:]] = torch.cat(entries, 1)
            entries = (journal[places, : -2 * heads], journal[places, -2 * heads : -heads], journal[places, -heads:])
            saves = {span.start + 1: slots.target}
            span = Span(span.start - behind, len(places), span.pages)
        read[rows] = _scan(*entries, weights, cache.states, span, saves)[behind:]
    return read, gates


def _rounds(batch: RecurrentBatch) -> list[tuple[Span, int | None]]:
    """With speculation, a token and its drafts are one span, whose state is so many accepted drafts behind."""
    rounds: list[tuple[Span, int | None]] = []
    for row, span in enumerate(batch.spans):
        if batch.shift is None or batch.shift.depths is None or span.length > 1:
            rounds.append((span, None))
        elif depth := int(batch.shift.depths[row]):
            rounds[-1] = (rounds[-1][0]._replace(length=depth + 1), rounds[-1][1])
        else:
            behind = int(batch.shift.ahead[row])
            rounds.append((span._replace(start=span.start + behind), behind))
    return rounds


def _convolve(inputs: Tensor, taps: Tensor, rings: Tensor, span: Span, saves: dict[int, int]) -> Tensor:
    width, length = len(taps), rings.shape[1]
    earlier = torch.arange(span.start + 1 - width, span.start, device=inputs.device)
    held = torch.where(earlier[:, None] >= 0, rings[Slots.of(span).source, earlier % length], 0)
    padded = torch.cat((held, inputs))
    for end, slot in saves.items():
        rings[slot, (earlier + end - span.start) % length] = padded[end - span.start :][: width - 1]
    return (padded.float().unfold(0, width, 1) * taps.T).sum(2)


def _scan(
    mixed: Tensor,
    strengths: Tensor,
    decays: Tensor,
    weights: RecurrentWeights,
    states: Tensor,
    span: Span,
    saves: dict[int, int],
) -> Tensor:
    _, heads, key_size, value_size = states.shape
    key_heads = weights.key_heads
    paired = mixed[:, : 2 * key_heads * key_size].unflatten(1, (2, key_heads, 1, key_size))
    if weights.is_delta_net:
        paired = paired * (paired.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = paired.repeat_interleave(heads // key_heads, 2).unbind(1)
    values = mixed[:, 2 * key_heads * key_size :].unflatten(1, (heads, 1, value_size))
    state = states[Slots.of(span).source].float() if span.start else mixed.new_zeros(states.shape[1:])
    read = []
    for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        state = state * decays[token, :, None, None]
        written = value - key @ state if weights.is_delta_net else value
        state.baddbmm_(key.mT, strengths[token, :, None, None] * written)
        read.append(query @ state)
        if (end := span.start + token + 1) in saves:
            states[saves[end]] = state
    found = torch.stack(read)[:, :, 0]
    return found * key_size**-0.5 if weights.skips is None else found + weights.skips[:, None] * values[:, :, 0]
