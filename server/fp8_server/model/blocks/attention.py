"""Causal attention with grouped keys and values."""

from dataclasses import dataclass

from fp8.numbers.product import Product
from fp8.numbers.rounding import real_values
from fp8.ops.activations import gate_heads
from fp8.ops.attention import attend
from fp8.ops.norms import Norm
from fp8.ops.rope import rope_append
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.rope import Rope
from fp8_server.model.blocks.state import KvState, PageKind, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role

LARGEST_HEAD_SIZE = 256


@dataclass(frozen=True, slots=True)
class Attention(Block):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    qk_norm: RmsNorm | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # In q_proj, each head's query is followed by the gate on its output.
    stored_fused: bool = False
    module: str = "self_attn"

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        attended = Features(self.heads, self.head_size, "heads")
        queries = Features(self.heads, self.head_size * (1 + self.output_gate), "heads")
        keys = self.state().heads
        outputs: dict[str, tuple[Features, ...]] = {"q_proj": (queries,), "k_proj": (keys,), "v_proj": (keys,)}
        if self.stored_fused:
            outputs = {"qkv_proj": (queries, keys, keys)}
        qkv = tuple(Linear(f"{self.module}.{name}", each, hidden, self.qkv_bias) for name, each in outputs.items())
        output = Linear(f"{self.module}.o_proj", (hidden,), attended, self.output_bias)
        return LinearGroup("qkv", Role.INPUT, qkv), LinearGroup("output", Role.OUTPUT, (output,))

    def parameters(self) -> tuple[Parameter, ...]:
        if self.qk_norm is None:
            return ()
        return tuple(self.qk_norm.parameter(f"{self.module}.{name}", self.head_size) for name in ("q_norm", "k_norm"))

    def state(self) -> KvState:
        heads = Features(self.kv_heads, self.head_size, "KV heads", replicable=True)
        return KvState(self.module, heads, PageKind(self.window))

    def build(self, builder: Builder) -> "AttentionModule":
        return AttentionModule(self, builder)


class AttentionModule:
    def __init__(self, block: Attention, builder: Builder) -> None:
        self._qkv, self._output = map(builder.projection, block.linears(builder.hidden_size))
        self._gated = block.output_gate
        self._rotary = builder.rotary(block.rope)
        self._norms: tuple[Norm, Norm] | None = None
        if norm := block.qk_norm:
            self._norms = norm.build(f"{block.module}.q_norm", builder), norm.build(f"{block.module}.k_norm", builder)
        self._kind = block.state().kind
        self._cache_name = builder.prefix + block.module

    def forward(self, x: Input, step: StepState) -> Product:
        cache = step.caches[self._cache_name]
        batch = step.batches[self._kind]
        qkv = self._qkv.multiply(x.rounded(self._qkv.rounding))
        queries = rope_append(qkv, self._rotary, self._norms, cache, batch, self._gated)
        if not self._gated:
            return self._output.multiply(attend(queries, cache, batch, self._output.rounding))
        attended = real_values(attend(queries, cache, batch, None))
        return self._output.multiply(gate_heads(attended, qkv, cache.head_size, self._output.rounding))
