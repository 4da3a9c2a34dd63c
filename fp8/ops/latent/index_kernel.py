"""The indexer: it caches a key for each token, scores all that a row may see, and lists the best."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.operands import Source, load_at, load_row, source_of
from fp8.numbers.product import Product
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.operands import (
    Angles,
    Store,
    angles_of,
    load_rotated,
    load_vectors,
    partners,
    rotate,
    store_of,
    store_vector,
)
from fp8.ops.latent.weights import MOST_SCORE_BYTES, IndexHeads, padded

PAGE = tl.constexpr(PAGE_SIZE)
SCORED_AT_ONCE = 64
RANKED_AT_ONCE = 2048
SEARCHED_TILES = tl.constexpr(64)
DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(16)


class Tables(NamedTuple):
    """Those of an `AttentionBatch`."""

    positions: Any
    slots: Any
    part_starts: Any
    parts: Any
    pages: Any
    query_tiles: Any
    context_pages: Any


def select(
    down: Product, queries: Product, weights: Product, heads: IndexHeads, cache: LatentCache, batch: AttentionBatch
) -> Tensor:
    assert cache.index_keys is not None
    rows, device = down.shape[0], down.parts.device
    keys = store_of(cache.index_keys)
    angles = angles_of(heads.rotary, batch)
    options = launch_options(device)
    key_column = down.shape[1] - cache.rotated.size - cache.latents.size - cache.index_keys.size
    norm = (heads.key_gains, heads.key_biases, heads.eps)
    _append_index_key_kernel[(rows,)](
        source_of(down), *norm, angles, batch.slots, keys, key_column, num_warps=1, **options
    )

    # A graph cannot know how long its contexts are, so each row has room for the longest, and rows take turns.
    longest = -(-heads.rotary.table.shape[0] // 16) * 16
    at_once = max(MOST_SCORE_BYTES // (4 * longest), 1)
    scores = torch.empty((min(rows, at_once), longest), dtype=torch.float32, device=device)
    selection = torch.empty((rows, heads.kept), dtype=torch.int32, device=device)
    tables = Tables(*(getattr(batch, name) for name in Tables._fields))
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        shared = (tables, batch.decode_rows, batch.query_tiles.shape[0], first, scores, longest, heads.kept)
        splits = -(-min(4 * hardware_of(device).processors, count * longest // (4 * SCORED_AT_ONCE) + 1) // count)
        _score_kernel[(count, splits)](
            *shared,
            source_of(queries),
            source_of(weights),
            rows,
            angles,
            keys,
            heads.count,
            padded(heads.count),
            SCORED_AT_ONCE,
            num_stages=5 if hardware_of(device).capability == 90 else 2,
            **options,
        )
        _keep_best_kernel[(count,)](*shared, selection, RANKED_AT_ONCE, num_warps=8, **options)
    return selection


@triton.jit
def _append_index_key_kernel(
    down: Source,
    gains: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    angles: Angles,
    slots: tl.tensor,
    keys: Store,
    START: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0)
    dims = tl.arange(0, keys.SIZE)
    others = partners(angles, dims)
    own, partner = load_row(down, dims + START, dims >= 0), load_row(down, others + START, dims >= 0)
    mean = tl.sum(own) / keys.SIZE
    inverse = tl.rsqrt(tl.sum((own - mean) * (own - mean)) / keys.SIZE + eps)
    own = (own - mean) * inverse * tl.load(gains + dims) + tl.load(biases + dims)
    partner = (partner - mean) * inverse * tl.load(gains + others) + tl.load(biases + others)
    slot = tl.load(slots + row)
    if slot >= 0:
        store_vector(keys, slot, rotate(angles, row, dims, own, partner), None)


@triton.jit
def _visible_tokens(tables: Tables, row: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(tables.slots + row) < 0, 0, tl.load(tables.positions + row) + 1)


@triton.jit
def _find_pages(
    tables: Tables, decode_rows: tl.tensor, tile_count: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For a row that is not padding: whether it is a single token, and its first entry in that kind's list of pages."""
    first_part = tl.load(tables.part_starts + row, row < decode_rows, 0)
    is_single = tl.load(tables.part_starts + row + 1, row < decode_rows, 0) > first_part
    first = tl.load(tables.parts + 5 * first_part + 4, is_single, 0)
    for start in range(0, tl.where(is_single, 0, tile_count), SEARCHED_TILES):
        tiles = tl.arange(0, SEARCHED_TILES) + start
        entries = tables.query_tiles + 4 * tiles
        offsets = row - tl.load(entries, tiles < tile_count, 0)
        holds_row = (offsets >= 0) & (offsets < tl.load(entries + 1, tiles < tile_count, 0))
        first += tl.sum(tl.load(entries + 3, holds_row, 0))
    return is_single, first


@triton.jit
def _slots_at(tables: Tables, is_single: tl.tensor, first: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    entries = first + places // PAGE
    pages = tl.load(tables.pages + entries, mask & is_single, 0)
    pages += tl.load(tables.context_pages + 2 * entries, mask & (is_single == 0), 0)
    return pages * PAGE + places % PAGE


@triton.jit(do_not_specialize=["decode_rows", "tile_count", "first_row", "row_count"])
def _score_kernel(
    tables: Tables,
    decode_rows: tl.tensor,
    tile_count: tl.tensor,
    first_row: tl.tensor,
    scores: tl.tensor,
    longest: tl.tensor,
    KEPT: tl.constexpr,
    queries: Source,
    weights: Source,
    row_count: tl.tensor,
    angles: Angles,
    keys: Store,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = first_row + tl.program_id(0)
    length = _visible_tokens(tables, row)
    share = tl.cdiv(length, TOKENS * tl.num_programs(1)) * TOKENS
    begin = tl.program_id(1) * share
    if (length <= KEPT) | (begin >= length):
        return
    end = tl.minimum(begin + share, length)
    is_single, first_page = _find_pages(tables, decode_rows, tile_count, row)
    DTYPE: tl.constexpr = keys.data.dtype.element_ty if keys.scales is None else tl.float16
    heads, dims = tl.arange(0, HEADS_BLOCK), tl.arange(0, keys.SIZE)
    starts = tl.minimum(heads, HEADS - 1) * keys.SIZE + (queries.COLS - HEADS * keys.SIZE)
    query = load_rotated(queries, angles, row, starts[None, :], dims[:, None], row_count).to(DTYPE)
    head_weights = load_at(weights, row, heads, heads < HEADS, row_count)
    scores += tl.program_id(0).to(tl.int64) * longest
    for start in range(begin, end, TOKENS):
        places = start + tl.arange(0, TOKENS)
        held = places < end
        slots = _slots_at(tables, is_single, first_page, places, held).to(tl.int64)
        products = tl.dot(load_vectors(keys, slots, held, dims, DTYPE), query)
        score = tl.sum(tl.maximum(products, 0.0) * head_weights[None, :], 1)
        if keys.scales is not None:
            score *= tl.load(keys.scales + slots, held, 0.0)
        tl.store(scores + places, score, held)


@triton.jit(do_not_specialize=["decode_rows", "tile_count", "first_row"])
def _keep_best_kernel(
    tables: Tables,
    decode_rows: tl.tensor,
    tile_count: tl.tensor,
    first_row: tl.tensor,
    scores: tl.tensor,
    longest: tl.tensor,
    KEPT: tl.constexpr,
    selection: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = first_row + tl.program_id(0)
    length = _visible_tokens(tables, row)
    if length == 0:
        return
    scores += tl.program_id(0).to(tl.int64) * longest
    # The lowest rank that is kept is found a digit at a time. A row that keeps all has no scores: all rank as 0.
    scored = tl.where(length > KEPT, length, 0)
    lowest = tl.zeros((), tl.uint32)
    ties = tl.full((), KEPT, tl.int32)  # How many are kept of those whose rank begins as `lowest` does.
    digits = tl.arange(0, DIGITS)
    for shift in tl.static_range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        counts = tl.zeros_like(digits)
        for start in range(0, scored, BLOCK):
            places = start + tl.arange(0, BLOCK)
            # Only a rank that begins as `lowest` does leaves a single digit.
            rest = (_ranks(scores, places, scored) ^ lowest) >> shift
            counted = (places < scored) & (rest < DIGITS)
            counts += tl.histogram(tl.where(counted, rest, 0).to(tl.int32), DIGITS, counted)
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, digits, 0))
        ties -= tl.sum(tl.where(digits > digit, counts, 0))
        lowest |= digit.to(tl.uint32) << shift

    is_single, first_page = _find_pages(tables, decode_rows, tile_count, row)
    selection += row.to(tl.int64) * KEPT
    for start in range(0, length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        ranks = _ranks(scores, places, scored)
        tied = ((ranks == lowest) & (places < length)).to(tl.int32)
        kept = (ranks > lowest) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
        slots = _slots_at(tables, is_single, first_page, places, kept)
        tl.store(selection + tl.cumsum(kept.to(tl.int32), 0) - 1, slots, kept)
        selection += tl.sum(kept.to(tl.int32))
        ties -= tl.sum(tied)


@triton.jit
def _ranks(scores: tl.tensor, places: tl.tensor, scored: tl.tensor) -> tl.tensor:
    """Unsigned integers in the scores' order, and 0 from `scored` on."""
    score = tl.load(scores + places, places < scored, 0.0)
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # Minus zero ties with zero.
    ordered = bits ^ ((bits >> 31) | -0x80000000)
    return tl.where(places < scored, ordered, 0).to(tl.uint32, bitcast=True)
