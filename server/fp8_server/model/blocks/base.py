"""What every block provides, and what it is given to build its module from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, real_values
from fp8.numbers.rows import quantize
from fp8.ops.norms import Norm, Update, add_norm, add_norm_twice
from fp8.ops.rope import Rotary
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.blocks.adapters import AdapterSlots
from fp8_server.model.blocks.projection import Execution, Projection, build_projection
from fp8_server.model.blocks.rope import Rope, rotary_tables
from fp8_server.model.blocks.state import State, StepState
from fp8_server.model.blocks.weights import LinearGroup, Parameter


class Input(NamedTuple):
    """The normalized residual, not yet computed. A module asks for it once, in the form that its products take."""

    residual: Tensor
    update: Update | None  # The previous module's result, which is added on the way.
    norm: Norm | None

    def rounded(self, rounding: Rounding | None) -> Activations:
        return add_norm(*self, rounding)

    def for_both(self, first: Projection, second: Projection) -> tuple[Activations, Activations]:
        """For two products, of which the first is usually not quantized."""
        if second.rounding is None:
            plain = real_values(self.rounded(None))
            return quantize(plain, first.rounding), plain
        plain, rounded = add_norm_twice(*self, second.rounding)
        return quantize(plain, first.rounding), rounded


class Module(Protocol):
    def forward(self, x: Input, step: StepState) -> Product:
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
    adapters: AdapterSlots | None = None
    successors: Mapping[str, str] = field(default_factory=dict)  # As `Architecture.successors` gives them.

    def projection(self, group: LinearGroup) -> Projection:
        name = self.prefix + group.name
        following = self.weights.linears[self.successors[name]][0].weight.data if name in self.successors else None
        if self.adapters and name in self.adapters:
            return self.adapters.projection(name, self.weights.linears[name], group.role, following)
        return build_projection(self.weights.linears[name], self.execution, group.role, following)

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensors[self.prefix + name]

    def prefix_of(self, layer: int) -> str:
        """Another layer's."""
        return f"{self.prefix.rsplit('.', 2)[0]}.{layer}."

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

    @property
    def mixes_tokens(self) -> bool:
        """Whether it must run on all rows of a step, and not only on those whose results are wanted."""
        return self.state() is not None

    def optimized_for(self, prefix: str, dtypes: Mapping[str, str]) -> Self:
        """The same computation, in a faster form if the stored tensors' dtypes allow one."""
        return self

    @abstractmethod
    def build(self, builder: Builder) -> Module: ...
