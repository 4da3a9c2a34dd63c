"""The gated delta net: a short convolution, then for each head a matrix that is decayed, corrected and read."""

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.norms import Norm
from fp8.ops.recurrent import twin
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache
from fp8.ops.recurrent.weights import DeltaWeights


def delta_net(
    qkvz: Product,
    steps: Product,
    weights: DeltaWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    """Advance each span's state, and return what its tokens read, normalized and gated: [rows, heads * value size]."""
    if not qkvz.parts.is_cuda:
        return twin.delta_net(qkvz, steps, weights, norm, cache, batch, rounding)
    from fp8.ops.recurrent import kernel

    return kernel.delta_net(qkvz, steps, weights, norm, cache, batch, rounding)
