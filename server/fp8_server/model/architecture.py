"""A model as data: its blocks in order, and what they ask of a checkpoint."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self

from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.embeddings import Stem
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.state import KvState, State
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role

# Where multimodal wrappers keep the text model and its output layer. transformers has moved both over time.
_BODIES = ("model", "model.language_model")
_HEADS = ("lm_head", "language_model.lm_head")


class After(NamedTuple):
    """A second norm, which a block's result goes through before it joins the residual."""

    norm_module: str
    norm: RmsNorm
    gain: str | None = None  # A stored number that then multiplies the whole residual.


class Branch(NamedTuple):
    """Adds `block(norm(residual))` to the residual."""

    norm_module: str
    norm: RmsNorm | None
    block: Block
    after: After | None = None

    def parameters(self, hidden_size: int) -> Iterator[Parameter]:
        if self.norm:
            yield self.norm.parameter(self.norm_module, hidden_size)
        yield from self.block.parameters()
        if self.after:
            yield self.after.norm.parameter(self.after.norm_module, hidden_size)
            if self.after.gain:
                yield Parameter(self.after.gain, (1,), float32=True)


Layer = tuple[Branch, ...]


class SoftCap(NamedTuple):
    """cap * tanh(gain * x / cap)."""

    cap: float
    gain: float = 1.0


@dataclass(frozen=True, slots=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    tied_embeddings: bool | None = False  # None leaves it to whether an output layer is stored.
    stem: Stem = field(default_factory=Stem)
    logit_cap: SoftCap | None = None
    dtype: str | None = None
    body: str = "model"
    head: str = "lm_head"
    embeddings_name: str = "embed_tokens"  # These two are within the body.
    final_norm_name: str = "norm"
    renames: Mapping[str, str] = field(default_factory=dict)  # These two as in `ModelLayout`.
    unused: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = field(default=(), compare=False)

    @property
    def embeddings(self) -> str:
        return f"{self.body}.{self.embeddings_name}.weight"

    @property
    def token_tables(self) -> tuple[str, ...]:
        """The tensors in which each token looks up a row for the stem."""
        per_layer = self.stem.per_layer
        return (self.embeddings, f"{self.body}.{per_layer.table.name}") if per_layer else (self.embeddings,)

    @property
    def stem_names(self) -> set[str]:
        """The stem's groups of linear modules and its tensors, with the embeddings."""
        groups = [group.name for group in self.stem.linears(self.hidden_size)]
        tensors = [parameter.name for parameter in self.stem.parameters()]
        return {self.embeddings, *(f"{self.body}.{name}" for name in groups + tensors)}

    @property
    def final_norm_module(self) -> str:
        return f"{self.body}.{self.final_norm_name}"

    @property
    def head_group(self) -> LinearGroup:
        linear = Linear(self.head, (Features(self.vocab_size),), Features(self.hidden_size))
        return LinearGroup(self.head, Role.LOGITS, (linear,))

    def prefix(self, layer: int) -> str:
        return f"{self.body}.layers.{layer}."

    def branches(self) -> Iterator[tuple[str, Branch]]:
        """Each with its layer's prefix, as in the next two."""
        return ((self.prefix(index), branch) for index, layer in enumerate(self.layers) for branch in layer)

    def linears(self) -> Iterator[tuple[str, LinearGroup]]:
        yield from ((f"{self.body}.", group) for group in self.stem.linears(self.hidden_size))
        for prefix, branch in self.branches():
            yield from ((prefix, group) for group in branch.block.linears(self.hidden_size))
        if not self.tied_embeddings:
            yield "", self.head_group

    def successors(self) -> dict[str, str]:
        """For a group of linear modules, the one that runs next, where only a small kernel comes between them."""
        run: list[str | None] = []  # None stands for work that reads much else.
        for prefix, branch in self.branches():
            groups = branch.block.linears(self.hidden_size)
            if any(group.role == Role.ROUTER for group in groups):
                run.append(None)
            elif branch.block.mixes_tokens:
                run += [prefix + groups[0].name, None, prefix + groups[-1].name]
            else:
                run += [prefix + group.name for group in groups]
        return {first: second for first, second in pairwise(run) if first and second}

    def parameters(self) -> Iterator[tuple[str, Parameter]]:
        yield "", Parameter(self.embeddings, (self.vocab_size, self.hidden_size))
        yield from ((f"{self.body}.", parameter) for parameter in self.stem.parameters())
        yield "", self.final_norm.parameter(self.final_norm_module, self.hidden_size)
        for prefix, branch in self.branches():
            yield from ((prefix, parameter) for parameter in branch.parameters(self.hidden_size))

    def states(self) -> dict[str, State]:
        """By module."""
        declared = ((prefix, branch.block.state()) for prefix, branch in self.branches())
        return {prefix + state.module: state for prefix, state in declared if state}

    def kv_states(self) -> dict[str, KvState]:
        return {module: state for module, state in self.states().items() if isinstance(state, KvState)}

    def stored_as(self, names: Collection[str]) -> Self:
        """With its modules where a checkpoint with these tensors has them."""
        moved = (replace(self, body=body) for body in (self.body, f"language_model.{self.body}", *_BODIES))
        found = next((each for each in moved if f"{each.final_norm_module}.weight" in names), self)
        heads = [head for head in (self.head, *_HEADS) if any(name.startswith(f"{head}.") for name in names)]
        tied = not heads if self.tied_embeddings is None else self.tied_embeddings
        return replace(found, head=heads[0] if heads else self.head, tied_embeddings=tied)

    def optimized_for(self, dtypes: Mapping[str, str]) -> Self:
        """With its blocks in the fastest form that tensors of these stored dtypes allow."""
        layers = tuple(
            tuple(branch._replace(block=branch.block.optimized_for(self.prefix(index), dtypes)) for branch in layer)
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=layers)

    def layout(self) -> ModelLayout:
        return ModelLayout(
            {prefix + group.name: tuple(_slots(prefix, group)) for prefix, group in self.linears()},
            {prefix + parameter.name: parameter.shape for prefix, parameter in self.parameters()},
            {module: state.heads.count for module, state in self.kv_states().items()},
            {f"{self.head}.weight": self.embeddings} if self.tied_embeddings else {},
            self.unused,
            self.renames,
            frozenset(prefix + parameter.name for prefix, parameter in self.parameters() if parameter.float32),
        )


def _slots(prefix: str, group: LinearGroup) -> Iterator[LinearSlot]:
    # The loader keeps a router's stored precision, and never quantizes it.
    router = group.role == Role.ROUTER
    for each in group.members:
        sizes = (each.out_features, each.inputs.total)
        yield LinearSlot(prefix + each.module, *sizes, each.bias, each.expert, router, small=group.role == Role.GATES)
