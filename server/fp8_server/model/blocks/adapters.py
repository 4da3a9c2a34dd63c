"""Products that add each row's LoRA adapter, from slots whose addresses CUDA graphs can record."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput, Rounding, without_kept
from fp8.ops.activations import Activation, activate
from fp8.ops.lora import activate_updated, add_updates
from fp8.ops.lora.operands import LoraStack
from fp8_loaders.memory import format_bytes
from fp8_loaders.updates.adapters import LowRank
from fp8_loaders.weights import LinearWeights
from fp8_server.model.blocks.projection import AcrossRanks, Execution, Projection, build_projection
from fp8_server.model.blocks.weights import LinearGroup, Role


class AdapterTiles(NamedTuple):
    """Which of a step's rows have which slot, as `lora_tiles` tells it."""

    of_all: Tensor | None = None
    of_wanted: Tensor | None = None


NO_TILES = AdapterTiles()


def is_adaptable(group: LinearGroup) -> bool:
    return group.role in (Role.INPUT, Role.OUTPUT, Role.GATES) and group.members[0].expert is None


class AdapterSlots:
    def __init__(
        self, groups: Iterable[tuple[str, LinearGroup]], count: int, most_rank: int, execution: Execution
    ) -> None:
        """`groups` come with their layers' prefixes."""
        self.count = count
        self.most_rank = most_rank
        self.tiles: Tensor | None = None  # Of the rows that the decoder is working on. None if they have no adapter.
        self._execution = execution
        self._stacks: dict[str, LoraStack] = {}
        self._modules: dict[str, list[str]] = {}
        shard = execution.shard
        for prefix, group in groups:
            widths = [sum(len(each.features_of(shard)) for each in member.outputs) for member in group.members]
            inputs = len(group.members[0].inputs.features_of(shard))
            name = prefix + group.name
            self._stacks[name] = LoraStack.allocate(count, most_rank, inputs, widths, execution.dtype, execution.device)
            self._modules[name] = [prefix + member.module for member in group.members]

    def describe(self) -> str:
        size = format_bytes(sum(stack.a.nbytes + stack.b.nbytes for stack in self._stacks.values()))
        return f"Adapters of up to rank {self.most_rank} have {self.count} slots, which take {size}."

    def __contains__(self, group: str) -> bool:
        return group in self._stacks

    def fill(self, slot: int, updates: Mapping[str, LowRank]) -> None:
        for name, stack in self._stacks.items():
            stack.fill(slot, [updates.get(module) for module in self._modules[name]])

    def projection(
        self, name: str, weights: Sequence[LinearWeights], role: Role, following: Tensor | None
    ) -> Projection:
        execution = self._execution
        base = build_projection(weights, replace(execution, collectives=None), role, following)
        own = Adapted(base, self._stacks[name], self)
        if execution.collectives and role == Role.OUTPUT:
            return AcrossRanks(own, weights[0].shared_input, execution.collectives, execution.dtype)
        return own


class Adapted:
    """Adapters read the input from before its rounding to FP8, as they did in training."""

    def __init__(self, base: Projection, stack: LoraStack, slots: AdapterSlots) -> None:
        self.rounding = base.rounding and replace(base.rounding, kept_as=stack.a.dtype)
        self._base = base
        self._stack = stack
        self._slots = slots

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        if (tiles := self._slots.tiles) is None:
            return self._base.multiply(without_kept(x))
        return add_updates(lambda: self._base.multiply(x), _unrounded(x), self._stack, tiles)

    def activated(self, x: Activations, activation: Activation, rounding: Rounding | None) -> Activations:
        if (tiles := self._slots.tiles) is None:
            return activate(self.multiply(x), activation, self._stack.a.dtype, rounding)
        return activate_updated(lambda: self._base.multiply(x), _unrounded(x), self._stack, tiles, activation, rounding)


def _unrounded(x: Activations) -> Tensor:
    values = x.unrounded if isinstance(x, KeptInput) else x
    assert isinstance(values, Tensor)
    return values
