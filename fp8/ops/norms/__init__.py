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


class NormedUpdate(NamedTuple):
    """A block's result that is normalized before it joins the residual."""

    product: Product
    norm: Norm
    gain: Tensor | None = None  # [1]. It multiplies the residual once the update has joined it.

    def rows(self, indices: Tensor) -> "NormedUpdate":
        return self._replace(product=self.product.rows(indices))


Update = Product | NormedUpdate


def add_norm(residual: Tensor, update: Update | None, norm: Norm | None, rounding: Rounding | None) -> Activations:
    """Add `update` to `residual` [rows, hidden] in place, and return the sum, normalized if there is a `norm`."""
    if not residual.is_cuda:
        return add_norm_torch(residual, update, norm, rounding)
    from fp8.ops.norms import kernel

    return kernel.add_norm(residual, update, norm, rounding)


def add_norm_torch(
    residual: Tensor, update: Update | None, norm: Norm | None, rounding: Rounding | None
) -> Activations:
    if isinstance(update, NormedUpdate):
        total = update.norm.apply(update.product.finish(torch.float32)).add_(residual)
        residual.copy_(total if update.gain is None else total.mul_(update.gain))
    elif update is not None:
        residual += update.finish(torch.float32)
    return as_input(norm.apply(residual) if norm else residual.to(torch.float32, copy=True), residual.dtype, rounding)


def add_norm_twice(
    residual: Tensor, update: Update | None, norm: Norm | None, rounding: Rounding | None
) -> tuple[Tensor, Activations]:
    """The same for an input that two products read: as it is, and rounded."""
    if not residual.is_cuda:
        plain = real_values(add_norm_torch(residual, update, norm, None))
        return plain, as_input(plain, plain.dtype, rounding)
    from fp8.ops.norms import kernel

    return kernel.add_norm_twice(residual, update, norm, rounding)


def sum_of_norms(first: Product, second: Product, norms: tuple[Norm, Norm]) -> Product:
    """The results of two blocks that run side by side, each through its own norm."""
    if not first.parts.is_cuda:
        return sum_of_norms_torch(first, second, norms)
    from fp8.ops.norms import kernel

    return kernel.sum_of_norms(first, second, norms)


def sum_of_norms_torch(first: Product, second: Product, norms: tuple[Norm, Norm]) -> Product:
    return Product((norms[0].apply(first.finish(torch.float32)) + norms[1].apply(second.finish(torch.float32)))[None])
