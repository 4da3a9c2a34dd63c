"""Flash attention for prompt chunks. Every query tile rereads its context, so that is dequantized once, beforehand."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8.numbers.hardware import Hardware, hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.ops.attention.batch import QUERY_TILE, AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.page_kernel import dequantize_pages


def key_tiling(block: int, hardware: Hardware) -> tuple[int, dict[str, int]]:
    """Keys per tile, and launch options. Measured with benchmarks/attention.py, and shrunk to fit shared memory."""
    for keys, stages in ((64, 2), (32, 2)):
        if (QUERY_TILE + 2 * keys * stages) * block * 2 <= hardware.shared_memory:
            break
    else:
        keys, stages = 32, 1
    # With so few registers two programs share a Hopper processor, and one's softmax runs beside the other's products.
    registers = {"maxnreg": 128} if hardware.capability == 90 and block <= 128 else {}
    return keys, {"num_warps": 8, "num_stages": stages, **registers}


def attend_chunks(queries: Tensor, cache: KvCache, batch: AttentionBatch, out: Tensor) -> None:
    """Fill the rows of `out` [rows, heads * size] that belong to longer spans."""
    _, heads, size = queries.shape
    context = dequantize_pages(cache, batch.context_pages)
    _, _, tokens, block = context.shape
    key_tile, options = key_tiling(block, hardware_of(queries.device))
    _prefill_kernel[(batch.query_tiles.shape[0] * heads,)](
        queries,
        TensorDescriptor.from_tensor(context.view(-1, block), [key_tile, block]),
        batch.query_tiles,
        out,
        tokens,
        math.log2(math.e) / math.sqrt(size),
        batch.window or 0,
        heads,
        cache.kv_heads,
        size,
        block,
        PAGE_SIZE,
        QUERY_TILE,
        key_tile,
        **options,
        **launch_options(queries.device),
    )


@triton.jit(do_not_specialize=["context_tokens"])
def _prefill_kernel(
    queries: tl.tensor,
    context: tl.tensor_descriptor,
    query_tiles: tl.tensor,
    out: tl.tensor,
    context_tokens: tl.tensor,
    score_scale: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    tile, head = query_tiles + 4 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first_row, count, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    keys_at = head // (HEADS // KV_HEADS) * context_tokens + tl.load(tile + 3) * PAGE
    values_at = keys_at + KV_HEADS * context_tokens

    members, dims = tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    start = (first_row.to(tl.int64) * HEADS + head) * SIZE
    offsets = members[:, None] * (HEADS * SIZE) + dims[None, :]
    mask = (members < count)[:, None] & (dims < SIZE)[None, :]
    query = tl.load(queries + start + offsets, mask, 0.0)

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, BLOCK), tl.float32)
    if WINDOW > 0:
        masked_from = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    else:
        masked_from = (first_position + 1) // KEYS * KEYS
        for key in range(0, masked_from, KEYS):
            scores = tl.dot(query, context.load([keys_at + key, 0]).T)
            peak, total, sums = _absorb(scores, score_scale, context.load([values_at + key, 0]), peak, total, sums)
    for key in range(masked_from, first_position + count, KEYS):
        distance = (first_position - key + members)[:, None] - tl.arange(0, KEYS)[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
        scores = tl.where(visible, tl.dot(query, context.load([keys_at + key, 0]).T), float("-inf"))
        peak, total, sums = _absorb(scores, score_scale, context.load([values_at + key, 0]), peak, total, sums)
    tl.store(out + start + offsets, (sums * (1.0 / total)[:, None]).to(out.dtype.element_ty), mask)


@triton.jit
def _absorb(
    scores: tl.tensor, scale: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), sums
