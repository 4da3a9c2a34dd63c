"""Norms."""

from dataclasses import dataclass

import torch

from fp8.ops.norms import Norm
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.weights import Parameter


@dataclass(frozen=True, slots=True)
class RmsNorm:
    """A kind of norm. Its owner gives each use a name."""

    eps: float
    weight_offset: float = 0.0  # It multiplies by this plus the stored weight.
    weighted: bool = True  # Otherwise no weight is stored.

    def parameter(self, module: str, size: int) -> Parameter:
        return Parameter(f"{module}.weight", (size,))

    def build(self, module: str, builder: Builder) -> Norm:
        weight = builder.tensor(f"{module}.weight")
        return Norm(weight.float() + self.weight_offset if self.weight_offset else weight, self.eps)

    def unweighted(self, size: int, builder: Builder) -> Norm:
        return Norm(torch.ones(size, dtype=torch.float32, device=builder.execution.device), self.eps)
