"""Prompt chunks. Their contexts are expanded for one layer and step, which cuts the arithmetic to under a third."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.operands import Source
from fp8.numbers.product import Product
from fp8.ops.attention.batch import CONTEXT_MULTIPLE, QUERY_TILE, AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.operands import (
    Angles,
    Expansion,
    Store,
    expansion_of,
    load_expansion,
    load_plain_query,
    load_rotated_query,
    load_vectors,
    query_arguments,
    store_of,
)
from fp8.ops.latent.weights import Heads, padded

PAGE = tl.constexpr(PAGE_SIZE)
DEPTH = 64
# A graph's table of pages is mostly unused, so programs go through it until they reach that part.
MOST_TILES_AT_ONCE = 64


class Context(NamedTuple):
    """In the model's dtype, and zero wherever nothing is held."""

    plain_keys: Any  # [tokens, heads, padded key size]
    rotated_keys: Any  # [tokens, rotated]
    head_values: Any  # [tokens, heads, padded value size]


def attend_chunks(queries: Product, heads: Heads, cache: LatentCache, batch: AttentionBatch, out: Tensor) -> None:
    """Fill the rows of `out` [rows, heads * value size] that belong to longer spans."""
    device = out.device
    pages = batch.context_pages.shape[0]
    shapes = ((heads.count, padded(heads.key_size)), (cache.rotated.size,), (heads.count, padded(heads.value_size)))
    context = Context(*(torch.empty((pages * PAGE_SIZE, *shape), dtype=cache.dtype, device=device) for shape in shapes))
    expansion = expansion_of(heads)
    width = sum(shape[-1] for shape in shapes)
    roomy = (QUERY_TILE + 2 * 64) * width * 2 <= hardware_of(device).shared_memory
    # One product a launch. If two put tiles of different widths at one place in shared memory, ptxas 12.8 may build the
    # second's descriptors from registers that it never set.
    for values in (False, True):
        _expand_context_kernel[(min(pages * PAGE_SIZE // CONTEXT_MULTIPLE, MOST_TILES_AT_ONCE), heads.count)](
            store_of(cache.latents),
            store_of(cache.rotated),
            batch.context_pages,
            pages,
            expansion,
            context,
            CONTEXT_MULTIPLE,
            min(DEPTH, cache.latents.size),
            values,
            num_warps=8,
            num_stages=3 if roomy else 1,
            **launch_options(device),
        )
    at_once = QUERY_TILE if roomy else 32
    _latent_prefill_kernel[(batch.query_tiles.shape[0] * heads.count, QUERY_TILE // at_once)](
        *query_arguments(queries, heads, batch),
        expansion,
        context,
        batch.query_tiles,
        out,
        at_once,
        64 if roomy else 32,
        num_warps=8 if roomy else 4,
        num_stages=2 if roomy else 1,
        **launch_options(device),
    )


@triton.jit(do_not_specialize=["page_count"])
def _expand_context_kernel(
    latents: Store,
    rotated: Store,
    context_pages: tl.tensor,
    page_count: tl.tensor,
    expansion: Expansion,
    context: Context,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    DTYPE: tl.constexpr = rotated.data.dtype.element_ty
    start, head = tl.program_id(0) * TOKENS, tl.program_id(1)
    while tl.load(context_pages + 2 * (start // PAGE) + 1, start // PAGE < page_count, -1) >= 0:
        tokens = start + tl.arange(0, TOKENS)
        entries = context_pages + 2 * (tokens // PAGE)
        slots = tl.load(entries).to(tl.int64) * PAGE + tokens % PAGE
        held = tokens % PAGE < tl.load(entries + 1)
        out_rows = tokens.to(tl.int64)[:, None]
        _expand(latents, slots, held, expansion, head, context, out_rows, DEPTH, VALUES)
        if not VALUES and head == 0:
            dims = tl.arange(0, rotated.SIZE)
            keys = load_vectors(rotated, slots, held, dims, DTYPE)
            tl.store(context.rotated_keys + out_rows * rotated.SIZE + dims[None, :], keys)
        start += tl.num_programs(0) * TOKENS


@triton.jit
def _expand(
    latents: Store,
    slots: tl.tensor,
    held: tl.tensor,
    expansion: Expansion,
    head: tl.tensor,
    context: Context,
    out_rows: tl.tensor,
    DEPTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = expansion.VALUE_BLOCK if VALUES else expansion.KEY_BLOCK
    out = context.head_values if VALUES else context.plain_keys
    DTYPE: tl.constexpr = out.dtype.element_ty
    dims = tl.arange(0, BLOCK)
    sums = tl.zeros((slots.shape[0], BLOCK), tl.float32)
    for first in range(0, latents.SIZE, DEPTH):
        tile = load_vectors(latents, slots, held, first + tl.arange(0, DEPTH), DTYPE)
        sums = tl.dot(tile, load_expansion(expansion, head, dims, first, DEPTH, VALUES).to(DTYPE).T, sums)
    if latents.scales is not None:
        sums *= tl.load(latents.scales + slots, held, 0.0)[:, None]
    tl.store(out + (out_rows * expansion.HEADS + head) * BLOCK + dims[None, :], sums.to(DTYPE))


@triton.jit(do_not_specialize=["row_count"])
def _latent_prefill_kernel(
    queries: Source,
    angles: Angles,
    row_count: tl.tensor,
    scale: tl.tensor,
    expansion: Expansion,
    context: Context,
    query_tiles: tl.tensor,
    out: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile, head = query_tiles + 4 * (tl.program_id(0) // expansion.HEADS), tl.program_id(0) % expansion.HEADS
    skipped = tl.program_id(1) * QUERIES
    first_row, first_position = tl.load(tile) + skipped, tl.load(tile + 2) + skipped
    count = tl.minimum(tl.load(tile + 1) - skipped, QUERIES)
    if count <= 0:
        return
    members = tl.arange(0, QUERIES)
    rows = first_row + tl.minimum(members, count - 1)
    plain = load_plain_query(queries, angles, row_count, scale, expansion, rows, head).to(DTYPE)
    turned = load_rotated_query(queries, angles, row_count, scale, expansion, rows, head).to(DTYPE)

    origin = tl.load(tile + 3).to(tl.int64) * PAGE
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, expansion.VALUE_BLOCK), tl.float32)
    for key in range(0, first_position + count, KEYS):
        head_row = (origin + key) * expansion.HEADS + head
        keys = _load_tile(context.plain_keys, head_row, expansion.HEADS, KEYS, expansion.KEY_BLOCK)
        rotated_keys = _load_tile(context.rotated_keys, origin + key, 1, KEYS, 2 * angles.PAIRS)
        scores = tl.dot(turned, rotated_keys.T, tl.dot(plain, keys.T))
        visible = (first_position - key + members)[:, None] >= tl.arange(0, KEYS)[None, :]
        values = _load_tile(context.head_values, head_row, expansion.HEADS, KEYS, expansion.VALUE_BLOCK)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = tl.dot(weights.to(DTYPE), values, sums * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    dims = tl.arange(0, expansion.VALUE_BLOCK)[None, :]
    places = out + (rows.to(tl.int64)[:, None] * expansion.HEADS + head) * expansion.VALUE + dims
    tl.store(places, (sums * (1.0 / total)[:, None]).to(DTYPE), (members < count)[:, None] & (dims < expansion.VALUE))


@triton.jit
def _load_tile(
    store: tl.tensor, first: tl.tensor, STEP: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(store + first * SIZE + (tl.arange(0, ROWS)[:, None] * (STEP * SIZE) + tl.arange(0, SIZE)[None, :]))
