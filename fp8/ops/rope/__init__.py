"""RoPE, with the norms before it and the cache's append after it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.quantize import fp8_quantize
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache
from fp8.ops.attention.twin import rows_of
from fp8.ops.norms import Norm


class Rotary(NamedTuple):
    """float32, by position."""

    table: Tensor  # [positions, the first features of a head that rotate]: cosines, then sines.
    query_gains: Tensor | None = None  # [positions]


def rope_append(
    qkv: Product,
    rotary: Rotary,
    norms: tuple[Norm, Norm] | None,
    cache: KvCache,
    batch: AttentionBatch,
    gated: bool = False,
) -> Tensor:
    """Normalize and rotate queries and keys, write keys and values to the cache, and return [rows, heads, size].

    If `gated`, each query is followed by its head's output gate, which is passed over.
    """
    if not qkv.parts.is_cuda:
        return rope_append_torch(qkv, rotary, norms, cache, batch, gated)
    from fp8.ops.rope import kernel

    return kernel.rope_append(qkv, rotary, norms, cache, batch, gated)


def rope_append_torch(
    qkv: Product,
    rotary: Rotary,
    norms: tuple[Norm, Norm] | None,
    cache: KvCache,
    batch: AttentionBatch,
    gated: bool = False,
) -> Tensor:
    kv_heads, size = cache.kv_heads, cache.head_size
    heads = qkv.finish(torch.float32).view(batch.slots.shape[0], -1, size)
    if gated:
        heads = torch.cat((heads[:, : -2 * kv_heads : 2], heads[:, -2 * kv_heads :]), dim=1)
    sizes = [heads.shape[1] - 2 * kv_heads, kv_heads]
    rotating, values = heads.split_with_sizes([sum(sizes), kv_heads], 1)
    if norms is not None:
        rotating = torch.cat(list(map(Norm.apply, norms, rotating.split_with_sizes(sizes, 1))), dim=1)
    queries, keys = _rotate(rotating, *batch.once(_angles, rotary.table)).split_with_sizes(sizes, 1)
    if rotary.query_gains is not None:
        queries = queries * rotary.query_gains[batch.positions, None, None]
    real, rows = batch.once(_written_rows, kv_heads)
    if real is not None:
        keys, values = keys[real], values[real]
    _write(cache.keys, cache.key_scales, rows, keys)
    _write(cache.values, cache.value_scales, rows, values)
    return queries.to(cache.dtype)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    if size < heads.shape[-1]:
        return torch.cat((_rotate(heads[..., :size], cos, signed_sin), heads[..., size:]), dim=-1)
    return torch.addcmul(heads * cos, heads.roll(size // 2, 2), signed_sin)


def _angles(batch: AttentionBatch, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a head, and of that head with its halves swapped."""
    cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def _written_rows(batch: AttentionBatch, kv_heads: int) -> tuple[Tensor | None, Tensor]:
    """Which of the batch's tokens are not padding, if any are, and their rows."""
    real = None if batch.slots.shape[0] == sum(span.length for span in batch.spans) else batch.slots >= 0
    return real, rows_of(batch.slots if real is None else batch.slots[real], kv_heads).flatten()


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
