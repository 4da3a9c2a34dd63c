"""Latent attention, and the indexer that makes it sparse."""

from dataclasses import dataclass

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.ops import latent
from fp8.ops.latent.cache import LatentSizes
from fp8.ops.latent.weights import Heads, IndexHeads
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.latent_state import LatentBatch, LatentState
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.rope import Rope
from fp8_server.model.blocks.state import PageKind, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role


@dataclass(frozen=True, slots=True)
class Indexer:
    """Chooses the tokens that each query attends to. Every rank runs all of it."""

    heads: int
    head_size: int
    rope: Rope
    eps: float


@dataclass(frozen=True, slots=True)
class LatentAttention(Block):
    heads: int
    key_size: int  # Without the part that RoPE turns.
    value_size: int
    latent_size: int
    query_latent_size: int | None  # None makes the queries in one product.
    rope: Rope
    norm: RmsNorm
    score_scale: float
    bias: bool = False
    kept: int = 0  # If any, a query attends to so many tokens: those that the last indexer chose.
    indexer: Indexer | None = None
    module: str = "self_attn"

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        return tuple(self.groups(hidden_size).values())

    def groups(self, hidden_size: int) -> dict[str, LinearGroup]:
        hidden = Features(hidden_size)
        queries = self._by_head(self.key_size + self.rope.size)
        down, up, steering = [self._linear("q_proj", queries, hidden)], [], []
        if self.query_latent_size:
            query_latent = Features(self.query_latent_size)
            down = [self._linear("q_a_proj", query_latent, hidden, self.bias)]
            up = [self._linear("q_b_proj", queries, query_latent)]
            if indexer := self.indexer:
                down.append(self._linear("indexer.wk", Features(indexer.head_size), hidden))
                up.append(self._linear("indexer.wq_b", Features(indexer.heads, indexer.head_size), query_latent))
                steering.append(self._linear("indexer.weights_proj", Features(indexer.heads), hidden))
        # It comes last because it ends inside a block of scales.
        down.append(self._linear("kv_a_proj_with_mqa", Features(self.latent_size + self.rope.size), hidden, self.bias))
        expansion = self._linear("kv_b_proj", self._by_head(self.key_size + self.value_size), self.state().heads)
        output = self._linear("o_proj", hidden, self._by_head(self.value_size), self.bias)
        groups = (
            LinearGroup("latents", Role.INPUT, tuple(down)),
            LinearGroup("queries", Role.INPUT, tuple(up)),
            LinearGroup("index_weights", Role.GATES, tuple(steering)),
            LinearGroup("expansion", Role.ABSORBED, (expansion,)),
            LinearGroup("output", Role.OUTPUT, (output,)),
        )
        return {group.name: group for group in groups if group.members}

    def parameters(self) -> tuple[Parameter, ...]:
        found = [self.norm.parameter(f"{self.module}.kv_a_layernorm", self.latent_size)]
        if self.query_latent_size:
            found.append(self.norm.parameter(f"{self.module}.q_a_layernorm", self.query_latent_size))
        if self.indexer:
            found += [Parameter(name, (self.indexer.head_size,), float32=True) for name in self.index_norm]
        return tuple(found)

    @property
    def index_norm(self) -> tuple[str, str]:
        return f"{self.module}.indexer.k_norm.weight", f"{self.module}.indexer.k_norm.bias"

    def state(self) -> LatentState:
        sizes = LatentSizes(self.latent_size, self.rope.size, self.indexer.head_size if self.indexer else 0)
        return LatentState(self.module, Features(1, self.latent_size), PageKind(None), sizes, self._by_head(1))

    def build(self, builder: Builder) -> "LatentModule":
        return LatentModule(self, builder)

    def _by_head(self, width: int) -> Features:
        return Features(self.heads, width, "heads")

    def _linear(self, name: str, outputs: Features, inputs: Features, bias: bool = False) -> Linear:
        return Linear(f"{self.module}.{name}", (outputs,), inputs, bias)


class LatentModule:
    def __init__(self, block: LatentAttention, builder: Builder) -> None:
        groups = block.groups(builder.hidden_size)
        self._down, self._output = builder.projection(groups["latents"]), builder.projection(groups["output"])
        self._up = builder.projection(groups["queries"]) if block.query_latent_size else None
        query_norm = block.norm.build(f"{block.module}.q_a_layernorm", builder) if self._up else None
        self._norms = query_norm, block.norm.build(f"{block.module}.kv_a_layernorm", builder)
        (expansion,) = builder.weights.linears[builder.prefix + groups["expansion"].name]
        count = block.heads // builder.execution.shard.size
        rotary = builder.rotary(block.rope)
        self._heads = Heads(count, block.key_size, block.value_size, expansion.weight, rotary, block.score_scale)
        self._kind = block.state().kind
        self._cache_name = builder.prefix + block.module
        self._indexer = None
        # Where no context can be longer than what is kept, every token would be chosen.
        if (indexer := block.indexer) and builder.positions > block.kept:
            gains, biases = map(builder.tensor, block.index_norm)
            heads = IndexHeads(indexer.heads, block.kept, gains, biases, indexer.eps, builder.rotary(indexer.rope))
            self._indexer = builder.projection(groups["index_weights"]), heads

    def forward(self, x: Input, step: StepState) -> Product:
        cache = step.caches[self._cache_name]
        batch: LatentBatch = step.batches[self._kind]
        rounded: Activations
        if self._indexer:
            for_weights, rounded = x.for_both(self._indexer[0], self._down)
        else:
            rounded = x.rounded(self._down.rounding)
        queries = down = self._down.multiply(rounded)
        rounding = self._up.rounding if self._up else None
        query_latents = latent.append(down, self._norms, self._heads.rotary, cache, batch, rounding)
        if self._up and query_latents is not None:
            queries = self._up.multiply(query_latents)
        if self._indexer:
            weighting, heads = self._indexer
            weights = weighting.multiply(for_weights)
            batch.selection[:] = [latent.select(down, queries, weights, heads, cache, batch)]
        selection = batch.selection[0] if batch.selection else None
        return self._output.multiply(
            latent.attend(queries, self._heads, cache, batch, selection, self._output.rounding)
        )
