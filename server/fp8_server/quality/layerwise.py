"""Runs a model over text with one layer in memory at a time, and shows an observer what flows through it."""

from array import array
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, real_values
from fp8.numbers.rows import quantize
from fp8.ops.attention.batch import Room, upload
from fp8.ops.norms import add_norm
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.weights import KvScales, LoadedWeights
from fp8_server.engine.schedule.plan import Chunk
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.base import Builder
from fp8_server.model.blocks.embeddings import StemModule
from fp8_server.model.blocks.latent_state import LatentBatch
from fp8_server.model.blocks.projection import Execution, Projection
from fp8_server.model.blocks.state import KvState, Storage
from fp8_server.model.blocks.weights import LinearGroup, Role
from fp8_server.model.caches import Caches
from fp8_server.model.decoder import BranchModule, build_branch
from fp8_server.model.planning import PlannedModel


class Observer(Protocol):
    """Called once for each window. Names are relative to the layer."""

    def see_product(self, group: LinearGroup, x: Tensor, result: Product, routing: Routing | None) -> None: ...

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        """[kv_heads, tokens, size], as a cache is given them: keys are normalized and rotated."""


class BuiltLayer(NamedTuple):
    prefix: str
    branches: list[BranchModule]
    observer: Observer | None
    absorbed: list[Projection]  # No module multiplies by these, so the observer is shown them on the cached latents.
    fp8_cache: bool
    kv_scales: dict[str, KvScales]


def layer_plan(model: PlannedModel, index: int) -> LoadPlan:
    """The part of the plan that loads one decoder layer."""
    return narrowed(model.plan, lambda name: name.startswith(model.architecture.prefix(index)))


def narrowed(plan: LoadPlan, keeps: Callable[[str], bool]) -> LoadPlan:
    def within(named: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if keeps(name)}

    return replace(
        plan,
        linears=within(plan.linears),
        tensors=within(plan.tensors),
        kv_scales=within(plan.kv_scales),
        unchecked_ties=(),
    )


class LayerwiseRun:
    """Holds every window's hidden states between layers. Give it each layer in order, in `running_on`."""

    def __init__(self, model: PlannedModel, windows: Sequence[list[int]], execution: Execution) -> None:
        self._model = model
        self._execution = execution
        self._longest = max(map(len, windows))
        model.plan.fetch_weights()
        self._inputs = _embed(model, windows, execution)
        self._lent: list[dict[str, Any]] = [{} for _ in windows]  # The caches that later layers read, by module.
        self._selections: list[list[Tensor]] = [[] for _ in windows]  # As in a `LatentBatch`.

    @property
    def residuals(self) -> list[Tensor]:
        return [residual for residual, _ in self._inputs]

    def fork(self) -> Self:
        """A run that goes on from here by itself."""
        other = copy(self)
        other._inputs = [(residual.clone(), layer_inputs) for residual, layer_inputs in self._inputs]
        other._lent = [dict(lent) for lent in self._lent]
        other._selections = [list(selection) for selection in self._selections]
        return other

    def advance(self, index: int, observer: Observer) -> None:
        """Load the model's own layer, and go through it."""
        weights = load_weights(layer_plan(self._model, index), self._execution.device, self._execution.dtype)
        self.go_through(self.build(index, weights, observer=observer))

    def build(
        self, index: int, weights: LoadedWeights, *, observer: Observer | None = None, fp8_cache: bool = False
    ) -> BuiltLayer:
        """For this run and its forks."""
        architecture = self._model.architecture
        prefix = architecture.prefix(index)
        arguments = (weights, self._execution, architecture.hidden_size, self._longest, prefix)
        builder = _TappedBuilder(*arguments, observer=observer) if observer else Builder(*arguments)
        branches = [build_branch(branch, builder) for branch in architecture.layers[index]]
        groups = (group for each in architecture.layers[index] for group in each.block.linears(builder.hidden_size))
        absorbed = [builder.projection(group) for group in groups if observer and group.role == Role.ABSORBED]
        return BuiltLayer(prefix, branches, observer, absorbed, fp8_cache, weights.kv_scales if fp8_cache else {})

    def go_through(self, layer: BuiltLayer) -> None:
        architecture = self._model.architecture
        device = self._execution.device
        borrowed = _borrowed_caches(architecture)
        states = {
            module: state
            for module, state in architecture.states().items()
            if module.startswith(layer.prefix) or module == borrowed.get(layer.prefix)
        }
        units = {state.kind: state.units_for(self._longest) for state in states.values()}
        storage = Storage(device, self._execution.dtype, layer.fp8_cache)
        for (residual, layer_inputs), lent, selection in zip(self._inputs, self._lent, self._selections, strict=True):
            caches = Caches(states, units, storage, layer.kv_scales)
            chunks = [Chunk(0, len(residual), tuple(array("i", range(count)) for count in units.values()))]
            step = caches.step(chunks, upload(caches.tables(chunks, Room.fitting([len(residual)])), device))
            batches = {
                kind: replace(batch, selection=selection) if isinstance(batch, LatentBatch) else batch
                for kind, batch in step.batches.items()
            }
            step = step._replace(batches=batches, caches={**step.caches, **lent}, layer_inputs=layer_inputs)
            lent |= {module: step.caches[module] for module in states.keys() & borrowed.values()}
            update = None
            for branch in layer.branches:
                update = branch.forward(residual, update, step)
            add_norm(residual, update, None, None)
            for module, state in states.items():
                if layer.observer and isinstance(state, KvState) and module.startswith(layer.prefix):
                    keys, values = state.read(step.caches[module], step.batches[state.kind].spans[0])
                    layer.observer.see_cache(state.module, keys, values)
                    for projection in layer.absorbed:
                        projection.multiply(values[0].to(self._execution.dtype))


def _embed(
    model: PlannedModel, windows: Sequence[list[int]], execution: Execution
) -> list[tuple[Tensor, Tensor | None]]:
    """The stem's results for each window. The tables stay on the CPU, as they are stored."""
    architecture, plan = model.architecture, model.plan
    tables = [read_tensor(plan.checkpoint.files, plan.tensors[name]) for name in architecture.token_tables]
    others = architecture.stem_names.difference(architecture.token_tables)
    weights = load_weights(narrowed(plan, others.__contains__), execution.device, execution.dtype)
    stem = StemModule(
        architecture.stem, Builder(weights, execution, architecture.hidden_size, 0, f"{architecture.body}.")
    )
    return [
        stem.forward([table[torch.tensor(ids)].to(execution.device, execution.dtype) for table in tables])
        for ids in windows
    ]


def _borrowed_caches(architecture: Architecture) -> dict[str, str]:
    """For the prefix of each layer that has no keys and values of its own: the module whose it reads."""
    return {
        prefix: architecture.prefix(branch.block.cache_of_layer) + branch.block.module
        for prefix, branch in architecture.branches()
        if isinstance(branch.block, Attention) and branch.block.cache_of_layer is not None
    }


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
