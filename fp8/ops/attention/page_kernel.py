"""A `KvCache` as kernels see it, and the kernels that lay a prompt's context out for attention."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.codes import as_argument, encode, widen
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache

# A graph's table of pages is mostly unused, so programs go through it until they reach that part.
MOST_PAGES_AT_ONCE = 512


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
    POWERS_OF_TWO: tl.constexpr  # Whether scales for each token are.


def padded_head_size(cache: KvCache) -> int:
    return max(power_of_two_above(cache.head_size), 16)


def pages_of(cache: KvCache) -> Pages:
    scales = "none" if cache.key_scales is None else "token" if cache.scales_per_token else "head"
    constants = map(
        tl.constexpr, (scales, cache.kv_heads, PAGE_SIZE, cache.head_size, padded_head_size(cache), cache.fp8_operands)
    )
    return Pages(as_argument(cache.keys), as_argument(cache.values), cache.key_scales, cache.value_scales, *constants)


def dequantize_pages(cache: KvCache, context_pages: Tensor) -> Tensor:
    """Keys and values [2, kv_heads, pages * PAGE_SIZE, padded head size] in 16 bits, zero wherever nothing is held."""
    count, device = context_pages.shape[0], context_pages.device
    out = torch.empty((2, cache.kv_heads, count * PAGE_SIZE, padded_head_size(cache)), dtype=cache.dtype, device=device)
    grid = (min(count, MOST_PAGES_AT_ONCE), cache.kv_heads)
    _dequantize_kernel[grid](pages_of(cache), context_pages, count, out, **launch_options(device))
    return out


def align_pages(cache: KvCache, context_pages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes in tiles of `CONTEXT_MULTIPLE` tokens that share a scale, which is exact among powers of two.

    Returns keys [kv_heads, tokens, size], values [kv_heads, tiles, size, tile] and scales [kv_heads, tiles, 2].
    FP8 units want the summed axis innermost. Its order is the one in which a warp holds a tile's weights.
    """
    tiles, device = context_pages.shape[0] * PAGE_SIZE // CONTEXT_MULTIPLE, context_pages.device
    keys = cache.keys.new_empty((cache.kv_heads, tiles * CONTEXT_MULTIPLE, cache.head_size))
    values = cache.values.new_empty((cache.kv_heads, tiles, cache.head_size, CONTEXT_MULTIPLE))
    scales = torch.empty((cache.kv_heads, tiles, 2), dtype=torch.float32, device=device)
    outputs = (as_argument(keys), as_argument(values), scales)
    _align_kernel[(tiles, cache.kv_heads)](
        pages_of(cache), context_pages, *outputs, CONTEXT_MULTIPLE, num_warps=8, **launch_options(device)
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
def prefetch_page(pages: Pages, page: tl.tensor, head: tl.tensor) -> None:
    """Ask an NVIDIA GPU's L2 cache for a page. A later write to it is still seen."""
    rows = page_rows(pages, page, head)
    LINE: tl.constexpr = 1024 // pages.key_store.dtype.element_ty.primitive_bitwidth
    for offset in tl.static_range(0, pages.SIZE, LINE):
        _prefetch_lines(pages.key_store + rows * pages.SIZE + offset)
        _prefetch_lines(pages.value_store + rows * pages.SIZE + offset)
    if pages.SCALES == "token":
        _prefetch_lines(pages.key_scales + rows)
        _prefetch_lines(pages.value_scales + rows)


@triton.jit
def _prefetch_lines(places: tl.tensor) -> None:
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l", [places.to(tl.int64)], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["count"])
def _dequantize_kernel(
    pages: Pages, context_pages: tl.tensor, count: tl.tensor, out: tl.tensor, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    index, head = tl.program_id(0), tl.program_id(1)
    tokens = tl.arange(0, pages.TOKENS)
    filled = tl.load(context_pages + 2 * index + 1)
    while filled >= 0:
        rows = page_rows(pages, tl.load(context_pages + 2 * index), head)
        held = tokens < filled
        for kind in tl.static_range(2):
            tile = load_rows(pages, pages.value_store if kind else pages.key_store, rows, held)
            if pages.SCALES != "none":
                scales = pages.value_scales if kind else pages.key_scales
                scale = tl.load(scales + head) if pages.SCALES == "head" else tl.load(scales + rows, held, 0.0)[:, None]
                tile = (widen(tile, "e4m3fn", tl.float32) * scale).to(out.dtype.element_ty)
            out_rows = ((head + kind * pages.HEADS).to(tl.int64) * count + index) * pages.TOKENS + tokens
            tl.store(out + out_rows[:, None] * pages.BLOCK + tl.arange(0, pages.BLOCK)[None, :], tile)
        index += tl.num_programs(0)
        filled = tl.load(context_pages + 2 * index + 1, index < count, -1)


@triton.jit
def _align_kernel(
    pages: Pages,
    context_pages: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tile_scales: tl.tensor,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    head, first = tl.program_id(1), context_pages + tl.program_id(0) * (2 * TILE // pages.TOKENS)
    if tl.load(first + 1) < 0:
        return
    tile = head.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    places, dims = tl.arange(0, TILE), tl.arange(0, pages.SIZE)[None, :]
    for kind in tl.static_range(2):
        tokens = (places & ~14) | (places & 2) << 2 | (places & 12) >> 1 if kind else places
        entries = first + tokens // pages.TOKENS * 2
        rows = (tl.load(entries).to(tl.int64) * pages.HEADS + head) * pages.TOKENS + tokens % pages.TOKENS
        held = tokens % pages.TOKENS < tl.load(entries + 1)
        codes = load_rows(pages, pages.value_store if kind else pages.key_store, rows, held)
        scales = pages.value_scales if kind else pages.key_scales
        if pages.SCALES == "head":
            scale = tl.load(scales + head)
        else:
            own = tl.load(scales + rows, held, 0.0)
            scale = tl.max(own)
            codes = encode(widen(codes, "e4m3fn", tl.float32) * own[:, None], scale, 448.0, "e4m3fn", codes.dtype)
        tl.store(tile_scales + 2 * tile + kind, scale)
        offsets = dims * TILE + places[:, None] if kind else places[:, None] * pages.SIZE + dims
        tl.store((values if kind else keys) + tile * TILE * pages.SIZE + offsets, codes)
