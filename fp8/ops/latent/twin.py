"""Latent attention and its indexer in plain torch, in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from fp8.numbers.formats import widen
from fp8.numbers.product import Product
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.rounding import Activations, Rounding, as_input, real_values
from fp8.ops.attention.batch import AttentionBatch, Span
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent.cache import LatentCache, Vectors
from fp8.ops.latent.weights import Heads, IndexHeads
from fp8.ops.norms import Norm
from fp8.ops.rope import Pairing, Rotary

# Bounds the scores of a long chunk, which are [queries, heads, tokens].
QUERIES_AT_ONCE = 128


def append(
    down: Product,
    norms: tuple[Norm | None, Norm],
    rotary: Rotary,
    cache: LatentCache,
    batch: AttentionBatch,
    rounding: Rounding | None,
) -> Activations | None:
    query_norm, norm = norms
    values = down.finish(torch.float32)
    sizes = [cache.latents.size, cache.rotated.size]
    latents, rotating = values[:, -sum(sizes) :].split_with_sizes(sizes, 1)
    _write(cache.latents, batch, norm.apply(latents), cache.stored_scale)
    _write(cache.rotated, batch, _rotate(rotating[:, None], rotary, batch)[:, 0])
    if query_norm is None:
        return None
    return as_input(query_norm.apply(values[:, : len(query_norm.weight)]), cache.dtype, rounding)


def select(
    down: Product, queries: Product, weights: Product, heads: IndexHeads, cache: LatentCache, batch: AttentionBatch
) -> Tensor:
    assert cache.index_keys is not None
    size = cache.index_keys.size
    new_keys = down.finish(torch.float32)[:, : -cache.latents.size - cache.rotated.size][:, -size:]
    new_keys = layer_norm(new_keys, (size,), heads.key_gains.float(), heads.key_biases.float(), heads.eps)
    _write(cache.index_keys, batch, _rotate(new_keys[:, None], heads.rotary, batch)[:, 0])
    own = queries.finish(torch.float32)[:, -heads.count * size :].unflatten(1, (heads.count, size))
    own = _rotate(own, heads.rotary, batch)
    head_weights = weights.finish(torch.float32)[:, :, None]
    selection = batch.slots.new_zeros((len(own), heads.kept))
    for rows, slots, visible in _pieces(batch):
        scores = ((own[rows] @ read(cache.index_keys, slots).T).relu_() * head_weights[rows]).sum(1)
        best = scores.masked_fill_(~visible, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, : heads.kept]
        selection[rows, : best.shape[1]] = slots[best.sort().values].int()
    return selection


def attend(
    queries: Product,
    heads: Heads,
    cache: LatentCache,
    batch: AttentionBatch,
    selection: Tensor | None,
    rounding: Rounding | None,
) -> Activations:
    sizes = [heads.key_size, cache.rotated.size]
    own = queries.finish(torch.float32)[:, : heads.count * sum(sizes)].unflatten(1, (heads.count, -1))
    own = own * heads.score_scale
    if heads.rotary.query_gains is not None:
        own *= heads.rotary.query_gains[batch.positions, None, None]
    plain, rotating = own.split_with_sizes(sizes, 2)
    expansion = real_values(heads.expansion).float().unflatten(0, (heads.count, -1))
    to_keys, to_values = expansion.split_with_sizes([heads.key_size, heads.value_size], 1)
    absorbed = torch.einsum("rhk,hkl->rhl", plain, to_keys)
    rotated = _rotate(rotating, heads.rotary, batch)
    means = torch.zeros_like(absorbed)
    for rows, slots, visible in _pieces(batch):
        if selection is not None:
            visible = visible & _is_among(slots, selection[rows], visible.sum(1))
        latents = read(cache.latents, slots)
        scores = absorbed[rows] @ latents.T + rotated[rows] @ read(cache.rotated, slots).T
        means[rows] = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(2) @ latents
    return as_input(torch.einsum("rhl,hvl->rhv", means, to_values).flatten(1), cache.dtype, rounding)


def slots_of(span: Span, device: torch.device) -> Tensor:
    """Those of all tokens up to the end of `span`."""
    firsts = torch.tensor(span.pages, device=device)[:, None] * PAGE_SIZE
    return (firsts + torch.arange(PAGE_SIZE, device=device)).flatten()[: span.start + span.length]


def read(store: Vectors, slots: Tensor) -> Tensor:
    held = torch.embedding(store.data, slots)
    return held.float() if store.scales is None else widen(held, torch.float32) * store.scales[slots, None]


def _write(store: Vectors, batch: AttentionBatch, values: Tensor, stored_scale: Tensor | None = None) -> None:
    real = batch.slots >= 0
    slots, values = batch.slots[real].long(), values[real]
    if store.scales is None:
        store.data[slots] = values.to(store.data.dtype)
        return
    given = None if stored_scale is None else stored_scale.expand(len(values))
    codes, scales = fp8_quantize(values, given, granularity="row")
    store.data.view(torch.uint8)[slots] = codes.view(torch.uint8)
    store.scales[slots] = scales[:, 0]


def _pieces(batch: AttentionBatch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows of one sequence, the slots up to the last one's, and which of those each row may see."""
    row = 0
    for span in batch.spans:
        slots = slots_of(span, batch.slots.device)
        for done in range(0, span.length, QUERIES_AT_ONCE):
            count = min(QUERIES_AT_ONCE, span.length - done)
            rows = slice(row, row + count)
            end = span.start + done + count
            yield rows, slots[:end], torch.arange(end, device=slots.device) <= batch.positions[rows, None]
            row += count


def _is_among(slots: Tensor, selection: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([torch.isin(slots, row[:length]) for row, length in zip(selection, lengths, strict=True)])


def _rotate(heads: Tensor, rotary: Rotary, batch: AttentionBatch) -> Tensor:
    """The first features of [rows, heads, size]."""
    cos, sin = rotary.table[batch.positions, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if rotary.pairing == Pairing.NEIGHBOURS:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated
