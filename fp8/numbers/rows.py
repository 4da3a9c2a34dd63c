"""The two ends of a product, where no fused operation does them: rounding its input, and finishing its result."""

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


def finish(product: Product, dtype: torch.dtype) -> Tensor:
    if not product.parts.is_cuda:
        return product.finish(dtype)
    from fp8.numbers.kernels import rows

    return rows.finish(product, dtype)
