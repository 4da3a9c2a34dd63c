"""Attention over the paged cache in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fp8.numbers.formats import E4M3, widen
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.rounding import Activations, Rounding, as_input
from fp8.ops.attention.batch import AttentionBatch, Span, first_visible
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache

# Bounds the mask, and the scores that some of torch's attention kernels keep, for a long chunk.
QUERIES_AT_ONCE = 1024
LARGEST_WEIGHT = 256.0


def attend(queries: Tensor, cache: KvCache, batch: AttentionBatch, rounding: Rounding | None) -> Activations:
    pieces = []
    row = 0
    for span, rows in zip(batch.spans, batch.once(_context_rows, cache.kv_heads), strict=True):
        keys, values = _read(cache.keys, cache.key_scales, rows), _read(cache.values, cache.value_scales, rows)
        start = span.start - first_visible(span.start, batch.window)  # Among the keys that were read.
        for done in range(0, span.length, QUERIES_AT_ONCE):
            count = min(QUERIES_AT_ONCE, span.length - done)
            in_fp8 = cache.fp8_operands and span.length > 1
            pieces.append(_attend(queries.narrow(0, row, count), keys, values, start + done, batch.window, in_fp8))
            row += count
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


def _attend(queries: Tensor, keys: Tensor, values: Tensor, start: int, window: int | None, in_fp8: bool) -> Tensor:
    """[queries, heads * size]."""
    count = queries.shape[0]
    queries = queries.to(keys.dtype)
    first, end = first_visible(start, window), start + count
    if end - first < keys.shape[2]:
        keys, values = keys[:, :, first:end], values[:, :, first:end]
    if count == 1 and not in_fp8:
        # With no mask to tell them apart, the heads that share keys can stand in for a run of queries.
        grouped = queries.reshape(1, keys.shape[1], -1, keys.shape[3])
        return scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
    distance = torch.arange(start, end, device=keys.device)[:, None] - torch.arange(first, end, device=keys.device)
    visible = (distance >= 0) & (distance < (window or end))
    if in_fp8:
        return _attend_in_fp8(queries, keys[0], values[0], visible)
    out = scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True)
    return out[0].transpose(0, 1).reshape(count, -1)


def _attend_in_fp8(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """With queries and weights rounded. The kernel scales weights by the largest so far, so its codes differ."""
    grouped = fp8_quantize(queries, granularity="row").dequantize().unflatten(1, (keys.shape[0], -1))
    scores = torch.einsum("qhgd,hkd->hgqk", grouped, keys).mul_(keys.shape[2] ** -0.5)
    scores.masked_fill_(~visible, -torch.inf)
    weights = scores.sub_(scores.amax(-1, keepdim=True)).exp_().mul_(LARGEST_WEIGHT)
    rounded = weights.to(E4M3).float() / weights.sum(-1, keepdim=True)
    return torch.einsum("hgqk,hkd->qhgd", rounded, values).flatten(1)
