"""The two ends of a product, where no fused operation does them: rounding its input, and finishing its result."""

from dataclasses import replace

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding


def quantize(x: Tensor, rounding: Rounding | None) -> Activations:
    if rounding is None:
        return x
    if not x.is_cuda:
        return rounding.apply(x)
    from fp8.numbers.kernels import rows

    return rows.quantize(x, rounding)


def quantize_by_choice(x: Tensor, rounding: Rounding, choices: Tensor) -> Activations:
    """A row for each of `choices`, rounded with the row of `rounding.scale` that it names. `x` repeats as needed."""
    if not x.is_cuda:
        return quantize_by_choice_torch(x, rounding, choices)
    from fp8.numbers.kernels import rows

    return rows.quantize_by_choice(x, rounding, choices)


def quantize_by_choice_torch(x: Tensor, rounding: Rounding, choices: Tensor) -> Activations:
    assert rounding.scale is not None
    return replace(rounding, scale=rounding.scale[choices]).apply(x.repeat(len(choices) // len(x), 1))


def add(first: Product, second: Product, dtype: torch.dtype) -> Product:
    if not first.parts.is_cuda:
        return Product((first.finish(torch.float32) + second.finish(torch.float32)).to(dtype)[None])
    from fp8.numbers.kernels import rows

    return rows.add(first, second, dtype)


def finish(product: Product, dtype: torch.dtype) -> Tensor:
    if not product.parts.is_cuda:
        return product.finish(dtype)
    from fp8.numbers.kernels import rows

    return rows.finish(product, dtype)
