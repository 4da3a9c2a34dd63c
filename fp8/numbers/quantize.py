"""The one definition of FP8 rounding. The fused kernels are tested against it, bit for bit."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8.numbers.formats import E4M3, FP8_DTYPES, largest
from fp8.numbers.scaled_tensor import (
    Granularity,
    ScaledTensor,
    checked_block_shape,
    fit_scale,
    scale_shape,
    spread_scale,
)

# Gives an all-zero row a positive scale, so that its codes are zeros and not NaN.
SMALLEST_ABSMAX = 1e-12


def fp8_quantize(
    x: Tensor,
    scale: Tensor | float | None = None,
    scale_upper_bound: Tensor | float | None = None,
    *,
    granularity: Granularity = "tensor",
    power_of_two: bool = False,
    dtype: torch.dtype = E4M3,
) -> ScaledTensor:
    """Round `x / scale` to the nearest FP8 value, saturating at the format's largest.

    A given `scale` is used and returned as it is; it must fit `granularity`. Otherwise each tensor, row or block
    gets absmax / largest, where `scale_upper_bound` caps the absmax and `power_of_two` rounds the result up.
    """
    if not x.is_floating_point() or x.dtype in FP8_DTYPES:
        raise ValueError(f"fp8_quantize takes 16-, 32- or 64-bit floats, but x is {x.dtype}. Convert it first.")
    if isinstance(scale_upper_bound, int | float) and not scale_upper_bound > 0:
        raise ValueError(f"scale_upper_bound is {scale_upper_bound}. Pass a positive number, or None for no bound.")
    if scale is not None:
        scale = torch.as_tensor(scale if isinstance(scale, Tensor) else float(scale))
        require_usable_scale(scale, "scale")
    return quantize_unchecked(x, scale, scale_upper_bound, granularity, power_of_two, dtype, largest(dtype))


def quantize_unchecked(
    x: Tensor,
    scale: Tensor | None,
    upper_bound: Tensor | float | None,
    granularity: Granularity,
    power_of_two: bool,
    dtype: torch.dtype,
    limit: float,
) -> ScaledTensor:
    """`fp8_quantize` for callers that checked their arguments once, with codes kept within `limit`."""
    values = (x.detach() if x.requires_grad else x).float()
    may_overflow = scale is not None or upper_bound is not None
    if scale is None:
        scale = scale_from_absmax(_absmax(values, granularity), upper_bound, power_of_two, limit)
    else:
        scale = fit_scale(scale, values, granularity)
    block_shape = None if isinstance(granularity, str) else checked_block_shape(granularity)
    ratios = values / spread_scale(scale, x.shape, block_shape)
    if may_overflow:
        ratios.clamp_(-limit, limit)  # A cast would give NaN or infinity, depending on the format and torch's version.
    return ScaledTensor._unchecked(ratios.to(dtype), scale, block_shape)


def scale_from_absmax(absmax: Tensor, upper_bound: Tensor | float | None, power_of_two: bool, limit: float) -> Tensor:
    if upper_bound is not None:
        absmax = absmax.clamp(max=upper_bound.to(absmax) if isinstance(upper_bound, Tensor) else upper_bound)
    # A GPU turns division by a Python number into multiplication by its reciprocal, which rounds differently.
    scale = absmax.clamp(min=SMALLEST_ABSMAX).div_(constant(limit) if absmax.is_cpu else absmax.new_full((), limit))
    return _round_up_to_power_of_two(scale) if power_of_two else scale


@functools.cache
def constant(value: float) -> Tensor:
    """As a float32 operand. A Python number is converted at every use, which triples a small operation's time."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")


def require_usable_scale(scale: Tensor, name: str) -> None:
    """Refuse a scale that values cannot be divided by. One on a GPU is trusted: reading it would stall the stream."""
    if scale.device.type == "cpu" and not ((scale.float() > 0) & (scale.float() < math.inf)).all():
        raise ValueError(f"{name} must be positive and finite. Pass the stored scale, or None to compute one.")


def _absmax(values: Tensor, granularity: Granularity) -> Tensor:
    magnitudes = values.abs()
    if granularity == "row" and values.ndim and values.shape[-1]:
        return magnitudes.amax(-1, keepdim=True)
    shape = scale_shape(values.shape, granularity)
    if values.numel() == 0:
        return values.new_zeros(shape)
    if isinstance(granularity, str):
        return magnitudes.amax().reshape(shape)
    matrix = magnitudes.reshape(-1, values.shape[-1])
    (rows, cols), (grid_rows, grid_cols) = matrix.shape, shape
    block_rows, block_cols = min(granularity[0], rows), min(granularity[1], cols)
    padded = pad(matrix, (0, grid_cols * block_cols - cols, 0, grid_rows * block_rows - rows))
    return padded.reshape(grid_rows, block_rows, grid_cols, block_cols).amax((1, 3))


def _round_up_to_power_of_two(scale: Tensor) -> Tensor:
    # Any mantissa bit carries into the exponent. log2 would misround values just above a power of two.
    rounded = ((scale.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(scale.isfinite(), rounded, scale)
