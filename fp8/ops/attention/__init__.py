"""Attention over a paged cache."""

from torch import Tensor

from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention import twin
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import KvCache


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, rounding: Rounding | None, batch_invariant: bool = False
) -> Activations:
    """Causal attention over the cache, [rows, heads * size].

    Steps with prompts round it to 16 bits before FP8. With `batch_invariant`, all other steps do so too.
    """
    if not queries.is_cuda:
        return twin.attend(queries, cache, batch, rounding)
    from fp8.ops.attention import kernel

    return kernel.attend(queries, cache, batch, rounding, batch_invariant)
