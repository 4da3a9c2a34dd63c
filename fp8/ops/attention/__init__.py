"""Attention over a paged cache."""

from torch import Tensor

from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention import twin
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, rounding: Rounding | None, wanted: Tensor | None = None
) -> Activations:
    """Causal attention over the cache, [rows, heads * size]. If some rows are `wanted`, others may hold anything."""
    if not queries.is_cuda:
        return twin.attend(queries, cache, batch, rounding)
    from fp8.ops.attention import kernel

    return kernel.attend(queries, cache, batch, rounding, wanted)
