"""Weight scales chosen for the least squared error, where `fp8_quantize` would take absmax / largest.

Doubling a scale only shifts the codes' exponents, so one octave above absmax / largest holds every choice that clips
nothing. Within it, a value's relative error depends on two mantissas alone: its own and the scale's. A histogram of a
row's energy by mantissa, times a table of those errors, therefore rates every scale in one pass over the weights.
The table leaves out underflow, which reaches only values 14,000 times smaller than their row's largest.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fp8.numbers.formats import E4M3, largest
from fp8.numbers.grid import nearest_code_value
from fp8.numbers.quantize import SMALLEST_ABSMAX, fp8_quantize
from fp8.numbers.scaled_tensor import BlockShape, Granularity, ScaledTensor, checked_block_shape

_FLOAT32_MANTISSA = 23
# Other loaders cast scales to the model's dtype, so the candidates are the numbers that bfloat16 holds.
_SCALE_MANTISSA = 7
# Exact for float16. Of a float32 weight, the later bits move the error very little.
_LONGEST_MANTISSA = 10
# Keeps a CPU's temporaries in its cache, and gives a GPU enough work for each launch.
_CPU_BAND, _GPU_BAND = 1 << 18, 1 << 24


def quantize_searching(weight: Tensor, granularity: Granularity, importance: Tensor | None = None) -> ScaledTensor:
    """Quantize a finite `weight` [rows, cols] to e4m3fn, with the best bfloat16 scale for each row or block.

    A squared error in each column counts `importance` [cols] times.
    """
    if weight.ndim != 2 or not weight.numel():
        raise ValueError(f"The scale search takes a matrix, but the weight is {list(weight.shape)}. Reshape it.")
    rows, cols = weight.shape
    named = {"tensor": (rows, cols), "row": (1, cols)}
    block = named.get(granularity) if isinstance(granularity, str) else None
    block = block or checked_block_shape(granularity)
    errors = _relative_errors(_SCALE_MANTISSA if weight.dtype == torch.bfloat16 else _LONGEST_MANTISSA, weight.device)
    band_size = _CPU_BAND if weight.device.type == "cpu" else _GPU_BAND
    band_rows = max(band_size // (cols * block[0]), 1) * block[0]
    codes, scales = torch.empty(weight.shape, dtype=E4M3, device=weight.device), []
    for band, band_codes in zip(weight.detach().split(band_rows), codes.split(band_rows), strict=True):
        values = band.float()
        tiles = _tiles(values, block)
        counts = None if importance is None else _tiles(importance.expand_as(values), block).flatten(0, 1)
        scales.append(_best_scales(tiles.flatten(0, 1), counts, errors).view(tiles.shape[:2]))
        band_codes.copy_(fp8_quantize(values, scales[-1], granularity=granularity).data)
    return ScaledTensor(codes, torch.cat(scales), None if isinstance(granularity, str) else block)


def search_input_scale(inputs: Tensor, importance: Tensor, lowest: Tensor) -> Tensor:
    """The best of the 128 bfloat16 scales from `lowest` up, for all of the finite `inputs` [tokens, cols].

    Here underflow matters, since a few tokens are thousands of times larger than the rest. So the histogram is of whole
    magnitudes, and each token's error counts against that token's own size.
    """
    dropped = _FLOAT32_MANTISSA - _LONGEST_MANTISSA
    histogram = inputs.new_zeros(1 << (31 - dropped), dtype=torch.float32)
    for band in inputs.split(max((_CPU_BAND if inputs.is_cpu else _GPU_BAND) // inputs.shape[1], 1)):
        magnitudes = band.float().abs()
        energy = normalize(magnitudes, dim=1).square_().mul_(importance)
        histogram.scatter_add_(0, (magnitudes.view(torch.int32) >> dropped).flatten().long(), energy.flatten())
    bins = histogram.nonzero()[:, 0]
    values = (bins.int() << dropped).view(torch.float32).clamp_(min=torch.finfo(torch.float32).tiny)
    steps = torch.arange(1 << _SCALE_MANTISSA, device=inputs.device).int() << (_FLOAT32_MANTISSA - _SCALE_MANTISSA)
    scales = (lowest.to(inputs.device).view(torch.int32) + steps).view(torch.float32)[:, None]
    errors = (nearest_code_value(values / scales) * scales / values - 1).square_()
    return scales[(errors @ histogram[bins]).argmin(), 0]


def covering_scale(absmax: Tensor) -> Tensor:
    """The smallest bfloat16 number, as float32, under which e4m3fn reaches `absmax`."""
    dropped = (1 << (_FLOAT32_MANTISSA - _SCALE_MANTISSA)) - 1
    exact = absmax.float().clamp(min=SMALLEST_ABSMAX) / absmax.new_full((), largest(E4M3), dtype=torch.float32)
    return ((exact.view(torch.int32) + dropped) & ~dropped).view(torch.float32)


def _relative_errors(mantissa_bits: int, device: torch.device) -> Tensor:
    """Squared, as [a value's mantissa, a scale's mantissa]."""
    values = 1 + torch.arange(1 << mantissa_bits, device=device) / (1 << mantissa_bits)
    scales = 1 + torch.arange(1 << _SCALE_MANTISSA, device=device) / (1 << _SCALE_MANTISSA)
    ratios = values[:, None] / scales
    return (fp8_quantize(ratios, 1.0).dequantize() / ratios - 1).square()


def _tiles(values: Tensor, block: BlockShape) -> Tensor:
    """[grid rows, grid columns, a block's values], with ragged blocks filled up with zeros."""
    rows, cols = values.shape
    height, width = min(block[0], rows), min(block[1], cols)
    if rows % height or cols % width:
        values = pad(values, (0, -cols % width, 0, -rows % height))
    return values.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2).flatten(2)


def _best_scales(groups: Tensor, importance: Tensor | None, errors: Tensor) -> Tensor:
    bins = len(errors)
    lowest = covering_scale(groups.abs().amax(1))
    mantissas = (groups.view(torch.int32) >> (_FLOAT32_MANTISSA - bins.bit_length() + 1)) & (bins - 1)
    # In units of the scale, where squares neither overflow nor vanish.
    energy = (groups / lowest[:, None]).square_()
    if importance is not None:
        energy *= importance
    histogram = groups.new_zeros(len(groups), bins).scatter_add_(1, mantissas.long(), energy)
    best = (histogram @ errors).argmin(1).int() << (_FLOAT32_MANTISSA - _SCALE_MANTISSA)
    # Positive floats count up as their bits do: step from the lowest scale to the next with the best mantissa.
    start = lowest.view(torch.int32)
    return (start + (best - start) % (1 << _FLOAT32_MANTISSA)).view(torch.float32)
