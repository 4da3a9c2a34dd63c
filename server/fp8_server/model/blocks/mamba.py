"""Mamba-2, which mixes tokens through a state of fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8.numbers.product import Product
from fp8.ops.norms import Norm
from fp8.ops.recurrent import recur
from fp8.ops.recurrent.weights import Columns, RecurrentWeights
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.state import RecurrentState, SlotKind, StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role, Shard


@dataclass(frozen=True, slots=True)
class Mamba(Block):
    groups: int  # Of adjacent heads, which share B, C and a norm.
    state_size: int
    heads: int
    head_size: int
    convolution_width: int
    norm_eps: float
    convolution_bias: bool = True
    bias: bool = False
    state_dtype: torch.dtype = torch.float32
    module: str = "mixer"

    def by_group(self, width: int) -> Features:
        """Ranks divide the groups, and each takes its heads along."""
        return Features(self.groups, width, "groups of Mamba heads")

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        keys, _, values = self.state().channels
        outputs = (values, values, keys, keys, self.by_group(self.heads // self.groups))
        return (
            LinearGroup("input", Role.INPUT, (Linear(f"{self.module}.in_proj", outputs, hidden, self.bias),)),
            LinearGroup("output", Role.OUTPUT, (Linear(f"{self.module}.out_proj", (hidden,), values, self.bias),)),
        )

    def parameters(self) -> tuple[Parameter, ...]:
        channels = sum(each.total for each in self.state().channels)
        return (
            Parameter(f"{self.module}.conv1d.weight", (channels, 1, self.convolution_width)),
            *([Parameter(f"{self.module}.conv1d.bias", (channels,))] if self.convolution_bias else ()),
            *(Parameter(f"{self.module}.{name}", (self.heads,), float32=True) for name in ("A_log", "dt_bias", "D")),
            Parameter(f"{self.module}.norm.weight", (self.heads * self.head_size,)),
        )

    def state(self) -> RecurrentState:
        keys = self.by_group(self.state_size)
        values = self.by_group(self.heads // self.groups * self.head_size)
        heads = Features(self.heads, self.head_size, "Mamba heads")
        channels = (keys, keys, values)
        return RecurrentState(self.module, heads, self.state_size, channels, self.convolution_width, self.state_dtype)

    def build(self, builder: Builder) -> "MambaModule":
        return MambaModule(self, builder)


class MambaModule:
    def __init__(self, block: Mamba, builder: Builder) -> None:
        self._input, self._output = map(builder.projection, block.linears(builder.hidden_size))
        self._cache_name = builder.prefix + block.module
        shard = builder.execution.shard

        def stored(name: str) -> Tensor:
            return builder.tensor(f"{block.module}.{name}")

        def own(name: str) -> Tensor:
            return stored(name).chunk(shard.size)[shard.rank].clone()

        groups = block.groups // shard.size
        self._norm = Norm(own("norm.weight"), block.norm_eps)
        self._weights = RecurrentWeights(
            _own_channels(stored("conv1d.weight")[:, 0], block, shard).T.contiguous(),
            -own("A_log").exp(),
            own("dt_bias"),
            groups,
            Columns.of_mamba(groups, block.state_size, block.heads // shard.size, block.head_size),
            _own_channels(stored("conv1d.bias"), block, shard) if block.convolution_bias else None,
            own("D"),
        )

    def forward(self, x: Input, step: StepState) -> Product:
        projected = self._input.multiply(x.rounded(self._input.rounding))
        cache = step.caches[self._cache_name]
        batch = step.batches[SlotKind()]
        return self._output.multiply(
            recur(projected, projected, self._weights, self._norm, cache, batch, self._output.rounding)
        )


def _own_channels(stored: Tensor, block: Mamba, shard: Shard) -> Tensor:
    """Checkpoints have x, B, C. The kernels want C, B, x."""
    runs = stored.split([each.total for each in reversed(block.state().channels)])
    return torch.cat([run.chunk(shard.size)[shard.rank] for run in reversed(runs)])
