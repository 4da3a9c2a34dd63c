"""Small steps that several training kernels share."""

import triton
import triton.language as tl

from fp8.numbers.kernels.codes import encode


@triton.jit
def raise_to(maxima: tl.tensor, sizes: tl.tensor, mask: tl.tensor = None) -> None:
    # Floats that are not negative are ordered like their bits, and one integer atomic does what takes two for floats.
    tl.atomic_max(maxima.to(tl.pointer_type(tl.int32)), sizes.to(tl.int32, bitcast=True), mask, sem="relaxed")


@triton.jit
def narrow(x: tl.tensor, LIMIT: tl.constexpr, FORMAT: tl.constexpr, AS: tl.constexpr) -> tl.tensor:
    """The codes nearest to `x`, which is scaled already and within `LIMIT`."""
    return encode(x, tl.full((), 1.0, tl.float32), LIMIT, FORMAT, AS) if AS.is_int() else x.to(AS)
