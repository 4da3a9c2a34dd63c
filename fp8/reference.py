"""The decoder's operations in plain torch. They serve CPUs, and the kernels are tested against them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from fp8.batch import AttentionBatch, Span
from fp8.formats import widen
from fp8.kv_cache import PAGE_SIZE, KvCache
from fp8.product import Product
from fp8.quantize import fp8_quantize
from fp8.rounding import Activations, Rounding
from fp8.routing import Routing

# Bounds the mask, and the scores that some of torch's attention kernels keep, for a long chunk.
QUERIES_AT_ONCE = 1024


class Norm(NamedTuple):
    """An RMS norm over the last axis."""

    weight: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight.shape, eps=self.eps).mul_(self.weight)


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
    heads = qkv.finish(torch.float32).unflatten(-1, (-1, cache.head_size))
    rotating, values = heads[:, : -cache.kv_heads], heads[:, -cache.kv_heads :]
    if norms is not None:
        queries, keys = rotating[:, : -cache.kv_heads], rotating[:, -cache.kv_heads :]
        rotating = torch.cat((norms[0].apply(queries), norms[1].apply(keys)), dim=1)
    cos, sin = rotary.index_select(0, batch.positions).unsqueeze(1).chunk(2, dim=-1)
    low, high = rotating.chunk(2, dim=-1)
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
    keys, slots = rotated[:, -cache.kv_heads :], batch.slots
    if slots.shape[0] > sum(span.length for span in batch.spans):
        keys, values, slots = keys[slots >= 0], values[slots >= 0], slots[slots >= 0]
    places = (slots // PAGE_SIZE, slice(None), slots % PAGE_SIZE)
    _write(cache.keys, cache.key_scales, places, keys)
    _write(cache.values, cache.value_scales, places, values)
    return rotated[:, : -cache.kv_heads].to(cache.dtype)


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, window: int | None, rounding: Rounding | None
) -> Activations:
    """Causal attention over the cache, [rows, heads * size]. A token sees the last `window` positions, or all."""
    out = torch.zeros(queries.shape, dtype=queries.dtype, device=queries.device)
    row = 0
    for span in batch.spans:
        if span.length > 1:
            row = max(row, batch.decode_rows)
        keys, values = read_context(cache, span)
        for done in range(0, span.length, QUERIES_AT_ONCE):
            count = min(QUERIES_AT_ONCE, span.length - done)
            out[row : row + count] = _attend(queries[row : row + count], keys, values, span.start + done, window)
            row += count
    return quantize(out.flatten(1), rounding)


def read_context(cache: KvCache, span: Span) -> tuple[Tensor, Tensor]:
    """The keys and values up to the end of `span`, each [kv_heads, tokens, size]. Codes are widened to float32."""
    end = span.start + span.length
    pages = torch.frombuffer(span.pages[: -(-end // PAGE_SIZE)], dtype=torch.int32).to(cache.keys.device)

    def read(store: Tensor, scales: Tensor | None) -> Tensor:
        held = store.index_select(0, pages).transpose(0, 1)
        if scales is not None:
            scales = scales[pages].transpose(0, 1)[..., None] if scales.ndim == 3 else scales[:, None, None, None]
            held = widen(held, torch.float32) * scales
        return held.flatten(1, 2)[:, :end]

    return read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)


def _as_input(values: Tensor, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    return values.to(dtype) if rounding is None else rounding.apply(values)


def _write(store: Tensor, scales: Tensor | None, places: tuple[Tensor, slice, Tensor], heads: Tensor) -> None:
    if scales is None:
        store[places] = heads.to(store.dtype)
        return
    stored = scales.expand(heads.shape[:2]) if scales.ndim == 1 else None
    codes, scale = fp8_quantize(heads, stored, granularity="row")
    store.view(torch.uint8)[places] = codes.view(torch.uint8)
    if stored is None:
        scales[places] = scale[..., 0]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, start: int, window: int | None) -> Tensor:
    first, end = max(start + 1 - window, 0) if window else 0, start + queries.shape[0]
    queries, keys, values = queries.to(keys.dtype), keys[None, :, first:end], values[None, :, first:end]
    if queries.shape[0] == 1:
        # With no mask to tell them apart, the heads that share keys can stand in for a run of queries.
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        return scaled_dot_product_attention(grouped, keys, values).flatten(1, 2)
    distance = torch.arange(start, end, device=keys.device)[:, None] - torch.arange(first, end, device=keys.device)
    visible = (distance >= 0) & (distance < (window or end))
    out = scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True)
    return out[0].transpose(0, 1)
