"""A random layer of latent attention, and its formulas in float64. Those expand every key and value."""

from typing import NamedTuple

import torch

from fp8 import fp8_quantize
from fp8.numbers.product import Product
from fp8.ops.attention.batch import Span
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.latent.cache import LatentCache, LatentSizes
from fp8.ops.latent.weights import Heads, IndexHeads, table_heads
from fp8.ops.norms import Norm
from fp8.ops.rope import Pairing
from numerics import KERNEL_DTYPE, randn, real_values
from paged import batch_of, random_rotary, scattered_spans


class Sizes(NamedTuple):
    heads: int = 3
    key: int = 24
    value: int = 16
    latent: int = 64
    rotated: int = 16
    query_latent: int = 48
    index_heads: int = 5
    index_key: int = 32
    kept: int = 20


DEEPSEEK = Sizes(16, 128, 128, 512, 64, 1536, 64, 128, 2048)
GLM = Sizes(8, 192, 256, 512, 64, 2048, 32, 128, 2048)
MISTRAL = Sizes(32, 64, 128, 256, 64, 1024, index_key=64)  # It has no indexer. RoPE must fit in a made-up one's key.


class Layer:
    """With a cache of kind "16-bit", "stored" or "per-token". It holds the contexts of `shapes`, and NaN elsewhere."""

    def __init__(self, sizes, kind, shapes, device, *, padding=0, scales=(16, 32), halves=False, dtype=KERNEL_DTYPE):
        self.sizes, self.device, self.dtype = sizes, device, dtype
        self.spans, pages = scattered_spans(shapes)
        self.batch = batch_of(self.spans, table_heads(sizes.heads), device, padding)
        self.real = self.batch.slots >= 0
        stored = torch.tensor([0.02], device=device) if kind == "stored" else None
        held = LatentSizes(sizes.latent, sizes.rotated, sizes.index_key)
        self.cache = LatentCache.allocate(pages, held, dtype, device, fp8=kind != "16-bit", stored_scale=stored)
        for tensor in self.cache.tensors():
            tensor.view(torch.uint8).fill_(0xFF)
        for seed, span in enumerate(self.spans):
            for store in (self.cache.latents, self.cache.rotated, self.cache.index_keys):
                _fill(store, slots_of(span), seed)

        rotary = random_rotary(max(map(sum, shapes)), sizes.rotated, device, query_gains=halves)
        pairings = [Pairing.NEIGHBOURS, Pairing.HALVES][:: -1 if halves else 1]
        rows = sizes.heads * (sizes.key + sizes.value)
        weight = (randn(rows, sizes.latent) * (randn(rows, 1, seed=1) / 3).exp() / sizes.latent**0.5).to(device)
        expansion = fp8_quantize(weight, granularity=scales) if scales else weight.to(dtype)
        own = rotary._replace(pairing=pairings[0])
        self.heads = Heads(sizes.heads, sizes.key, sizes.value, expansion, own, (sizes.key + sizes.rotated) ** -0.5)
        gains, biases = (randn(2, sizes.index_key) / 4).to(device)
        turning = rotary._replace(pairing=pairings[1])
        self.index = IndexHeads(sizes.index_heads, sizes.kept, 1 + gains, biases.clone(), 1e-6, turning)
        self.norms = tuple(Norm((1 + randn(n) / 4).to(device), 1e-6) for n in (sizes.query_latent, sizes.latent))

        self.down = self._product(sizes.query_latent + sizes.index_key + sizes.latent + sizes.rotated)
        self.queries = self._product(sizes.heads * (sizes.key + sizes.rotated) + sizes.index_heads * sizes.index_key)
        self.weights = self._product(sizes.index_heads)

    def _product(self, cols):
        """In two parts and with scales, and NaN in the padding."""
        rows = len(self.real)
        parts = randn(2, rows, cols, seed=cols).to(self.device, self.dtype)
        parts[:, ~self.real] = torch.nan
        return Product(parts, *((0.8 + randn(n, 1, seed=n) / 8).to(self.device) for n in (rows, cols)))

    def exact(self, product):
        return (product.parts.double().sum(0) * product.row_scale * product.column_scale.T)[self.real].cpu()

    def turned(self, vectors, rotary):
        """[rows, heads, size], of which the first features are taken as complex numbers."""
        factors = torch.complex(*rotary.table[self.batch.positions[self.real]].double().cpu().chunk(2, 1))[:, None]
        pairs = torch.arange(self.sizes.rotated).view(2, -1)
        pairs = pairs if rotary.pairing == Pairing.HALVES else pairs.view(-1, 2).T
        numbers = torch.complex(vectors[..., pairs[0]], vectors[..., pairs[1]]) * factors
        return vectors.index_copy(-1, pairs.flatten(), torch.cat((numbers.real, numbers.imag), -1))

    def rows(self):
        """For each row that is not padding, its sequence's slots and its position."""
        return [(slots_of(span), span.start + offset) for span in self.spans for offset in range(span.length)]

    def exact_index_scores(self):
        """For each row, of the tokens that it sees."""
        size, count = self.sizes.index_key, self.sizes.index_heads
        queries = self.turned(
            self.exact(self.queries)[:, -count * size :].unflatten(1, (count, size)), self.index.rotary
        )
        return [
            (held(self.cache.index_keys, slots[: position + 1]) @ query.T).relu() @ weights
            for (slots, position), query, weights in zip(self.rows(), queries, self.exact(self.weights), strict=True)
        ]

    def exact_attention(self, selection=None):
        sizes, heads = self.sizes, self.heads
        queries = self.exact(self.queries)[:, : sizes.heads * (sizes.key + sizes.rotated)].unflatten(
            1, (sizes.heads, -1)
        )
        queries = torch.cat((queries[..., : sizes.key], self.turned(queries[..., sizes.key :], heads.rotary)), 2)
        weight = (heads.expansion.double() if torch.is_tensor(heads.expansion) else real_values(heads.expansion)).cpu()
        results = []
        for span in self.spans:
            slots = slots_of(span)
            expanded = (held(self.cache.latents, slots) @ weight.T).unflatten(1, (sizes.heads, -1))
            shared = held(self.cache.rotated, slots)[:, None].expand(-1, sizes.heads, -1)
            keys, values = torch.cat((expanded[..., : sizes.key], shared), 2), expanded[..., sizes.key :]
            for position in range(span.start, span.start + span.length):
                row, seen = len(results), torch.arange(len(slots)) <= position
                if selection is not None:
                    seen &= torch.isin(slots, selection[row, : position + 1].cpu())
                gain = 1.0 if heads.rotary.query_gains is None else heads.rotary.query_gains[position].item()
                scores = (keys[seen] * queries[row]).sum(2) * gain * heads.score_scale
                results.append((scores.softmax(0)[..., None] * values[seen]).sum(0).flatten())
        return torch.stack(results)


def slots_of(span: Span):
    places = torch.arange(span.start + span.length)
    return torch.tensor(span.pages)[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE


def held(store, slots):
    rows = store.data.view(torch.uint8)[slots].view(store.data.dtype).double()
    return (rows if store.scales is None else rows * store.scales[slots, None]).cpu()


def _fill(store, slots, seed):
    values = (randn(len(slots), store.size, seed=seed) * (randn(len(slots), 1, seed=seed + 1) / 3).exp()).to(
        store.data.device
    )
    if store.scales is not None:
        values, scales = fp8_quantize(values, granularity="row")
        store.scales[slots] = scales[:, 0]
    store.data.view(torch.uint8)[slots] = values.to(store.data.dtype).view(torch.uint8)
