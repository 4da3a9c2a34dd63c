"""Flash attention for prompt chunks. Every query tile rereads its context, so that is dequantized once, beforehand."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8.numbers.hardware import Hardware, hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.ops.attention.batch import QUERY_TILE, AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.page_kernel import dequantize_pages

# A program's float32 sums must fit in its registers, so wider values are divided among programs.
WIDEST_VALUES = 256


class Tiling(NamedTuple):
    queries: int
    keys: int
    options: dict[str, int]


def tiling_for(block: int, hardware: Hardware) -> Tiling:
    """Measured with benchmarks/attention.py, and shrunk to fit shared memory."""
    choices = [(QUERY_TILE, 64, 2), (QUERY_TILE, 32, 2)]
    choices += [(64, 32, 2), (32, 32, 1), (32, 16, 1)] if block > WIDEST_VALUES else [(QUERY_TILE, 32, 1)]
    for queries, keys, stages in choices:
        if (queries * block + keys * stages * (block + min(block, WIDEST_VALUES))) * 2 <= hardware.shared_memory:
            break
    # With so few registers two programs share a Hopper processor, and one's softmax runs beside the other's products.
    registers = {"maxnreg": 128} if hardware.capability == 90 and block <= 128 else {}
    return Tiling(queries, keys, {"num_warps": queries // 16, "num_stages": stages, **registers})


def attend_chunks(queries: Tensor, cache: KvCache, batch: AttentionBatch, out: Tensor) -> None:
    """Fill the rows of `out` [rows, heads * size] that belong to longer spans."""
    _, heads, size = queries.shape
    context = dequantize_pages(cache, batch.context_pages)
    _, _, tokens, block = context.shape
    query_tile, key_tile, options = tiling_for(block, hardware_of(queries.device))
    width = min(block, WIDEST_VALUES)
    _prefill_kernel[(batch.query_tiles.shape[0] * heads, QUERY_TILE // query_tile, block // width)](
        queries,
        TensorDescriptor.from_tensor(context.view(-1, block), [key_tile, block]),
        TensorDescriptor.from_tensor(context.view(-1, block), [key_tile, width]),
        batch.query_tiles,
        out,
        tokens,
        math.log2(math.e) / math.sqrt(size),
        batch.window or 0,
        heads,
        cache.kv_heads,
        size,
        block,
        width,
        PAGE_SIZE,
        query_tile,
        key_tile,
        **options,
        **launch_options(queries.device),
    )


@triton.jit(do_not_specialize=["context_tokens"])
def _prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    query_tiles: tl.tensor,
    out: tl.tensor,
    context_tokens: tl.tensor,
    score_scale: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    tile, head = query_tiles + 4 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first_row, count, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_dim = 0
    if WIDTH < BLOCK:
        done, first_dim = tl.program_id(1) * QUERIES, tl.program_id(2) * WIDTH
        first_row, count, first_position = first_row + done, tl.minimum(count - done, QUERIES), first_position + done
    if count <= 0:
        return
    keys_at = head // (HEADS // KV_HEADS) * context_tokens + tl.load(tile + 3) * PAGE
    values_at = keys_at + KV_HEADS * context_tokens

    members, dims = tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    start = (first_row.to(tl.int64) * HEADS + head) * SIZE
    offsets, real = members[:, None] * (HEADS * SIZE), (members < count)[:, None]
    query = tl.load(queries + start + (offsets + dims[None, :]), real & (dims < SIZE)[None, :], 0.0)

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, WIDTH), tl.float32)
    if WINDOW > 0:
        masked_from = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    else:
        masked_from = (first_position + 1) // KEYS * KEYS
        for key in range(0, masked_from, KEYS):
            scores = tl.dot(query, keys.load([keys_at + key, 0]).T)
            peak, total, sums = _absorb(
                scores, score_scale, values.load([values_at + key, first_dim]), peak, total, sums
            )
    for key in range(masked_from, first_position + count, KEYS):
        distance = (first_position - key + members)[:, None] - tl.arange(0, KEYS)[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
        scores = tl.where(visible, tl.dot(query, keys.load([keys_at + key, 0]).T), float("-inf"))
        peak, total, sums = _absorb(scores, score_scale, values.load([values_at + key, first_dim]), peak, total, sums)
    own_dims = first_dim + tl.arange(0, WIDTH)[None, :]
    means = (sums * (1.0 / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + start + (offsets + own_dims), means, real & (own_dims < SIZE))


@triton.jit
def _absorb(
    scores: tl.tensor, scale: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), sums
