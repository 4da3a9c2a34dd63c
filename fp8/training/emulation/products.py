"""The casts and products of a linear layer."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8.numbers.formats import largest, widen
from fp8.numbers.quantize import quantize_unchecked, scale_from_absmax
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor

ALIGNMENT = 16  # The libraries' FP8 products take rows of a multiple of so many codes.


def absmax(x: Tensor, per_axis: bool, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The maxima of the rows of `x * factors` [rows, 1] and of the columns of `x` [cols, 1], or twice that of all."""
    sizes = x.abs().float()
    if not per_axis:
        whole = sizes.amax().view(1, 1)
        return whole, whole
    return (sizes if factors is None else sizes * factors).amax(1, keepdim=True), sizes.amax(0)[:, None]


def cast(
    x: Tensor,
    dtype: torch.dtype,
    row_absmax: Tensor | None,
    column_absmax: Tensor | None,
    factors: Tensor | None = None,
    seen: Tensor | None = None,
) -> tuple[ScaledTensor | None, ScaledTensor | None]:
    """`x * factors` and `x.T` in FP8, each if its maxima are given. `seen` is raised to the absmax of `x`.

    The rows of `x.T` are padded with zeros to a multiple of `ALIGNMENT`.
    """
    if seen is not None:
        seen.copy_(torch.maximum(seen, x.abs().amax()))
    plain = transposed = None
    if row_absmax is not None:
        plain = _rounded(x if factors is None else x.float() * factors, row_absmax, dtype)
    if column_absmax is not None:
        transposed = _rounded(pad(x.T, (0, -len(x) % ALIGNMENT)).contiguous(), column_absmax, dtype)
    return plain, transposed


def transpose(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8).T.contiguous().view(codes.dtype)


def matmul(a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias`, summed in float32. Each operand has one scale, or one for each row."""
    with torch.autocast(a.data.device.type, enabled=False):
        values = (widen(a.data, torch.float32) @ widen(b.data, torch.float32).T).mul_(a.scale).mul_(b.scale.T)
    return (values if bias is None else values.add_(bias)).to(dtype)


def _rounded(x: Tensor, maxima: Tensor, dtype: torch.dtype) -> ScaledTensor:
    scale = scale_from_absmax(maxima, None, False, largest(dtype))
    granularity: Granularity = "tensor" if scale.numel() == 1 else "row"
    return quantize_unchecked(x, scale, None, granularity, False, dtype, largest(dtype))
