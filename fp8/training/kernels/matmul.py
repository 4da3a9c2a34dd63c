"""A linear layer's products, through cuBLAS or hipBLASLt, always with sums promoted to float32."""

import torch
from torch import Tensor

from fp8.kernels.rows import finish
from fp8.product import Product
from fp8.scaled_tensor import ScaledTensor

# The row-wise kernel's extra time grows with the number of terms in a sum, and that of scaling afterwards does not.
SCALE_AFTERWARDS_FROM = 8192


def matmul(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    if a.scale.numel() == b.scale.numel() == 1:
        if bias is not None and dtype == torch.float32:  # The library adds a bias to 16-bit results only.
            return _scaled_mm(a, b, a.scale, b.scale, dtype).add_(bias)
        return _scaled_mm(a, b, a.scale, b.scale, dtype, bias)
    if dtype == torch.bfloat16 and a.data.shape[1] < SCALE_AFTERWARDS_FROM:
        return scaled_within(a, b, dtype, bias)
    return scaled_afterwards(a, b, dtype, bias)


def scaled_within(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return _scaled_mm(a, b, _row_scales(a), _row_scales(b).view(1, -1), dtype, bias)


def scaled_afterwards(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    one = a.scale.new_ones(1, 1)
    # Sums that still lack a scale overflow float16.
    sums = _scaled_mm(a, b, one, one, dtype if dtype == torch.bfloat16 else torch.float32)
    return finish(Product(sums[None], _row_scales(a), _row_scales(b), bias), dtype)


def _row_scales(x: ScaledTensor) -> Tensor:
    return x.scale.expand(len(x.data), 1).contiguous()


def _scaled_mm(
    a: ScaledTensor, b: ScaledTensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    return torch._scaled_mm(a.data, b.data.T, a_scale, b_scale, bias, out_dtype=dtype, use_fast_accum=False)
