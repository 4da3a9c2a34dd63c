"""Recurrent layers: a short convolution, then for each head a matrix that is decayed, written to and read.

The gated delta net writes a value less what its key already finds. Mamba-2 writes the value times its time step, and
calls the queries, keys and values C, B and x. Both have the same state, and share their kernels.
"""

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.norms import Norm
from fp8.ops.recurrent import twin
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache
from fp8.ops.recurrent.weights import RecurrentWeights


def recur(
    qkvz: Product,
    steps: Product,
    weights: RecurrentWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    """Advance each span's state, and return what its tokens read, normalized and gated: [rows, heads * value size].

    The delta net normalizes each head and then gates. Mamba-2 gates, and then normalizes each key head's value heads.
    """
    if not qkvz.parts.is_cuda:
        return twin.recur(qkvz, steps, weights, norm, cache, batch, rounding)
    from fp8.ops.recurrent import kernel

    return kernel.recur(qkvz, steps, weights, norm, cache, batch, rounding)
