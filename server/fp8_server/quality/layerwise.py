"""Runs a model over text with one layer in memory at a time, and shows an observer what flows through it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, real_values
from fp8.numbers.rows import finish, quantize
from fp8.ops.attention.batch import Room, upload
from fp8.ops.attention.twin import read_context
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_server.engine.schedule.plan import Chunk
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.projection import Execution, Projection
from fp8_server.model.blocks.state import KvState, Storage
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.caches import Caches
from fp8_server.model.decoder import build_branch
from fp8_server.model.planning import PlannedModel


class Observer(Protocol):
    """Called once for each window. Names are relative to the layer."""

    def see_product(self, group: LinearGroup, x: Tensor, result: Product, routing: Routing | None) -> None: ...

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        """[kv_heads, tokens, size], as a cache is given them: keys are normalized and rotated."""


def layer_plan(model: PlannedModel, index: int) -> LoadPlan:
    """The part of the plan that loads one decoder layer."""
    plan = model.plan

    def within(named: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if name.startswith(model.architecture.prefix(index))}

    return replace(
        plan,
        linears=within(plan.linears),
        tensors=within(plan.tensors),
        kv_scales=within(plan.kv_scales),
        unchecked_ties=(),
    )


class LayerwiseRun:
    """Holds every window's hidden states between layers. Call `advance` for each layer in order, in `running_on`."""

    def __init__(self, model: PlannedModel, windows: Sequence[list[int]], execution: Execution) -> None:
        self._model = model
        self._execution = execution
        self._longest = max(map(len, windows))
        model.plan.fetch_weights()
        embeddings = read_tensor(model.plan.checkpoint.files, model.plan.tensors[model.architecture.embeddings])
        self._residuals = [embeddings[torch.tensor(ids)].to(execution.device, execution.dtype) for ids in windows]

    def advance(self, index: int, observer: Observer) -> None:
        architecture = self._model.architecture
        device = self._execution.device
        prefix = architecture.prefix(index)
        weights = load_weights(layer_plan(self._model, index), device, self._execution.dtype)
        builder = _TappedBuilder(
            weights, self._execution, architecture.hidden_size, self._longest, prefix, observer=observer
        )
        branches = [build_branch(branch, builder) for branch in architecture.layers[index]]
        states = {module: state for module, state in architecture.states().items() if module.startswith(prefix)}
        units = {state.kind: state.units_for(self._longest) for state in states.values()}
        caches = Caches(states, units, Storage(device, self._execution.dtype), {})
        for residual in self._residuals:
            chunks = [Chunk(0, len(residual), tuple(array("i", range(count)) for count in units.values()))]
            step = caches.step(chunks, upload(caches.tables(chunks, Room.fitting([len(residual)])), device))
            update = None
            for branch in branches:
                update = branch.forward(residual, update, step)
            assert update is not None
            residual += finish(update, torch.float32)
            for module, state in states.items():
                if isinstance(state, KvState):
                    observer.see_cache(
                        state.module, *read_context(step.caches[module], step.batches[state.kind].spans[0])
                    )


@dataclass(frozen=True)
class _TappedBuilder(Builder):
    observer: Observer = field(kw_only=True)

    def projection(self, group: LinearGroup) -> Projection:
        return _Tap(group, super().projection(group), self.observer)


@dataclass(slots=True, eq=False)
class _Tap:
    """A projection that asks for its input unrounded, so that the observer sees it so."""

    group: LinearGroup
    inner: Projection
    observer: Observer
    rounding: Rounding | None = None

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        x = real_values(x)
        result = self.inner.multiply(quantize(x, self.inner.rounding), routing)
        self.observer.see_product(self.group, x, result, routing)
        return result
