"""RMS norms."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.quantize import constant
from fp8.numbers.rounding import Activations, Rounding, as_input, real_values


class Norm(NamedTuple):
    """An RMS norm over the last axis."""

    weight: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        values = x.float()
        mean_square = (values * values).sum(-1, keepdim=True).div_(constant(x.shape[-1]))
        return (values * mean_square.add_(constant(self.eps)).rsqrt_()).mul_(self.weight)


def add_norm(residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None) -> Activations:
    """Add `update` to `residual` [rows, hidden] in place, and normalize the sum."""
    if not residual.is_cuda:
        return add_norm_torch(residual, update, norm, rounding)
    from fp8.ops.norms import kernel

    return kernel.add_norm(residual, update, norm, rounding)


def add_norm_torch(residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None) -> Activations:
    if update is not None:
        residual += update.finish(torch.float32)
    return as_input(norm.apply(residual), residual.dtype, rounding)


def add_norm_twice(
    residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None
) -> tuple[Tensor, Activations]:
    """The same for an input that two products read: as it is, and rounded."""
    if not residual.is_cuda:
        plain = real_values(add_norm_torch(residual, update, norm, None))
        return plain, as_input(plain, plain.dtype, rounding)
    from fp8.ops.norms import kernel

    return kernel.add_norm_twice(residual, update, norm, rounding)
