"""The decoder's operations in plain torch. They serve CPUs, and the kernels are tested against them.

Decoding a small model costs more in calls to torch than in arithmetic, so these make few.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from fp8.batch import AttentionBatch, Span
from fp8.formats import widen
from fp8.kv_cache import PAGE_SIZE, KvCache
from fp8.product import Product
from fp8.quantize import constant, fp8_quantize
from fp8.rounding import Activations, Rounding
from fp8.routing import Routing

# Bounds the mask, and the scores that some of torch's attention kernels keep, for a long chunk.
QUERIES_AT_ONCE = 1024


class Norm(NamedTuple):
    """An RMS norm over the last axis."""

    weight: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        values = x.float()
        mean_square = (values * values).sum(-1, keepdim=True).div_(constant(x.shape[-1]))
        return (values * mean_square.add_(constant(self.eps)).rsqrt_()).mul_(self.weight)


def quantize(x: Tensor, rounding: Rounding | None) -> Activations:
    return x if rounding is None else rounding.apply(x)


def finish(product: Product, dtype: torch.dtype) -> Tensor:
    return product.finish(dtype)


def add_norm(residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None) -> Activations:
    """Add `update` to `residual` [rows, hidden] in place, and normalize the sum."""
    if update is not None:
        residual += update.finish(torch.float32)
    return _as_input(norm.apply(residual), residual.dtype, rounding)


def swiglu(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    """silu(gate) * up, where `gate_up` holds the two side by side."""
    gate, up = gate_up.finish(torch.float32).chunk(2, dim=-1)
    return _as_input(silu(gate) * up, dtype, rounding)


def route(logits: Product, choices: int, renormalize: bool) -> Routing:
    """Each token's likeliest experts, weighted by their softmax over all experts or over the chosen ones."""
    weights, experts = logits.finish(torch.float32).softmax(1).topk(choices)
    if renormalize:
        weights /= weights.sum(1, keepdim=True)
    return Routing(experts.T.int().contiguous(), weights.T.contiguous())


def rope_append(
    qkv: Product, rotary: Tensor, norms: tuple[Norm, Norm] | None, cache: KvCache, batch: AttentionBatch
) -> Tensor:
    """Normalize and rotate queries and keys, write keys and values to the cache, and return [rows, heads, size].

    A row of `rotary` holds one position's cosines, then its sines.
    """
    kv_heads, size = cache.kv_heads, cache.head_size
    heads = qkv.finish(torch.float32).view(batch.slots.shape[0], -1, size)
    sizes = [heads.shape[1] - 2 * kv_heads, kv_heads]
    rotating, values = heads.split_with_sizes([sum(sizes), kv_heads], 1)
    if norms is not None:
        rotating = torch.cat(list(map(Norm.apply, norms, rotating.split_with_sizes(sizes, 1))), dim=1)
    cos, signed_sin = batch.once(_angles, rotary)
    queries, keys = torch.addcmul(rotating * cos, rotating.roll(size // 2, 2), signed_sin).split_with_sizes(sizes, 1)
    real, rows = batch.once(_written_rows, kv_heads)
    if real is not None:
        keys, values = keys[real], values[real]
    _write(cache.keys, cache.key_scales, rows, keys)
    _write(cache.values, cache.value_scales, rows, values)
    return queries.to(cache.dtype)


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, window: int | None, rounding: Rounding | None
) -> Activations:
    """Causal attention over the cache, [rows, heads * size]. A token sees the last `window` positions, or all."""
    pieces, row = [], 0
    for index, (span, rows) in enumerate(zip(batch.spans, batch.once(_context_rows, cache.kv_heads), strict=True)):
        keys, values = _read(cache.keys, cache.key_scales, rows), _read(cache.values, cache.value_scales, rows)
        for done in range(0, span.length, QUERIES_AT_ONCE):
            row = max(row, batch.decode_rows) if span.length > 1 else index
            count = min(QUERIES_AT_ONCE, span.length - done)
            pieces.append(_attend(queries.narrow(0, row, count), keys, values, span.start + done, window))
            row += count
    if padding := queries.shape[0] - sum(span.length for span in batch.spans):
        pieces.insert(batch.decode_rows - padding, queries.new_zeros(padding, queries[0].numel()))
    return quantize((pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(queries.dtype), rounding)


def read_context(cache: KvCache, span: Span) -> tuple[Tensor, Tensor]:
    """The keys and values up to the end of `span`, each [kv_heads, tokens, size]. Codes are widened to float32."""
    rows = _rows_up_to(span, cache.kv_heads, cache.keys.device)
    return _read(cache.keys, cache.key_scales, rows)[0], _read(cache.values, cache.value_scales, rows)[0]


def _as_input(values: Tensor, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    return values.to(dtype) if rounding is None else rounding.apply(values)


def _angles(batch: AttentionBatch, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a head, and of that head with its halves swapped."""
    cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def _rows_of(slots: Tensor, kv_heads: int) -> Tensor:
    """[slots, kv_heads]: where each token's heads lie in a store that is seen as [rows, size]."""
    pages, offsets = slots.long()[:, None] // PAGE_SIZE, slots[:, None] % PAGE_SIZE
    return (pages * kv_heads + torch.arange(kv_heads, device=slots.device)) * PAGE_SIZE + offsets


def _written_rows(batch: AttentionBatch, kv_heads: int) -> tuple[Tensor | None, Tensor]:
    """Which of the batch's tokens are not padding, if any are, and their rows."""
    real = None if batch.slots.shape[0] == sum(span.length for span in batch.spans) else batch.slots >= 0
    return real, _rows_of(batch.slots if real is None else batch.slots[real], kv_heads).flatten()


def _rows_up_to(span: Span, kv_heads: int, device: torch.device) -> Tensor:
    slots = (
        torch.tensor(span.pages, device=device)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)
    ).flatten()
    return _rows_of(slots[: span.start + span.length], kv_heads).T.contiguous()[None]


def _context_rows(batch: AttentionBatch, kv_heads: int) -> list[Tensor]:
    return [_rows_up_to(span, kv_heads, batch.slots.device) for span in batch.spans]


def _read(store: Tensor, scales: Tensor | None, rows: Tensor) -> Tensor:
    """[1, kv_heads, tokens, size]."""
    held = torch.embedding(store.view(-1, store.shape[-1]), rows)
    if scales is None:
        return held
    return widen(held, torch.float32) * (scales.take(rows) if scales.ndim == 3 else scales[:, None])[..., None]


def _write(store: Tensor, scales: Tensor | None, rows: Tensor, heads: Tensor) -> None:
    size = store.shape[-1]
    if scales is None:
        store.view(-1, size).index_copy_(0, rows, heads.to(store.dtype).reshape(-1, size))
        return
    stored = scales.expand(heads.shape[:2]) if scales.ndim == 1 else None
    codes, scale = fp8_quantize(heads, stored, granularity="row")
    store.view(torch.uint8).view(-1, size).index_copy_(0, rows, codes.view(torch.uint8).reshape(-1, size))
    if stored is None:
        scales.put_(rows, scale)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, start: int, window: int | None) -> Tensor:
    """[queries, heads * size]."""
    count, queries = queries.shape[0], queries.to(keys.dtype)
    first, end = max(start + 1 - window, 0) if window else 0, start + count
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
