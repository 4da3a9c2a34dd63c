"""Causal attention with grouped keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.numbers.rounding import real_values
from fp8.numbers.rows import finish
from fp8.ops.activations import Function, Gates, gate_heads
from fp8.ops.attention import attend
from fp8.ops.norms import Norm
from fp8.ops.rope import HeadNorms, QkvLayout, rope_append
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.collectives import Collectives
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.rope import Rope
from fp8_server.model.blocks.state import KvState, PageKind, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role

LARGEST_HEAD_SIZE = 512


@dataclass(frozen=True, slots=True)
class OutputGate:
    """Multiplies what each head has attended to by a function of the block's input."""

    module: str | None = None  # Without a module of its own, each head's gates follow its query in q_proj.
    function: Function = Function.SIGMOID
    one_per_head: bool = False  # Otherwise there is one for each feature.


@dataclass(frozen=True, slots=True)
class Attention(Block):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int | None = None
    qk_norm: RmsNorm | None = None
    qk_norm_across_heads: bool = False  # One norm spans all queries and one all keys, instead of each head.
    value_norm: bool = False  # Values go through `qk_norm` too, without a weight.
    score_scale: float | None = None  # In place of 1 / sqrt(head_size). It needs `qk_norm`, whose weight it joins.
    keys_as_values: bool = False  # There is no v_proj, and k_proj's result serves for both.
    cache_of_layer: int | None = None  # It has no keys and values of its own, and reads this earlier layer's.
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: OutputGate | None = None
    stored_fused: bool = False
    module: str = "self_attn"

    def __post_init__(self) -> None:
        assert self.qk_norm or not (self.qk_norm_across_heads or self.value_norm or self.score_scale)

    @property
    def query_features(self) -> Features:
        return Features(self.heads, self.head_size, "heads")

    @property
    def key_features(self) -> Features:
        return Features(self.kv_heads, self.head_size, "KV heads", replicable=True)

    @property
    def has_gated_queries(self) -> bool:
        return self.output_gate is not None and self.output_gate.module is None

    @property
    def mixes_tokens(self) -> bool:
        return True

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        queries = Features(self.heads, self.head_size * (1 + self.has_gated_queries), "heads")
        keys = self.key_features
        outputs: dict[str, tuple[Features, ...]] = {"q_proj": (queries,)}
        if self.stored_fused:
            outputs = {"qkv_proj": (queries, keys, keys)}
        elif self.cache_of_layer is None:
            outputs |= {"k_proj": (keys,)} if self.keys_as_values else {"k_proj": (keys,), "v_proj": (keys,)}
        qkv = [Linear(f"{self.module}.{name}", each, hidden, self.qkv_bias) for name, each in outputs.items()]
        if (gate := self.output_gate) and gate.module:
            gates = Features(self.heads, 1 if gate.one_per_head else self.head_size, "heads")
            qkv.append(Linear(f"{self.module}.{gate.module}", (gates,), hidden))
        output = Linear(f"{self.module}.o_proj", (hidden,), self.query_features, self.output_bias)
        return LinearGroup("qkv", Role.INPUT, tuple(qkv)), LinearGroup("output", Role.OUTPUT, (output,))

    def normalized_features(self) -> dict[str, Features]:
        """By the name of their norm."""
        queries = {f"{self.module}.q_norm": self.query_features}
        return queries | {f"{self.module}.k_norm": self.key_features} if self.cache_of_layer is None else queries

    def parameters(self) -> tuple[Parameter, ...]:
        if self.qk_norm is None or not self.qk_norm.weighted:
            return ()
        return tuple(
            self.qk_norm.parameter(module, features.total if self.qk_norm_across_heads else features.width)
            for module, features in self.normalized_features().items()
        )

    def state(self) -> KvState | None:
        return KvState(self.module, self.key_features, PageKind(self.window)) if self.cache_of_layer is None else None

    def build(self, builder: Builder) -> "AttentionModule":
        return AttentionModule(self, builder)


class AttentionModule:
    def __init__(self, block: Attention, builder: Builder) -> None:
        shard = builder.execution.shard
        own_cache = block.cache_of_layer is None
        self._qkv, self._output = map(builder.projection, block.linears(builder.hidden_size))
        self._rotary = builder.rotary(block.rope) if block.rope else None
        self._norms = _build_norms(block, builder)
        self._norm_sharers = builder.execution.collectives if block.qk_norm_across_heads else None
        self._widths = [len(each.features_of(shard)) for each in (block.query_features, block.key_features)]
        self._layout = QkvLayout(block.has_gated_queries, own_cache, own_cache and not block.keys_as_values)
        self._gates = self._place_gates(block.output_gate, block.head_size) if block.output_gate else None
        self._kind = PageKind(block.window)
        prefix = builder.prefix if block.cache_of_layer is None else builder.prefix_of(block.cache_of_layer)
        self._cache_name = prefix + block.module

    def forward(self, x: Input, step: StepState) -> Product:
        cache = step.caches[self._cache_name]
        batch = step.batches[self._kind]
        qkv = self._qkv.multiply(x.rounded(self._qkv.rounding))
        norms = self._norms
        if norms and self._norm_sharers:
            norms = norms._replace(mean_squares=_mean_squares(qkv, self._widths, self._norm_sharers))
        queries = rope_append(qkv, self._rotary, norms, cache, batch, self._layout)
        if self._gates is None:
            return self._output.multiply(attend(queries, cache, batch, self._output.rounding, step.wanted))
        attended = real_values(attend(queries, cache, batch, None, step.wanted))
        return self._output.multiply(gate_heads(attended, qkv, self._gates, self._output.rounding))

    def append(self, x: Input, step: StepState) -> None:
        """Only write keys and values. It is for drafters, which have all their heads on one rank."""
        qkv = self._qkv.multiply(x.rounded(self._qkv.rounding))
        cache = step.caches[self._cache_name]
        rope_append(qkv, self._rotary, self._norms, cache, step.batches[self._kind], self._layout)

    def _place_gates(self, gate: OutputGate, size: int) -> Gates:
        if gate.module is None:
            return Gates(gate.function, size, first=size, stride=2 * size)
        queries, keys = self._widths
        stride = 1 if gate.one_per_head else size
        self._layout = self._layout._replace(other_columns=queries // size * stride)
        first = queries + (self._layout.keys + self._layout.values) * keys
        return Gates(gate.function, size, first, stride, gate.one_per_head)


def _build_norms(block: Attention, builder: Builder) -> HeadNorms | None:
    if (kind := block.qk_norm) is None:
        return None
    weights = []
    for module, features in block.normalized_features().items():
        weight = (kind.build(module, builder) if kind.weighted else kind.unweighted(features.width, builder)).weight
        if block.qk_norm_across_heads:
            own = features.features_of(builder.execution.shard)
            weight = weight[own.start : own.stop].clone()
        weights.append(weight)
    if block.score_scale:
        weights[0] = weights[0].float() * (block.score_scale * block.head_size**0.5)
    query, *key = (Norm(weight, kind.eps) for weight in weights)
    return HeadNorms(query, key[0] if key else None, block.value_norm, block.qk_norm_across_heads)


def _mean_squares(qkv: Product, widths: list[int], ranks: Collectives) -> Tensor:
    """[rows, 2]: of all ranks' queries, and of their keys. Every KV head is on as many ranks as any other."""
    queries_and_keys = finish(qkv, torch.float32)[:, : sum(widths)].square().split(widths, dim=1)
    return ranks.add_up(torch.stack([each.mean(1) for each in queries_and_keys], dim=1)).div_(ranks.group.size())
