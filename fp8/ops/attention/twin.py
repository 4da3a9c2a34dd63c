"""Attention over the paged cache in plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fp8.numbers.formats import E4M3, widen
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.rounding import Activations, Rounding, as_input
from fp8.ops.attention.batch import CONTEXT_MULTIPLE, QUERY_TILE, AttentionBatch, Span, far_tiles, first_visible
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache

# Bounds the mask, and the scores that some of torch's attention kernels keep, for a long chunk.
QUERIES_AT_ONCE = 1024
LARGEST_WEIGHT = 256.0


def attend(queries: Tensor, cache: KvCache, batch: AttentionBatch, rounding: Rounding | None) -> Activations:
    pieces: list[Tensor] = []
    row = 0
    for span, rows in zip(batch.spans, batch.once(_context_rows, cache.kv_heads), strict=True):
        keys, values = _read(cache.keys, cache.key_scales, rows), _read(cache.values, cache.value_scales, rows)
        start = span.start - first_visible(span.start, batch.window)  # Among the keys that were read.
        own = queries.narrow(0, row, span.length).to(keys.dtype)
        row += span.length
        if cache.fp8_operands and span.length > 1 and far_tiles(start + span.length):
            pieces += _attend_far_in_fp8(own, keys, values, start, cache.scales_per_token)
            continue
        for done in range(0, span.length, QUERIES_AT_ONCE):
            pieces.append(_attend(own[done : done + QUERIES_AT_ONCE], keys, values, start + done, batch.window))
    if padding := queries.shape[0] - row:
        pieces.append(queries.new_zeros(padding, queries[0].numel()))
    attended = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(queries.dtype)
    return as_input(attended, queries.dtype, rounding)


def read_context(cache: KvCache, span: Span) -> tuple[Tensor, Tensor]:
    """The keys and values up to the end of `span`, each [kv_heads, tokens, size]. Codes are widened to float32."""
    rows = _rows_up_to(span, cache.kv_heads, cache.keys.device)
    return _read(cache.keys, cache.key_scales, rows)[0], _read(cache.values, cache.value_scales, rows)[0]


def rows_of(slots: Tensor, kv_heads: int) -> Tensor:
    """[slots, kv_heads]: where each token's heads lie in a store that is seen as [rows, size]."""
    pages, offsets = slots.long()[:, None] // PAGE_SIZE, slots[:, None] % PAGE_SIZE
    return (pages * kv_heads + torch.arange(kv_heads, device=slots.device)) * PAGE_SIZE + offsets


def _rows_up_to(span: Span, kv_heads: int, device: torch.device, first: int = 0) -> Tensor:
    slots = (
        torch.tensor(span.pages, device=device)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)
    ).flatten()
    return rows_of(slots[first : span.start + span.length], kv_heads).T.contiguous()[None]


def _context_rows(batch: AttentionBatch, kv_heads: int) -> list[Tensor]:
    device = batch.slots.device
    return [_rows_up_to(span, kv_heads, device, first_visible(span.start, batch.window)) for span in batch.spans]


def _read(store: Tensor, scales: Tensor | None, rows: Tensor) -> Tensor:
    """[1, kv_heads, tokens, size]."""
    held = torch.embedding(store.view(-1, store.shape[-1]), rows)
    if scales is None:
        return held
    return widen(held, torch.float32) * (scales.take(rows) if scales.ndim == 3 else scales[:, None])[..., None]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, start: int, window: int | None) -> Tensor:
    """[queries, heads * size]."""
    count = queries.shape[0]
    first, end = first_visible(start, window), start + count
    if end - first < keys.shape[2]:
        keys, values = keys[:, :, first:end], values[:, :, first:end]
    if count == 1:
        # With no mask to tell them apart, the heads that share keys can stand in for a run of queries.
        grouped = queries.reshape(1, keys.shape[1], -1, keys.shape[3])
        return scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
    distance = torch.arange(start, end, device=keys.device)[:, None] - torch.arange(first, end, device=keys.device)
    visible = (distance >= 0) & (distance < (window or end))
    out = scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True)
    return out[0].transpose(0, 1).reshape(count, -1)


def _attend_far_in_fp8(
    queries: Tensor, keys: Tensor, values: Tensor, start: int, scales_per_token: bool
) -> Iterator[Tensor]:
    """For each tile of queries. The kernel scales weights by the largest so far, so its codes differ."""
    far_keys, far_values = (_under_tile_scales(each[0]) if scales_per_token else each[0] for each in (keys, values))
    for tile in (queries * keys.shape[3] ** -0.5).unflatten(1, (keys.shape[1], -1)).split(QUERY_TILE):
        positions = torch.arange(start + len(tile), device=keys.device)
        far = (positions >= CONTEXT_MULTIPLE) & (positions < (1 + far_tiles(start)) * CONTEXT_MULTIPLE)
        far, near = positions[far], positions[~far]
        scores = torch.einsum("qhgd,hkd->hgqk", tile, keys[0][:, near])
        scores.masked_fill_(near > positions[start:, None], -torch.inf)
        result = torch.einsum("hgqk,hkd->hgqd", scores.softmax(-1), values[0][:, near])
        if len(far):
            rounded = fp8_quantize(tile, granularity="row").dequantize()
            far_scores = torch.einsum("qhgd,hkd->hgqk", rounded, far_keys[:, far])
            weights = (far_scores - far_scores.amax(-1, keepdim=True)).exp_().mul_(LARGEST_WEIGHT)
            weights = widen(weights.to(E4M3), torch.float32).div_(weights.sum(-1, keepdim=True))
            share = (far_scores.logsumexp(-1, keepdim=True) - scores.logsumexp(-1, keepdim=True)).sigmoid()
            result.lerp_(torch.einsum("hgqk,hkd->hgqd", weights, far_values[:, far]), share)
        yield result.permute(2, 0, 1, 3).flatten(1)
        start += len(tile)


def _under_tile_scales(heads: Tensor) -> Tensor:
    """The whole tiles of [kv_heads, tokens, size], each rounded again with one scale."""
    whole = heads[:, : heads.shape[1] // CONTEXT_MULTIPLE * CONTEXT_MULTIPLE]
    tiles = whole.unflatten(1, (-1, CONTEXT_MULTIPLE)).flatten(2)
    return fp8_quantize(tiles, granularity="row").dequantize().view(whole.shape)
