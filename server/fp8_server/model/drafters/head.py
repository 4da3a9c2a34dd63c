"""What MTP, EAGLE-3 and DFlash share: a few layers that read the target's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8.numbers.rounding import real_values
from fp8.numbers.rows import finish, quantize
from fp8.ops.norms import Norm, Update, add_norm
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.load import load_weights
from fp8_loaders.plan.load_plan import LoadPlan, plan_load, read_contents
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.attention import AttentionModule
from fp8_server.model.blocks.base import Builder, Input, Module
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.state import State, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role, Shard
from fp8_server.model.decoder import Decoder, build_branch
from fp8_server.model.drafters.base import DrafterPlan, Pass, Round, Wanted
from fp8_server.model.drafters.output import OutputLayer, rounded_copy

EMBEDDINGS = "embed_tokens.weight"
OFFSETS = "d2t"  # Row i of the output layer stands for the target's token i + d2t[i].


@dataclass(frozen=True)
class Head(Architecture):
    """Its layers, and its other weights by their whole names. `vocab_size` counts the rows of its output layer."""

    prefixes: tuple[str, ...] = ()
    projection: str = "fc"  # From the concatenated inputs to its hidden size.
    projected_size: int = 0
    norms: tuple[tuple[str, int], ...] = ()  # Modules and their sizes. All are of the final norm's kind.
    embedded_tokens: int = 0  # With none, it has the target's embeddings.
    has_output: bool = False  # Otherwise it has the target's.

    @property
    def final_norm_module(self) -> str:
        return self.final_norm_name

    @property
    def projection_group(self) -> LinearGroup:
        linear = Linear(self.projection, (Features(self.hidden_size),), Features(self.projected_size))
        return LinearGroup(self.projection, Role.INPUT, (linear,))

    def prefix(self, layer: int) -> str:
        return self.prefixes[layer]

    def linears(self) -> Iterator[tuple[str, LinearGroup]]:
        yield "", self.projection_group
        for prefix, branch in self.branches():
            yield from ((prefix, group) for group in branch.block.linears(self.hidden_size))
        if self.has_output:
            yield "", self.head_group

    def parameters(self) -> Iterator[tuple[str, Parameter]]:
        for module, size in (*self.norms, (self.final_norm_module, self.hidden_size)):
            yield "", self.final_norm.parameter(module, size)
        for prefix, branch in self.branches():
            yield from ((prefix, parameter) for parameter in branch.parameters(self.hidden_size))
        if self.embedded_tokens:
            yield "", Parameter(EMBEDDINGS, (self.embedded_tokens, self.hidden_size))


class HeadPlan(DrafterPlan):
    weights: LoadPlan

    def __init__(self, head: Head, checkpoint: Checkpoint, wanted: Wanted) -> None:
        contents = read_contents(checkpoint)
        stored = contents[0].tensors
        self.head = head.optimized_for({name: each.dtype for name, each in stored.items()})
        self.rounded = wanted.rounded
        plan = plan_load(checkpoint, self.head.layout(), quantize="fp8" if self.rounded else None, contents=contents)
        self.weights = replace(plan, warnings=(*head.warnings, *plan.warnings))
        self.offsets = stored.get(OFFSETS) if head.has_output else None
        described = self.offsets and (self.offsets.dtype, self.offsets.shape)
        is_whole = head.vocab_size == wanted.target.architecture.vocab_size and not self.offsets
        if not is_whole and described != ("I64", (head.vocab_size,)):
            raise CheckpointError(
                f"It scores {head.vocab_size} tokens, so {OFFSETS} must hold as many 64-bit integers. Export it again."
            )

    def states(self) -> dict[str, State]:
        return self.head.states()


class HeadModule:
    def __init__(self, plan: HeadPlan, target: Decoder, positions: int) -> None:
        head = plan.head
        execution = on_one_rank(target.execution)
        weights = load_weights(plan.weights, execution.device, execution.dtype)
        builder = Builder(weights, execution, head.hidden_size, positions)
        self.branches = [build_branch(branch, replace(builder, prefix=prefix)) for prefix, branch in head.branches()]
        self.norms = [head.final_norm.build(module, builder) for module, _ in head.norms]
        self.final_norm = head.final_norm.build(head.final_norm_module, builder)
        self.embeddings = weights.tensors.get(EMBEDDINGS, target.embeddings)
        self._dtype = execution.dtype
        self._projection = builder.projection(head.projection_group)
        output = builder.projection(head.head_group) if head.has_output else target.head.output
        assert output is not None
        vocab_size = target.architecture.vocab_size
        ids = None
        if plan.offsets:
            ids = _token_ids(plan.weights.checkpoint, plan.offsets, vocab_size).to(execution.device)
        output = rounded_copy(output, execution) if plan.rounded else output
        self.output = OutputLayer(output, head.logit_cap, ids, vocab_size)

    def project(self, parts: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(tuple(parts), 1)
        return finish(self._projection.multiply(quantize(joined, self._projection.rounding)), self._dtype)


class ChainedHead(HeadModule, ABC):
    """One layer. From the features at a position and the token at the next, it predicts the token after that.

    Its own result then stands in for the next position's features.
    """

    feeds_back_normed = True

    @abstractmethod
    def features_of(self, taps: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def enter(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Input]:
        """The residual, which may be `features` itself, and the first branch's input."""

    def observe(self, rows: Pass, step: StepState) -> Tensor:
        features = self.features_of(rows.taps)
        self._append(rows.following, features, step)
        return features

    def draft(self, start: Round, count: int) -> list[Tensor]:
        if not count:
            self._append(start.tokens, start.features, start.step(0))
        tokens, features = [start.tokens], start.features
        for index in range(count):
            step = start.step(index)
            residual, x = self.enter(self.embeddings.index_select(0, tokens[-1]), features)
            update: Update = self.branches[0].module.forward(x, step)
            for branch in self.branches[1:]:
                update = branch.forward(residual, update, step)
            hidden = real_values(add_norm(residual, update, self.final_norm, None))
            features = hidden if self.feeds_back_normed else residual
            tokens.append(start.draw(self.output.logits(hidden), index))
        return tokens[1:]

    def _append(self, tokens: Tensor, features: Tensor, step: StepState) -> None:
        append(self.branches[0].module, self.enter(self.embeddings.index_select(0, tokens), features)[1], step)


def append(mixer: Module, x: Input, step: StepState) -> None:
    """Fill a mixer's cache, with as little else as it allows."""
    (mixer.append if isinstance(mixer, AttentionModule) else mixer.forward)(x, step)


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return real_values(add_norm(x, None, norm, None))


def on_one_rank(execution: Execution) -> Execution:
    return replace(execution, shard=Shard(), collectives=None)


def require_same_vocabulary(drafter: Architecture, wanted: Wanted) -> None:
    if drafter.vocab_size != (size := wanted.target.architecture.vocab_size):
        raise CheckpointError(
            f"Its vocabulary has {drafter.vocab_size} tokens, but the model's has {size}. "
            "Use a drafter made for this model."
        )


def _token_ids(checkpoint: Checkpoint, offsets: StoredTensor, vocab_size: int) -> Tensor:
    content = bytearray(checkpoint.files.read(offsets.file, offsets.offset, offsets.nbytes)[0])
    ids = torch.frombuffer(content, dtype=torch.int64) + torch.arange(offsets.shape[0], device="cpu")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise CheckpointError(f"The drafter's {OFFSETS} names tokens that the model lacks. Use a drafter made for it.")
    return ids
