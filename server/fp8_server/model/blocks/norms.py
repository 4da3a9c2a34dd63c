"""Norms."""

from dataclasses import dataclass

from fp8.ops.norms import Norm
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.weights import Parameter


@dataclass(frozen=True, slots=True)
class RmsNorm:
    """A kind of norm. Its owner gives each use a name."""

    eps: float

    def parameter(self, module: str, size: int) -> Parameter:
        return Parameter(f"{module}.weight", (size,))

    def build(self, module: str, builder: Builder) -> Norm:
        return Norm(builder.tensor(f"{module}.weight"), self.eps)
