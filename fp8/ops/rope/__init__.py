"""RoPE, with the norms before it and the cache's append after it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from fp8.numbers.product import Product
from fp8.numbers.quantize import fp8_quantize
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache
from fp8.ops.attention.twin import rows_of
from fp8.ops.norms import Norm


class Pairing(StrEnum):
    """Which two features of a head turn together, if n pairs do."""

    HALVES = "halves"  # i and i + n.
    NEIGHBOURS = "neighbours"  # 2i and 2i + 1.
    HEAD_HALVES = "head_halves"  # i and i + half of the head, however few pairs turn.


class Rotary(NamedTuple):
    """float32, by position."""

    table: Tensor  # [positions, 2 * the pairs that turn]: cosines, then sines.
    query_gains: Tensor | None = None  # [positions]
    pairing: Pairing = Pairing.HALVES


class HeadNorms(NamedTuple):
    """Norms before RoPE, which share one eps. Each spans one head, unless they are `across_heads`."""

    query: Norm
    key: Norm | None
    values: bool = False  # Whether values are normalized too, with no weight.
    across_heads: bool = False  # One norm spans all queries and one all keys. Their weights are as wide.
    mean_squares: Tensor | None = None  # float32 [rows, 2] for those two, if other ranks hold some of the heads.


class QkvLayout(NamedTuple):
    """What a row of the product holds: queries, keys, values, and then any `other_columns`."""

    gated_queries: bool = False  # Each query is followed by its head's output gate, which is passed over.
    keys: bool = True  # Without them nothing is appended: another layer fills the cache.
    values: bool = True  # Without them, the keys serve as values too, as they are before their norm and RoPE.
    other_columns: int = 0

    def query_heads(self, qkv: Product, cache: KvCache) -> int:
        heads = (qkv.shape[1] - self.other_columns) // cache.head_size - (self.keys + self.values) * cache.kv_heads
        return heads // (1 + self.gated_queries)


PLAIN_LAYOUT = QkvLayout()


def rope_append(
    qkv: Product,
    rotary: Rotary | None,
    norms: HeadNorms | None,
    cache: KvCache,
    batch: AttentionBatch,
    layout: QkvLayout = PLAIN_LAYOUT,
) -> Tensor:
    """Normalize and rotate queries and keys, write keys and values to the cache, and return [rows, heads, size]."""
    if not qkv.parts.is_cuda:
        return rope_append_torch(qkv, rotary, norms, cache, batch, layout)
    from fp8.ops.rope import kernel

    return kernel.rope_append(qkv, rotary, norms, cache, batch, layout)


def rope_append_torch(
    qkv: Product,
    rotary: Rotary | None,
    norms: HeadNorms | None,
    cache: KvCache,
    batch: AttentionBatch,
    layout: QkvLayout = PLAIN_LAYOUT,
) -> Tensor:
    sizes = [layout.query_heads(qkv, cache), cache.kv_heads * layout.keys]
    rotating, values = _take_apart(qkv.finish(torch.float32), layout, sizes, cache.head_size)
    if norms is not None:
        rotating = _normalize(rotating.split_with_sizes(sizes, 1), norms)
        if norms.values:
            values = rms_norm(values, (cache.head_size,), eps=norms.query.eps)
    if rotary is not None:
        partners, cos, signed_sin = batch.once(_angles, rotary.table, rotary.pairing, cache.head_size)
        rotating = torch.addcmul(rotating * cos, rotating.gather(2, partners.expand_as(rotating)), signed_sin)
    queries, keys = rotating.split_with_sizes(sizes, 1)
    if rotary is not None and rotary.query_gains is not None:
        queries = queries * rotary.query_gains[batch.positions, None, None]
    if layout.keys:
        real, rows = batch.once(_written_rows, cache.kv_heads)
        if real is not None:
            keys, values = keys[real], values[real]
        _write(cache.keys, cache.key_scales, rows, keys)
        _write(cache.values, cache.value_scales, rows, values)
    return queries.to(cache.dtype)


def _take_apart(columns: Tensor, layout: QkvLayout, sizes: list[int], head_size: int) -> tuple[Tensor, Tensor]:
    """Queries and keys together, and values, each [rows, heads, size]."""
    query_heads, kv_heads = sizes
    if layout.other_columns:
        columns = columns[:, : -layout.other_columns]
    heads = columns.unflatten(1, (-1, head_size))
    if layout.gated_queries:
        heads = torch.cat((heads[:, : 2 * query_heads : 2], heads[:, 2 * query_heads :]), dim=1)
    return heads.narrow(1, 0, query_heads + kv_heads), heads.narrow(1, heads.shape[1] - kv_heads, kv_heads)


def _normalize(queries_and_keys: Sequence[Tensor], norms: HeadNorms) -> Tensor:
    normalized = []
    for index, (heads, norm) in enumerate(zip(queries_and_keys, (norms.query, norms.key), strict=True)):
        if norm is None:
            normalized.append(heads)
        elif norms.mean_squares is not None:
            inverse = (norms.mean_squares[:, index, None, None] + norm.eps).rsqrt()
            normalized.append(heads * inverse * norm.weight.view(heads.shape[1:]))
        else:
            normalized.append(norm.apply(heads.flatten(1)).view_as(heads) if norms.across_heads else norm.apply(heads))
    return torch.cat(normalized, dim=1)


def _angles(batch: AttentionBatch, table: Tensor, pairing: Pairing, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each feature of a head: its partner, its own factor, and its partner's factor."""
    cos, sin = table[batch.positions, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    low = torch.arange(pairs, device=table.device) * (2 if pairing == Pairing.NEIGHBOURS else 1)
    high = low + {Pairing.HALVES: pairs, Pairing.NEIGHBOURS: 1, Pairing.HEAD_HALVES: size // 2}[pairing]
    turning = torch.cat((low, high))
    shape = (len(cos), 1, size)
    return (
        torch.arange(size, device=table.device).index_copy_(0, turning, torch.cat((high, low))),
        cos.new_ones(shape).index_copy_(2, turning, torch.cat((cos, cos), dim=-1)),
        cos.new_zeros(shape).index_copy_(2, turning, torch.cat((-sin, sin), dim=-1)),
    )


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
