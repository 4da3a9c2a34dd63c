"""Caches and batches for testing attention."""

import random
from array import array
from dataclasses import replace

import torch

from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.parts import Readers
from fp8.ops.rope import Rotary
from numerics import randn


def poisoned_cache(kind, pages, kv_heads, size, dtype, device):
    """A cache of kind "16-bit", "stored", "per-token" or "fp8 operands", full of NaN."""
    stored = tuple(torch.linspace(low, 2 * low, kv_heads, device=device) for low in (0.05, 0.2))
    cache = KvCache.allocate(
        pages, kv_heads, size, dtype, device, fp8=kind != "16-bit", stored_scales=stored if kind == "stored" else None
    )
    for tensor in (cache.keys, cache.values, *([cache.key_scales, cache.value_scales] * cache.scales_per_token)):
        tensor.view(torch.uint8).fill_(0xFF)
    return replace(cache, fp8_operands=kind == "fp8 operands")


def scattered_spans(shapes, spare_pages=2):
    """Spans for (start, length) pairs on shuffled pages, and the number of pages to allocate."""
    counts = [-(-(start + length) // PAGE_SIZE) for start, length in shapes]
    pages = list(range(sum(counts) + spare_pages))
    total = len(pages)
    random.Random(0).shuffle(pages)
    return [
        Span(*shape, array("i", [pages.pop() for _ in range(n)])) for shape, n in zip(shapes, counts, strict=True)
    ], total


def room_for(spans, padding=0):
    """With padding, as a graph has it: every table has entries to spare, and decode rows overlap the longer spans."""
    room = Room.fitting([span.length for span in spans])
    longer = spans[room.decode_rows :]
    if not padding or not longer:
        return Room(room.rows + padding, room.decode_rows + padding)
    context = sum(span.start + span.length for span in longer) // 128 * 128 + 128 * (len(longer) + 1)
    return Room(room.rows + padding, room.decode_rows + padding, len(longer) + 1, context)


def batch_of(spans, kv_heads, device, padding=0, window=None, streams=0):
    tables = attention_tables(spans, room_for(spans, padding), Readers(kv_heads, streams), window)
    return AttentionBatch(spans, window, **upload(tables, device))


def random_rotary(positions, size, device, query_gains=False):
    angles = randn(positions, size // 2, seed=7) * 3
    return Rotary(
        torch.cat((angles.cos(), angles.sin()), dim=1).to(device),
        (1 + randn(positions, seed=8).abs()).to(device) if query_gains else None,
    )
