"""A `KvCache` as kernels see it, and the kernels that lay a prompt's context out for attention."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.codes import as_argument, encode, widen
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, prefetch_lines
from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.parts import FRACTION_BITS

# A graph's table of pages is mostly unused, so programs go through it until they reach that part.
MOST_PAGES_AT_ONCE = 512
MOST_TILES_AT_ONCE = 64
_TILE = tl.constexpr(CONTEXT_MULTIPLE)
_FRACTION_BITS = tl.constexpr(FRACTION_BITS)


class Pages(NamedTuple):
    key_store: Any
    value_store: Any  # Not "values", which Triton's tuples use for themselves.
    key_scales: Any
    value_scales: Any
    SCALES: tl.constexpr  # "none", "head" or "token".
    HEADS: tl.constexpr
    TOKENS: tl.constexpr
    SIZE: tl.constexpr
    BLOCK: tl.constexpr  # SIZE, padded to a power of two. Masks follow SIZE, and nothing follows the warp's width.


def padded_head_size(cache: KvCache) -> int:
    return max(power_of_two_above(cache.head_size), 16)


def padded_group(group: int) -> int:
    """The query heads of one KV head are a product's columns, of which tensor cores take at least 8."""
    return max(power_of_two_above(group), 8)


def pages_of(cache: KvCache) -> Pages:
    scales = "none" if cache.key_scales is None else "token" if cache.scales_per_token else "head"
    constants = map(tl.constexpr, (scales, cache.kv_heads, PAGE_SIZE, cache.head_size, padded_head_size(cache)))
    return Pages(as_argument(cache.keys), as_argument(cache.values), cache.key_scales, cache.value_scales, *constants)


def dequantize_pages(cache: KvCache, context_pages: Tensor, tile_uses: Tensor | None = None) -> Tensor:
    """Keys and values [2, kv_heads, pages * PAGE_SIZE, padded head size] in 16 bits, zero wherever nothing is held.

    Given `tile_uses`, only the tiles that are near to some query are written.
    """
    count, device = context_pages.shape[0], context_pages.device
    out = torch.empty((2, cache.kv_heads, count * PAGE_SIZE, padded_head_size(cache)), dtype=cache.dtype, device=device)
    grid = (min(count, MOST_PAGES_AT_ONCE), cache.kv_heads)
    _dequantize_kernel[grid](pages_of(cache), context_pages, tile_uses, count, out, **launch_options(device))
    return out


def align_pages(cache: KvCache, context_pages: Tensor, tile_uses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles of `CONTEXT_MULTIPLE` tokens that are far from some query, each as codes under its largest scale.

    Returns keys [kv_heads, tokens, size], values [kv_heads, tiles, size, tile] and scales [kv_heads, tiles, 2].
    FP8 units want the summed axis innermost. Its order is the one in which a warp holds a tile's weights.
    """
    tiles, device = context_pages.shape[0] * PAGE_SIZE // CONTEXT_MULTIPLE, context_pages.device
    keys = cache.keys.new_empty((cache.kv_heads, tiles * CONTEXT_MULTIPLE, cache.head_size))
    values = cache.values.new_empty((cache.kv_heads, tiles, cache.head_size, CONTEXT_MULTIPLE))
    scales = torch.empty((cache.kv_heads, tiles, 2), dtype=torch.float32, device=device)
    outputs = (as_argument(keys), as_argument(values), scales)
    _align_kernel[(min(tiles, MOST_TILES_AT_ONCE), cache.kv_heads)](
        pages_of(cache), context_pages, tile_uses, tiles, *outputs, num_warps=8, **launch_options(device)
    )
    return keys, values, scales


@triton.jit
def page_rows(pages: Pages, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a page's tokens lie for one head, counted in rows. A cache may hold more than 2^31 elements."""
    return (page.to(tl.int64) * pages.HEADS + head) * pages.TOKENS + tl.arange(0, pages.TOKENS)


@triton.jit
def load_rows(pages: Pages, store: tl.tensor, rows: tl.tensor, held: tl.tensor) -> tl.tensor:
    """[TOKENS, BLOCK] of `store`. Given `held`, other tokens are zeros and not whatever the page has there."""
    dims = tl.arange(0, pages.BLOCK)[None, :]
    mask = dims < pages.SIZE
    if held is not None:
        mask &= held[:, None]
    return tl.load(store + rows[:, None] * pages.SIZE + dims, mask, 0.0)


@triton.jit
def fraction_of(count: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return (count.to(tl.int64) * fraction >> _FRACTION_BITS).to(tl.int32)


@triton.jit
def locate_part(parts: tl.tensor, part: tl.tensor, WINDOW: tl.constexpr, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its row (-1 if it is unused), the row's length, its start in the table of pages, and the part's range there."""
    entry = parts + 5 * part
    row, length, start = tl.load(entry), tl.load(entry + 3), tl.load(entry + 4)
    first = tl.maximum(length - WINDOW, 0) // TOKENS if WINDOW > 0 else 0
    count = (length + TOKENS - 1) // TOKENS - first
    begin, end = fraction_of(count, tl.load(entry + 1)), fraction_of(count, tl.load(entry + 2))
    return row, length, start, first + begin, first + end


@triton.jit
def exponent_of(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """floor(log2(x)), and two to minus that power, read off the bits."""
    biased = x.to(tl.int32, bitcast=True) >> 23
    return (biased - 127).to(tl.float32), ((254 - biased) << 23).to(tl.float32, bitcast=True)


@triton.jit
def prefetch_page(pages: Pages, rows: tl.tensor) -> None:
    """Ask an NVIDIA GPU's L2 cache for these rows. A later write to them is still seen."""
    LINE: tl.constexpr = 1024 // pages.key_store.dtype.element_ty.primitive_bitwidth
    for offset in tl.static_range(0, pages.SIZE, LINE):
        prefetch_lines(pages.key_store + rows * pages.SIZE + offset)
        prefetch_lines(pages.value_store + rows * pages.SIZE + offset)
    if pages.SCALES == "token":
        prefetch_lines(pages.key_scales + rows)
        prefetch_lines(pages.value_scales + rows)


@triton.jit(do_not_specialize=["count"])
def _dequantize_kernel(
    pages: Pages, context_pages: tl.tensor, tile_uses: tl.tensor, count: tl.tensor, out: tl.tensor, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    index, head = tl.program_id(0), tl.program_id(1)
    tokens = tl.arange(0, pages.TOKENS)
    filled = tl.load(context_pages + 2 * index + 1)
    while filled >= 0:
        rows = page_rows(pages, tl.load(context_pages + 2 * index), head)
        held = tokens < filled
        if tile_uses is None or tl.load(tile_uses + index * pages.TOKENS // _TILE * 2) != 0:
            for kind in tl.static_range(2):
                tile = load_rows(pages, pages.value_store if kind else pages.key_store, rows, held)
                if pages.SCALES != "none":
                    scales = pages.value_scales if kind else pages.key_scales
                    scale = (
                        tl.load(scales + head) if pages.SCALES == "head" else tl.load(scales + rows, held, 0.0)[:, None]
                    )
                    tile = (widen(tile, "e4m3fn", tl.float32) * scale).to(out.dtype.element_ty)
                out_rows = ((head + kind * pages.HEADS).to(tl.int64) * count + index) * pages.TOKENS + tokens
                tl.store(out + out_rows[:, None] * pages.BLOCK + tl.arange(0, pages.BLOCK)[None, :], tile)
        index += tl.num_programs(0)
        filled = tl.load(context_pages + 2 * index + 1, index < count, -1)


@triton.jit(do_not_specialize=["count"])
def _align_kernel(
    pages: Pages,
    context_pages: tl.tensor,
    tile_uses: tl.tensor,
    count: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tile_scales: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index, head = tl.program_id(0), tl.program_id(1)
    ENTRIES: tl.constexpr = 2 * _TILE // pages.TOKENS
    while tl.load(context_pages + index * ENTRIES + 1, index < count, -1) >= 0:
        if tl.load(tile_uses + 2 * index + 1) != 0:
            tile = head.to(tl.int64) * count + index
            _align_tile(pages, context_pages + index * ENTRIES, head, keys, tile_scales, tile, 0)
            _align_tile(pages, context_pages + index * ENTRIES, head, values, tile_scales, tile, 1)
        index += tl.num_programs(0)


@triton.jit
def _align_tile(
    pages: Pages,
    entries: tl.tensor,
    head: tl.tensor,
    out: tl.tensor,
    tile_scales: tl.tensor,
    tile: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    """A far tile is always full."""
    places, dims = tl.arange(0, _TILE), tl.arange(0, pages.SIZE)[None, :]
    tokens = (places & ~14) | (places & 2) << 2 | (places & 12) >> 1 if VALUES else places
    page = tl.load(entries + tokens // pages.TOKENS * 2).to(tl.int64)
    rows = (page * pages.HEADS + head) * pages.TOKENS + tokens % pages.TOKENS
    codes = load_rows(pages, pages.value_store if VALUES else pages.key_store, rows, None)
    scales = pages.value_scales if VALUES else pages.key_scales
    if pages.SCALES == "head":
        scale = tl.load(scales + head)
    else:
        own = tl.load(scales + rows)
        scale = tl.max(own)
        codes = encode(widen(codes, "e4m3fn", tl.float32) * own[:, None], scale, 448.0, "e4m3fn", codes.dtype)
    tl.store(tile_scales + 2 * tile + VALUES, scale)
    offsets = dims * _TILE + places[:, None] if VALUES else places[:, None] * pages.SIZE + dims
    tl.store(out + tile * _TILE * pages.SIZE + offsets, codes)
