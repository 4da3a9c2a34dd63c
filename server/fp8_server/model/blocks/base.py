"""What every block provides, and what it is given to build its module from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.rope import Rotary
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.blocks.projection import Execution, Projection, build_projection
from fp8_server.model.blocks.rope import Rope, rotary_tables
from fp8_server.model.blocks.state import State, StepState
from fp8_server.model.blocks.weights import LinearGroup, Parameter


class Module(Protocol):
    @property
    def rounding(self) -> Rounding | None:
        """The form in which it wants the normalized residual."""

    def forward(self, x: Activations, step: StepState) -> Product:
        """What is to be added to the residual."""


@dataclass(frozen=True)
class Builder:
    """One layer's loaded weights, under the names that its blocks declared."""

    weights: LoadedWeights
    execution: Execution
    hidden_size: int
    positions: int
    prefix: str = ""  # The layer's name and a dot.
    rotaries: dict[Rope, Rotary] = field(default_factory=dict)  # Shared by all layers.

    def projection(self, group: LinearGroup) -> Projection:
        return build_projection(self.weights.linears[self.prefix + group.name], self.execution, group.role)

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensors[self.prefix + name]

    def rotary(self, rope: Rope) -> Rotary:
        if rope not in self.rotaries:
            self.rotaries[rope] = rotary_tables(rope, self.positions, self.execution.device)
        return self.rotaries[rope]


class Block(ABC):
    """The load plan, `inspect`, sharding, memory sizing, `quantize` and calibration all go by what it declares."""

    @abstractmethod
    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]: ...

    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    def state(self) -> State | None:
        return None

    @abstractmethod
    def build(self, builder: Builder) -> Module: ...
