"""e4m3fn's values in float32 arithmetic, for searches that round often. A CPU casts to FP8 many times slower."""

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3, largest

_EXPONENT_BITS = 0x7F800000
_MANTISSA = 3
# A float32 of this many steps has one step as its last bit, so adding it rounds a value.
_CARRIER = 1.5 * 2**23


def code_step(x: Tensor) -> Tensor:
    """The distance between the two codes around float32 `x`."""
    power_of_two = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power_of_two.clamp_(min=torch.finfo(E4M3).smallest_normal).mul_(2**-_MANTISSA)


def nearest_code_value(x: Tensor) -> Tensor:
    """What float32 `x` is once it is rounded."""
    x = x.clamp(-largest(E4M3), largest(E4M3))
    carrier = code_step(x).mul_(_CARRIER)
    return x.add_(carrier).sub_(carrier)
