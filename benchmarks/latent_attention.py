"""Microseconds for one layer of DeepSeek-V3's latent attention on one of eight ranks, which has 16 heads.

"Reading" is the part of decoding that goes through the cache. "All" adds the products before and after it.
The sparse cases have DeepSeek-V3.2's indexer, whose time is given apart.
"""

from array import array
from typing import NamedTuple

import torch
from gpu_timing import limits_parser, microseconds, print_header, print_row, require_gpu

from fp8 import fp8_quantize
from fp8.numbers.product import Product
from fp8.ops import latent
from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.attention.parts import Readers
from fp8.ops.latent.absorb_kernel import absorb
from fp8.ops.latent.cache import LatentCache, LatentSizes
from fp8.ops.latent.decode_kernel import mean_latents
from fp8.ops.latent.weights import Heads, IndexHeads, table_heads
from fp8.ops.rope import Pairing, Rotary

HEADS, HEAD_SIZE, INDEX_HEADS, KEPT = 16, 128, 64, 2048
SIZES = LatentSizes(latent=512, rotated=64, index_key=128)
# Sequences, tokens in each, and how many of those are new.
CASES = ((1, 4096, 1), (64, 4096, 1), (256, 1152, 1), (8, 32768, 1), (1, 8192, 8192))


class Layer(NamedTuple):
    queries: Product
    heads: Heads
    cache: LatentCache
    batch: AttentionBatch


def random_layer(sequences: int, tokens: int, new: int, fp8: bool, device: torch.device) -> Layer:
    pages = torch.randperm(sequences * -(-tokens // PAGE_SIZE)).view(sequences, -1)
    cache = LatentCache.allocate(pages.numel(), SIZES, torch.bfloat16, device, fp8=fp8)
    for data, scales in filter(None, (cache.latents, cache.rotated, cache.index_keys)):
        data.copy_(torch.randn(data.shape, dtype=torch.bfloat16, device=device) * (1 if scales is None else 64))
        if scales is not None:
            scales.fill_(1 / 64)
    spans = [Span(tokens - new, new, array("i", held)) for held in pages.tolist()]
    tables = attention_tables(spans, Room.fitting([new] * sequences), Readers(table_heads(HEADS)), None)
    weight = torch.randn(HEADS * 2 * HEAD_SIZE, SIZES.latent, device=device) / SIZES.latent**0.5
    rotary = Rotary(torch.rand(tokens, SIZES.rotated, device=device), None, Pairing.NEIGHBOURS)
    heads = Heads(HEADS, HEAD_SIZE, HEAD_SIZE, fp8_quantize(weight, granularity=(128, 128)), rotary, 0.1)
    width = HEADS * (HEAD_SIZE + SIZES.rotated) + INDEX_HEADS * SIZES.index_key
    queries = random_product(sequences * new, width, device)
    return Layer(queries, heads, cache, AttentionBatch(spans, None, **upload(tables, device)))


def random_product(rows: int, cols: int, device: torch.device) -> Product:
    return Product(torch.randn(1, rows, cols, dtype=torch.bfloat16, device=device))


def time_reading(layer: Layer) -> float:
    queries = absorb(layer.queries, layer.batch.decode_rows, layer.heads, layer.cache, layer.batch)
    return microseconds(lambda: mean_latents(*queries, layer.cache, layer.batch, None))


def time_dense(layer: Layer) -> float:
    return microseconds(lambda: latent.attend(*layer, None, None))


def time_sparse(layer: Layer) -> tuple[float, float]:
    """The indexer, and attention to what it selects."""
    rows, device = layer.queries.shape[0], layer.queries.parts.device
    gains = torch.ones(SIZES.index_key, device=device)
    heads = IndexHeads(INDEX_HEADS, KEPT, gains, gains * 0, 1e-6, layer.heads.rotary)
    products = random_product(rows, sum(SIZES), device), layer.queries, random_product(rows, INDEX_HEADS, device)
    selection = latent.select(*products, heads, layer.cache, layer.batch)
    selecting = microseconds(lambda: latent.select(*products, heads, layer.cache, layer.batch))
    return selecting, microseconds(lambda: latent.attend(*layer, selection, None))


def main() -> None:
    parser = limits_parser(__doc__)
    parser.add_argument("--case", type=int, nargs=3, action="append", metavar=("SEQUENCES", "TOKENS", "NEW"))
    parser.add_argument("--skip-sparse", action="store_true")
    args = parser.parse_args()
    device = require_gpu()
    print_header(["Case", "Cache", "Reading", "Share of the bandwidth", "All", "Indexer", "All, sparse"])
    for sequences, tokens, new in args.case or CASES:
        for fp8 in (True, False):
            layer = random_layer(sequences, tokens, new, fp8, device)
            reading: list[object] = ["-", "-"]
            if new == 1:
                stores = (*layer.cache.latents, layer.cache.rotated.data)
                limit = sum(store.nbytes for store in stores if store is not None) / args.bandwidth / 1e6
                reading = [taken := time_reading(layer), f"{limit / taken:.0%}"]
            case = f"{'decode' if new == 1 else 'prefill'}, {sequences} x {tokens}"
            sparse = ("-", "-") if args.skip_sparse else time_sparse(layer)
            print_row([case, "FP8" if fp8 else "16-bit", *reading, time_dense(layer), *sparse])


if __name__ == "__main__":
    main()
