"""The gated delta net, which mixes tokens through a state of fixed size."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from fp8.numbers.product import Product
from fp8.ops.recurrent import recur
from fp8.ops.recurrent.weights import Columns, RecurrentWeights
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.projection import multiply_together
from fp8_server.model.blocks.state import RecurrentState, SlotKind, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role


@dataclass(frozen=True, slots=True)
class GatedDeltaNet(Block):
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    convolution_width: int
    norm: RmsNorm
    state_dtype: torch.dtype = torch.float32
    stored_by_key_head: bool = False  # Fused, with all features of a key head together.
    module: str = "linear_attn"

    def by_key_head(self, width: int) -> Features:
        """Ranks divide the key heads, and each takes its value heads along."""
        return Features(self.key_heads, width, "key heads of the delta net")

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        keys, _, values = self.state().channels
        one_each = self.by_key_head(self.heads // self.key_heads)
        wide: dict[str, tuple[Features, ...]] = {"in_proj_qkv": (keys, keys, values), "in_proj_z": (values,)}
        narrow: dict[str, tuple[Features, ...]] = {"in_proj_b": (one_each,), "in_proj_a": (one_each,)}
        if self.stored_by_key_head:
            wide = {"in_proj_qkvz": (self.by_key_head(2 * (keys.width + values.width)),)}
            narrow = {"in_proj_ba": (self.by_key_head(2 * one_each.width),)}
        qkvz, steps = (
            tuple(Linear(f"{self.module}.{name}", outputs, hidden) for name, outputs in modules.items())
            for modules in (wide, narrow)
        )
        output = Linear(f"{self.module}.out_proj", (hidden,), values)
        return (
            LinearGroup("qkvz", Role.INPUT, qkvz),
            LinearGroup("steps", Role.GATES, steps),
            LinearGroup("output", Role.OUTPUT, (output,)),
        )

    def parameters(self) -> tuple[Parameter, ...]:
        channels = sum(each.total for each in self.state().channels)
        return (
            Parameter(f"{self.module}.conv1d.weight", (channels, 1, self.convolution_width)),
            Parameter(f"{self.module}.A_log", (self.heads,), float32=True),
            Parameter(f"{self.module}.dt_bias", (self.heads,), float32=True),
            Parameter(f"{self.module}.norm.weight", (self.value_size,), float32=True),
        )

    def state(self) -> RecurrentState:
        keys = self.by_key_head(self.key_size)
        values = self.by_key_head(self.heads // self.key_heads * self.value_size)
        heads = Features(self.heads, self.value_size, "value heads of the delta net")
        channels = (keys, keys, values)
        return RecurrentState(self.module, heads, self.key_size, channels, self.convolution_width, self.state_dtype)

    def build(self, builder: Builder) -> "DeltaNetModule":
        return DeltaNetModule(self, builder)


class DeltaNetModule:
    def __init__(self, block: GatedDeltaNet, builder: Builder) -> None:
        self._qkvz, self._steps, self._output = map(builder.projection, block.linears(builder.hidden_size))
        self._norm = block.norm.build(f"{block.module}.norm", builder)
        self._cache_name = builder.prefix + block.module
        shard = builder.execution.shard
        state = block.state()
        taps, log_rates, step_biases, _ = (builder.tensor(parameter.name) for parameter in block.parameters())
        starts = accumulate((each.total for each in state.channels), initial=0)
        runs = (each.features_of(shard, start) for each, start in zip(state.channels, starts, strict=False))
        heads = state.heads.units_of(shard)
        key_heads = block.key_heads // shard.size
        columns = Columns.by_key_head if block.stored_by_key_head else Columns.by_kind
        self._weights = RecurrentWeights(
            torch.cat([taps[run.start : run.stop, 0] for run in runs]).T.contiguous(),
            -log_rates[heads.start : heads.stop].exp(),
            step_biases[heads.start : heads.stop].clone(),
            key_heads,
            columns(key_heads, block.key_size, len(heads), block.value_size),
        )

    def forward(self, x: Input, step: StepState) -> Product:
        for_steps, for_qkvz = x.for_both(self._steps, self._qkvz)
        steps, qkvz = multiply_together(self._steps, for_steps, self._qkvz, for_qkvz)
        cache = step.caches[self._cache_name]
        batch = step.batches[SlotKind()]
        return self._output.multiply(recur(qkvz, steps, self._weights, self._norm, cache, batch, self._output.rounding))
