"""The one forward pass, for every family."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.numbers.rounding import real_values
from fp8.numbers.rows import finish, quantize
from fp8.ops.norms import Norm, NormedUpdate, Update, add_norm
from fp8_loaders.weights import LoadedWeights
from fp8_server.model.architecture import Architecture, Branch
from fp8_server.model.blocks.base import Builder, Input, Module
from fp8_server.model.blocks.projection import Dense, Execution, Projection
from fp8_server.model.blocks.state import StepState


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
    norm = branch.norm and branch.norm.build(branch.norm_module, builder)
    module = branch.block.build(builder)
    if (after := branch.after) is None:
        return BranchModule(norm, module)
    gain = builder.tensor(after.gain) if after.gain else None
    return BranchModule(norm, module, after.norm.build(after.norm_module, builder), gain)


class Decoder:
    """One rank's part of a model. Only the first rank has the embeddings and the output layer."""

    def __init__(
        self, architecture: Architecture, weights: LoadedWeights, positions: int, execution: Execution
    ) -> None:
        self.architecture = architecture
        self.execution = execution
        self.device = execution.device
        builder = Builder(weights, execution, architecture.hidden_size, positions)
        branches = list(architecture.branches())
        modules = [build_branch(branch, replace(builder, prefix=prefix)) for prefix, branch in branches]
        stateful = max(index for index, (_, branch) in enumerate(branches) if branch.block.mixes_tokens) + 1
        self._for_all_rows = modules[:stateful]
        self._for_wanted_rows = modules[stateful:]  # No later token depends on what these compute.
        self._final_norm = architecture.final_norm.build(architecture.final_norm_module, builder)
        self._embeddings = weights.tensors.get(architecture.embeddings)
        self._head: Projection | None = None
        if architecture.head in weights.linears:
            self._head = builder.projection(architecture.head_group)
        elif self._embeddings is not None:
            self._head = Dense(self._embeddings, None, exact=True)

    def forward(self, token_ids: Tensor, step: StepState, wanted: Tensor | None = None) -> Tensor:
        """Append the tokens to the caches, and return the final hidden states of the `wanted` rows, or of all."""
        residual = self._embed(token_ids)
        update = None
        for branch in self._for_all_rows:
            update = branch.forward(residual, update, step)
        if wanted is not None and update is not None:
            residual = residual[wanted]
            if not len(wanted):
                return residual
            update = update.rows(wanted)
        for branch in self._for_wanted_rows:
            update = branch.forward(residual, update, step)
        return real_values(add_norm(residual, update, self._final_norm, None))

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab]."""
        assert self._head is not None
        return finish(self._head.multiply(quantize(hidden, self._head.rounding)), torch.float32)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._embeddings is None:
            shape = (token_ids.shape[0], self.architecture.hidden_size)
            residual = torch.empty(shape, dtype=self.execution.dtype, device=self.device)
        else:
            residual = self._embeddings.index_select(0, token_ids)
        if self.execution.collectives:
            self.execution.collectives.from_first(residual)
        return residual
