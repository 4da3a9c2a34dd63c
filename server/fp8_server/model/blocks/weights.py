"""How a block declares its weights. Names are relative to its layer."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Shard(NamedTuple):
    """One rank's place among those that share a model."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True, slots=True)
class Features:
    """`count` units of `width` features each. Ranks divide the units among them if they have a `name`."""

    count: int
    width: int = 1
    name: str | None = None  # What the units are, for messages.
    replicable: bool = False  # With fewer units than ranks, neighbours hold the same one.

    @property
    def total(self) -> int:
        return self.count * self.width

    def divides_among(self, ranks: int) -> bool:
        return self.name is None or self.count % ranks == 0 or (self.replicable and ranks % self.count == 0)

    def units_of(self, shard: Shard) -> range:
        if self.name is None:
            return range(self.count)
        first = shard.rank * self.count // shard.size
        return range(first, first + max(self.count // shard.size, 1))

    def features_of(self, shard: Shard, offset: int = 0) -> range:
        units = self.units_of(shard)
        return range(offset + units.start * self.width, offset + units.stop * self.width)


class Role(Enum):
    INPUT = auto()  # Leads into a block. Each rank computes some of its outputs.
    OUTPUT = auto()  # Leads out of one. Ranks, and a token's experts, each compute a part of every sum.
    ROUTER = auto()  # Keeps its stored precision, and sums in float32.
    GATES = auto()  # A number or two for each head: too small to be worth quantizing. Sums in float32.
    ABSORBED = auto()  # Attention's own kernels read the weight, and never round its input.
    LOGITS = auto()  # Sums in float32.


@dataclass(frozen=True, slots=True)
class Linear:
    module: str
    outputs: tuple[Features, ...]  # Several, where a checkpoint stores them fused.
    inputs: Features
    bias: bool = False
    expert: int | None = None

    @property
    def out_features(self) -> int:
        return sum(features.total for features in self.outputs)


@dataclass(frozen=True, slots=True)
class LinearGroup:
    """Modules that read the same input, and whose outputs are wanted side by side."""

    name: str
    role: Role
    members: tuple[Linear, ...]


@dataclass(frozen=True, slots=True)
class Parameter:
    """A tensor that is not a linear module's. Every rank loads all of it."""

    name: str
    shape: tuple[int, ...]
    float32: bool = False  # Otherwise it is held in the model's dtype.
