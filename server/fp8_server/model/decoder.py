"""The one forward pass, for every family."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from fp8.numbers.rounding import real_values
from fp8.ops.norms import Norm, NormedUpdate, Update, add_norm
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.architecture import Architecture, Branch
from fp8_server.model.blocks.adapters import NO_TILES, AdapterSlots, AdapterTiles
from fp8_server.model.blocks.base import Builder, Input, Module
from fp8_server.model.blocks.embeddings import StemModule
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.state import StepState
from fp8_server.model.head import Head


class BranchModule(NamedTuple):
    norm: Norm | None
    module: Module
    after: Norm | None = None
    gain: Tensor | None = None

    def forward(self, residual: Tensor, update: Update | None, step: StepState) -> Update:
        """Add the previous branch's `update` to `residual`, and return this one's, which is still to be added."""
        result = self.module.forward(Input(residual, update, self.norm), step)
        return result if self.after is None else NormedUpdate(result, self.after, self.gain)


def build_branch(branch: Branch, builder: Builder) -> BranchModule:
    norm = branch.norm.build(branch.norm_module, builder) if branch.norm else None
    module = branch.block.build(builder)
    if (after := branch.after) is None:
        return BranchModule(norm, module)
    gain = builder.tensor(after.gain) if after.gain else None
    return BranchModule(norm, module, after.norm.build(after.norm_module, builder), gain)


class Decoder:
    """One rank's part of a model. Only the first rank has the embeddings and the output layer."""

    def __init__(
        self,
        architecture: Architecture,
        weights: LoadedWeights,
        positions: int,
        execution: Execution,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.architecture = architecture
        self.execution = execution
        self.device = execution.device
        self.positions = positions
        self.adapters = adapters
        successors = architecture.successors()
        builder = Builder(
            weights, execution, architecture.hidden_size, positions, adapters=adapters, successors=successors
        )
        branches = list(architecture.branches())
        modules = [build_branch(branch, replace(builder, prefix=prefix)) for prefix, branch in branches]
        stateful = max(index for index, (_, branch) in enumerate(branches) if branch.block.mixes_tokens) + 1
        self._for_all_rows = modules[:stateful]
        self._for_wanted_rows = modules[stateful:]  # No later token depends on what these compute.
        self._layer_starts = list(accumulate(map(len, architecture.layers), initial=0))
        self.head = Head(architecture, builder)
        self._tables = [weights.tensors[name] for name in architecture.token_tables if name in weights.tensors]
        stem_builder = replace(builder, prefix=f"{architecture.body}.")
        self._stem = StemModule(architecture.stem, stem_builder) if self._tables else None

    @property
    def embeddings(self) -> Tensor:
        return self._tables[0]

    def forward(
        self, token_ids: Tensor, step: StepState, wanted: Tensor | None = None, tiles: AdapterTiles = NO_TILES
    ) -> Tensor:
        """Append the tokens to the caches, and return the final hidden states of the `wanted` rows, or of all."""
        return self.forward_with_taps(token_ids, step, wanted, tiles, ())[0]

    def forward_with_taps(
        self, token_ids: Tensor, step: StepState, wanted: Tensor | None, tiles: AdapterTiles, taps: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Also every row's input to the layers in `taps`. One past the last layer is the final norm's output."""
        if self.adapters:
            self.adapters.tiles = tiles.of_all
        residual, layer_inputs = self._embed(token_ids)
        step = step._replace(layer_inputs=layer_inputs)
        places = [self._layer_starts[layer] for layer in taps]
        for_all, for_wanted = self._for_all_rows, self._for_wanted_rows
        if taps_late := any(place >= len(for_all) for place in places):
            for_all, for_wanted = for_all + for_wanted, []
        narrowed_to = None if taps_late else wanted
        tapped = {}
        update = None
        for place, branch in enumerate(for_all):
            if place == len(for_all) - 1:
                step = step._replace(wanted=narrowed_to)
            update = branch.forward(residual, update, step)
            if place in places:
                tapped[place] = residual.clone()  # The branch has added the update before it, but not its own.
        if narrowed_to is not None and update is not None:
            residual = residual[narrowed_to]
            if not len(narrowed_to):
                return residual, [tapped[place] for place in places]
            update = update.rows(narrowed_to)
            if self.adapters:
                self.adapters.tiles = tiles.of_wanted
        for branch in for_wanted:
            update = branch.forward(residual, update, step)
        hidden = tapped[self._layer_starts[-1]] = real_values(add_norm(residual, update, self.head.norm, None))
        return hidden[wanted] if taps_late and wanted is not None else hidden, [tapped[place] for place in places]

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab]."""
        return self.head.logits(hidden)

    def _embed(self, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._stem:
            residual, layer_inputs = self._stem.forward([table.index_select(0, token_ids) for table in self._tables])
        else:
            rows = token_ids.shape[0]
            per_layer = self.architecture.stem.per_layer
            residual = token_ids.new_empty((rows, self.architecture.hidden_size), dtype=self.execution.dtype)
            layer_inputs = residual.new_empty((per_layer.layers, rows, per_layer.size)) if per_layer else None
        if collectives := self.execution.collectives:
            collectives.from_first(residual)
            if layer_inputs is not None:
                collectives.from_first(layer_inputs)
        return residual, layer_inputs
