"""Both products of a stack of gated experts, and the activation between them, in two kernels.

Its twin is `ExpertProduct` with `activate`, which also serve few tokens, other scales and other hardware.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.formats import E4M3
from fp8.numbers.hardware import hardware_of
from fp8.numbers.rounding import Activations, Rounding
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.ops.activations import Activation

BLOCK = 128  # Of the scales, and of a tile's pairs, outputs and depth.
# With fewer pairs for each expert, smaller tiles read the weights faster. Measured with benchmarks/experts.py.
LEAST_MEAN_PAIRS = 32


class FusedExperts(NamedTuple):
    gate_up: ScaledTensor
    down: ScaledTensor
    activation: Activation
    rounding: Rounding  # Of the second product's input.
    dtype: torch.dtype
    least_mean_pairs: int = LEAST_MEAN_PAIRS

    def suits(self, x: Activations, routing: Routing) -> bool:
        experts = self.down.data.shape[0] // x.data.shape[1]
        pairs = routing.experts.numel()
        # The kernel's offsets into its input have 32 bits.
        return pairs >= self.least_mean_pairs * experts and max(x.data.numel(), pairs * self.down.data.shape[1]) < 2**31

    def __call__(self, x: Activations, routing: Routing) -> Tensor:
        """[choices, tokens, hidden], weighted."""
        from fp8.ops.experts.hopper_kernel import through_experts  # A CPU build of torch brings no Triton.

        return through_experts(x, routing, self)


def fuse_experts(
    weights: tuple[ScaledTensor | Tensor, ScaledTensor | Tensor],
    roundings: tuple[Rounding | None, Rounding | None],
    activation: Activation,
    dtype: torch.dtype,
) -> FusedExperts | None:
    """None unless the kernels can run these."""
    (gate_up, down), (first, second) = weights, roundings
    if not (isinstance(gate_up, ScaledTensor) and isinstance(down, ScaledTensor) and first and second):
        return None
    fits = (
        hardware_of(down.data.device).capability == 90
        and activation.gated
        and gate_up.block_shape == down.block_shape == (BLOCK, BLOCK)
        and first.granularity == second.granularity == (1, BLOCK)
        and gate_up.data.dtype == down.data.dtype == first.dtype == second.dtype == E4M3
        and gate_up.data.shape[1] % (2 * BLOCK) == down.data.shape[1] % BLOCK == 0
    )
    return FusedExperts(gate_up, down, activation, second, dtype) if fits else None
