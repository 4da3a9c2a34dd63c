"""Microseconds for one Llama-3.1-8B layer's attention over the paged cache, beside torch's kernels and the limit.

torch's kernels get unpaged bfloat16 keys and values. The limit is for reading FP8 and multiplying in 16 bits.
"""

from array import array
from dataclasses import replace

import torch
from gpu_timing import limits_parser, microseconds, print_header, print_row, require_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fp8.numbers.hardware import hardware_of
from fp8.ops.attention import attend
from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8.ops.attention.parts import Readers

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# Sequences, tokens in each, and how many of those are new.
CASES = ((32, 1152, 1), (256, 1152, 1), (32, 8320, 1), (8, 1024, 1024), (1, 8192, 8192))


def time_ours(sequences: int, tokens: int, new: int, fp8: bool, device: torch.device) -> float:
    pages = torch.randperm(sequences * -(-tokens // PAGE_SIZE)).view(sequences, -1)
    cache = KvCache.allocate(pages.numel(), KV_HEADS, HEAD_SIZE, torch.bfloat16, device, fp8=fp8)
    cache = replace(cache, fp8_operands=fp8 and hardware_of(device).capability == 90)
    for store, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales)):
        store.copy_(torch.randn(store.shape, dtype=torch.bfloat16, device=device) * (128 if fp8 else 1) / 2)
        if scales is not None:
            scales.fill_(1 / 64)
    spans = [Span(tokens - new, new, array("i", held)) for held in pages.tolist()]
    readers = Readers.of(KV_HEADS, HEAD_SIZE, hardware_of(device))
    tables = attention_tables(spans, Room.fitting([new] * sequences), readers, None)
    batch = AttentionBatch(spans, None, **upload(tables, device))
    queries = torch.randn(sequences * new, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    return microseconds(lambda: attend(queries, cache, batch, None))


def time_torch(sequences: int, tokens: int, new: int, backend: SDPBackend, device: torch.device) -> float:
    queries = torch.randn(sequences, HEADS, new, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    keys, values = torch.randn(2, sequences, KV_HEADS, tokens, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    with sdpa_kernel(backend):
        return microseconds(
            lambda: scaled_dot_product_attention(queries, keys, values, is_causal=new > 1, enable_gqa=True)
        )


def main() -> None:
    args = limits_parser(__doc__).parse_args()
    device = require_gpu()
    print_header(["Case", "FP8 cache", "16-bit cache", "torch flash", "cuDNN", "Limit"])
    for sequences, tokens, new in CASES:
        ours = [time_ours(sequences, tokens, new, fp8, device) for fp8 in (True, False)]
        peers = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
        theirs = [time_torch(sequences, tokens, new, backend, device) for backend in peers]
        read = sequences * tokens * 2 * KV_HEADS * HEAD_SIZE
        operations = sequences * new * (tokens - new / 2) * 4 * HEADS * HEAD_SIZE
        limit = max(read / args.bandwidth, operations / args.tflops) / 1e6
        print_row([f"{'decode' if new == 1 else 'prefill'}, {sequences} x {tokens}", *ours, *theirs, limit])


if __name__ == "__main__":
    main()
