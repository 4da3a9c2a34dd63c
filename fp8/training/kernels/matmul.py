"""A linear layer's products, through cuBLAS or hipBLASLt, always with sums promoted to float32."""

import torch
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.rows import finish
from fp8.numbers.product import Product
from fp8.numbers.scaled_tensor import ScaledTensor

# Scaling afterwards costs a launch and a pass over the result, whatever the number of terms in a sum.
LONG_SUM, LARGE_RESULT = 8192, 4096 * 4096


def matmul(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    if a.scale.numel() == b.scale.numel() == 1:
        return _scaled_mm(a, b, a.scale, b.scale, dtype, bias)
    long = a.data.shape[1] >= LONG_SUM
    if _cublas_scales_rows(a.data.device):
        afterwards = long and dtype == torch.float32 and len(a.data) * len(b.data) >= LARGE_RESULT
    else:  # torch's own kernel then does. It is slow on long sums, and sure to have only bfloat16 results.
        afterwards = long or dtype != torch.bfloat16
    return (scaled_afterwards if afterwards else scaled_within)(a, b, dtype, bias)


def scaled_within(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return _scaled_mm(a, b, _row_scales(a), _row_scales(b).view(1, -1), dtype, bias)


def scaled_afterwards(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    one = a.scale.new_ones(1, 1)
    # Sums that still lack a scale overflow float16.
    sums = _scaled_mm(a, b, one, one, dtype if dtype == torch.bfloat16 else torch.float32)
    return finish(Product(sums[None], _row_scales(a), _row_scales(b), bias), dtype)


def _cublas_scales_rows(device: torch.device) -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return hardware_of(device).capability == 90 and cuda >= (12, 9)


def _row_scales(x: ScaledTensor) -> Tensor:
    return x.scale.expand(len(x.data), 1).contiguous()


def _scaled_mm(
    a: ScaledTensor, b: ScaledTensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    if bias is not None and dtype == torch.float32:  # The library adds a bias to 16-bit results only.
        return _scaled_mm(a, b, a_scale, b_scale, dtype).add_(bias)
    bias = None if bias is None else bias.to(dtype)
    return torch._scaled_mm(a.data, b.data.T, a_scale, b_scale, bias, out_dtype=dtype, use_fast_accum=False)
