"""How a layer wants its input quantized, so that whichever operation makes that input can do it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.numbers.quantize import quantize_unchecked, scale_from_absmax
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor

Activations = ScaledTensor | Tensor


class KeptInput(ScaledTensor):
    """A rounded input that still has the values that it was rounded from."""

    __slots__ = ("unrounded",)
    unrounded: Tensor

    @classmethod
    def of(cls, rounded: ScaledTensor, unrounded: Tensor) -> "KeptInput":
        kept = cls._unchecked(rounded.data, rounded.scale, rounded.block_shape)
        object.__setattr__(kept, "unrounded", unrounded)
        return kept


@dataclass(frozen=True, slots=True, eq=False)
class Rounding:
    granularity: Granularity
    dtype: torch.dtype
    limit: float  # The largest code to use.
    scale: Tensor | None = None  # Given scales, which fit the granularity. None computes them from each input.
    upper_bound: float | None = None
    power_of_two: bool = False
    kept_as: torch.dtype | None = None  # If given, the result is a `KeptInput` with unrounded values of this type.

    def scale_for(self, absmax: Tensor) -> Tensor:
        """The scales that `apply` would compute for values with these float32 maxima."""
        return scale_from_absmax(absmax, self.upper_bound, self.power_of_two, self.limit)

    def apply(self, x: Tensor) -> ScaledTensor:
        rounded = quantize_unchecked(
            x, self.scale, self.upper_bound, self.granularity, self.power_of_two, self.dtype, self.limit
        )
        return rounded if self.kept_as is None else KeptInput.of(rounded, x.to(self.kept_as))


def as_input(values: Tensor, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    """float32 `values` in the form that a product wants: rounded to FP8, or else cast to `dtype`."""
    return values.to(dtype) if rounding is None else rounding.apply(values)


def without_kept(x: Activations) -> Activations:
    """A product makes way for the other reader of a `KeptInput`. This is for one that is to run alone."""
    return ScaledTensor._unchecked(x.data, x.scale, x.block_shape) if isinstance(x, KeptInput) else x


def real_values(x: Activations) -> Tensor:
    return x.dequantize() if isinstance(x, ScaledTensor) else x
