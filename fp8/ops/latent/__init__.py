"""Latent attention: a token caches one small vector, from which every head's key and value follow.

A layer's first product, `down`, is [the query's latent or the queries | the indexer's key, if any | latent | rotated].
Its second, `queries`, is [the queries | the indexer's queries, if any].
"""

from types import ModuleType

from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.latent import twin
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.weights import Heads, IndexHeads
from fp8.ops.norms import Norm
from fp8.ops.rope import Rotary


def append(
    down: Product,
    norms: tuple[Norm | None, Norm],
    rotary: Rotary,
    cache: LatentCache,
    batch: AttentionBatch,
    rounding: Rounding | None,
) -> Activations | None:
    """Write the tokens to the cache. `norms` are for the query's latent, which is returned, and for the cached one."""
    return _for(down).append(down, norms, rotary, cache, batch, rounding)


def select(
    down: Product, queries: Product, weights: Product, heads: IndexHeads, cache: LatentCache, batch: AttentionBatch
) -> Tensor:
    """Write the indexer's keys to the cache, and return the slots that each row attends to: int32 [rows, kept].

    A token scores the sum over heads of weight * relu(query . key). The best are listed by position, and of equal
    ones the earlier win. A row that sees fewer than `kept` tokens has anything after them.
    """
    return _for(down).select(down, queries, weights, heads, cache, batch)


def attend(
    queries: Product,
    heads: Heads,
    cache: LatentCache,
    batch: AttentionBatch,
    selection: Tensor | None,
    rounding: Rounding | None,
) -> Activations:
    """Causal attention over the cache, or over the `selection` in it: [rows, heads * value size]."""
    return _for(queries).attend(queries, heads, cache, batch, selection, rounding)


def _for(product: Product) -> ModuleType:
    if not product.parts.is_cuda:
        return twin
    from fp8.ops.latent import kernel

    return kernel
