"""Latent attention for a step that may hold both single tokens and prompt chunks."""

import torch
from torch import Tensor

from fp8.numbers.kernels.rows import quantize
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.latent.absorb_kernel import absorb, expand_means
from fp8.ops.latent.append_kernel import append
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.decode_kernel import mean_latents
from fp8.ops.latent.index_kernel import select
from fp8.ops.latent.prefill_kernel import attend_chunks
from fp8.ops.latent.weights import Heads

__all__ = ["append", "attend", "select"]


def attend(
    queries: Product,
    heads: Heads,
    cache: LatentCache,
    batch: AttentionBatch,
    selection: Tensor | None,
    rounding: Rounding | None,
) -> Activations:
    rows = queries.shape[0]
    out = torch.empty((rows, heads.count * heads.value_size), dtype=cache.dtype, device=queries.parts.device)
    # With a selection each row has its own keys, so none would share an expanded one.
    absorbed_rows = batch.decode_rows if selection is None else rows
    if absorbed_rows:
        means = mean_latents(*absorb(queries, absorbed_rows, heads, cache, batch), cache, batch, selection)
        expand_means(means, heads, out)
    if rows > absorbed_rows:
        attend_chunks(queries, heads, cache, batch, out)
    return quantize(out, rounding)
