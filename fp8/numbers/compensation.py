"""Rounds a layer's weights so that they make up for each other's error in its output.

The aim is GPTQ's: for each row `w`, the least `(q - w) H (q - w)`, where H sums the outer products of the layer's
inputs. So is the way: round some weights, and move the others to make up for it. The order differs. GPTQ goes column by
column, which suits a grid with even steps. FP8's steps grow with the value, so here each row rounds its coarsest
weights first, and leaves their error to the fine ones. With an order for each row there is no Cholesky factor to share,
so the moves are steps of ADMM, which cost one matrix product each.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fp8.numbers.grid import code_step, nearest_code_value
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.scale_search import quantize_searching
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor, spread_scale

# A sample shows correlations that other text lacks. It is diluted with this many tokens of white noise for each
# feature, and each feature's own variance is raised by a share, which also keeps H far from singular.
_NOISE_TOKENS_PER_FEATURE = 1.5
_DAMPING = 0.1
_PENALTY = 0.7  # ADMM's rho, where H has a unit diagonal.
# Each pass settles the weights whose step, times its effect on the output, is this far above the row's typical one.
_THRESHOLDS = (4.0, 2.8, 2.0, 1.4, 1.0, 0.6)
# Rows at once. A CPU wants the temporaries in its cache, and a GPU wants few launches.
_CPU_ROWS, _GPU_ROWS = 256, 4096


class Compensation:
    """Quantizes the weights that read `inputs`, a finite sample [tokens, cols]."""

    def __init__(self, inputs: Tensor) -> None:
        tokens, cols = inputs.shape
        self._rows = _CPU_ROWS if inputs.is_cpu else _GPU_ROWS
        moments = inputs.new_zeros((cols, cols), dtype=torch.float32)
        for band in inputs.split(self._rows):
            directions = normalize(band.float(), dim=1)  # Or a few huge tokens would be all that counts.
            moments.addmm_(directions.T, directions)
        energy = moments.diagonal()
        # The median, since a few features of real inputs are thousands of times the rest.
        typical = torch.where(energy > 0, energy, torch.nan).nanquantile(0.5).nan_to_num(1.0)
        spread = (energy + typical * (_NOISE_TOKENS_PER_FEATURE * cols / tokens)).sqrt()
        correlations = moments.div_(spread).div_(spread[:, None])
        correlations.diagonal().fill_(1 + _DAMPING + _PENALTY)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlations))
        # What is left of an error in each column, once the other columns have made up for it.
        self._importance = (1 / inverse.diagonal() - _PENALTY) * (spread.square() / typical)
        # Takes a change of a row to the nearby one that the output notices least.
        self._quieten = inverse.mul_(_PENALTY * spread[:, None]).div_(spread)

    def quantize(self, weight: Tensor, granularity: Granularity) -> ScaledTensor:
        """As `quantize_searching`, with the error measured in the output."""
        plain = quantize_searching(weight, granularity, self._importance)
        scales = spread_scale(plain.scale, weight.shape, plain.block_shape).expand(weight.shape)
        bands = zip(weight.split(self._rows), scales.split(self._rows), strict=True)
        moved = torch.cat([self._moved(band.float(), scale) for band, scale in bands])
        return fp8_quantize(moved, plain.scale, granularity=granularity)

    def _moved(self, weight: Tensor, scale: Tensor) -> Tensor:
        """The values to round in place of `weight`."""
        coarseness = code_step(weight / scale).mul_(scale).mul_(self._importance.sqrt()).log_()
        coarseness = coarseness.sub_(coarseness.mean(1, keepdim=True)).exp_()
        settled = torch.zeros_like(weight, dtype=torch.bool)
        current = wanted = weight
        for threshold in _THRESHOLDS:
            current = torch.where(settled, current, wanted)
            settled = coarseness > threshold
            current = torch.where(settled, nearest_code_value(current / scale).mul_(scale), current)
            owed = wanted - current  # ADMM's dual: how far the settled weights are from where they are wanted.
            wanted = torch.addmm(weight + owed, (current - owed).sub_(weight), self._quieten)
        return torch.where(settled, current, wanted)
