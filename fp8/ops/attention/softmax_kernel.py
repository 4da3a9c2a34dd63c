"""The arithmetic that both decode kernels share. `AXIS` is the one along which their tensors are summed."""

import triton
import triton.language as tl

from fp8.ops.attention.page_kernel import exponent_of


@triton.jit
def into_float16(query: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes widen fastest to float16. A power of two, the second result, brings a query into its range exactly."""
    _, gain = exponent_of(tl.maximum(tl.max(tl.abs(query.to(tl.float32)), AXIS), 1e-30) * (1.0 / 256.0))
    return (query.to(tl.float32) * gain.expand_dims(AXIS)).to(tl.float16), gain


@triton.jit
def add_exponents(scores: tl.tensor, value_scales: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """A value's scale would underflow a float16 weight, so its exponent joins the score instead."""
    exponents, inverses = exponent_of(value_scales)
    return scores + exponents, (value_scales, inverses)


@triton.jit
def weigh_page(
    scores: tl.tensor, held: tl.tensor, value_scales: tl.tuple, peak: tl.tensor, totals: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step of the online softmax. Returns the page's weights, the decay of earlier sums, the peak and the totals."""
    scores = tl.where(held, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, AXIS))
    weights, decay = tl.exp2(scores - new_peak.expand_dims(AXIS)), tl.exp2(peak - new_peak).expand_dims(AXIS)
    if value_scales is None:
        totals = totals * decay + weights
    else:
        scales, inverses = value_scales  # As `add_exponents` returns them.
        totals, weights = totals * decay + weights * inverses, weights * (scales * inverses)
    return weights, decay, new_peak, totals
