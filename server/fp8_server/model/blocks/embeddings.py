"""From a token's embeddings to the first residual, and to the inputs that some families give every layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from fp8.numbers.product import Product
from fp8.numbers.rounding import real_values
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import Function, Gates, gate_heads
from fp8.ops.norms import add_norm
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role

_PROJECTION, _PROJECTION_NORM = "per_layer_model_projection", "per_layer_projection_norm"


@dataclass(frozen=True, slots=True)
class LayerEmbeddings:
    """For each token and layer: an embedding of its own, plus a projection of the first residual."""

    vocab_size: int
    layers: int
    size: int
    norm: RmsNorm

    @property
    def table(self) -> Parameter:
        return Parameter("embed_tokens_per_layer.weight", (self.vocab_size, self.layers * self.size))


@dataclass(frozen=True, slots=True)
class Stem:
    """What comes before the first layer. Names are relative to the model's body. Only the first rank runs it."""

    scale: float = 1.0
    norm_eps: float | None = None  # Embeddings are normalized, without a weight.
    per_layer: LayerEmbeddings | None = None

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        if self.per_layer is None:
            return ()
        linear = Linear(_PROJECTION, (Features(self.per_layer.layers, self.per_layer.size),), Features(hidden_size))
        return (LinearGroup(_PROJECTION, Role.GATES, (linear,)),)

    def parameters(self) -> tuple[Parameter, ...]:
        per_layer = self.per_layer
        return (per_layer.table, per_layer.norm.parameter(_PROJECTION_NORM, per_layer.size)) if per_layer else ()


class StemModule:
    def __init__(self, stem: Stem, builder: Builder) -> None:
        # transformers rounds it to the model's dtype, which for Gemma 4 31B moves it by a quarter of a percent.
        self._scale = torch.tensor(stem.scale, dtype=builder.execution.dtype, device="cpu").item()
        self._norm = RmsNorm(stem.norm_eps).unweighted(builder.hidden_size, builder) if stem.norm_eps else None
        self._per_layer = stem.per_layer
        if stem.per_layer:
            (self._projection,) = map(builder.projection, stem.linears(builder.hidden_size))
            self._projection_norm = stem.per_layer.norm.build(_PROJECTION_NORM, builder)

    def forward(self, embeddings: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """From the tokens' rows of each table, which are used up: the residual, and [layers, rows, size] or None."""
        residual = embeddings[0] if self._scale == 1 else embeddings[0].mul_(self._scale)
        if self._norm:
            residual = real_values(add_norm(residual, None, self._norm, None))
        if self._per_layer is None:
            return residual, None
        rows, hidden_size = residual.shape
        layers, size = self._per_layer.layers, self._per_layer.size
        projected = finish(self._projection.multiply(quantize(residual, self._projection.rounding)), torch.float32)
        # The model divides by the root of the hidden size before this norm, which only its eps can tell.
        weight, eps = self._projection_norm
        sums = rms_norm(projected.view(rows, layers, size), (size,), weight.float(), eps * hidden_size)
        sums.add_(embeddings[1].view(rows, layers, size), alpha=size**0.5)
        layer_inputs = residual.new_empty((layers, rows, size))
        return residual, torch.mul(sums.transpose(0, 1), 0.5**0.5, out=layer_inputs)


@dataclass(frozen=True, slots=True)
class LayerInput(Block):
    """Brings a layer's share of the `LayerEmbeddings` into the residual, through a gate. Each rank has all of it."""

    layer: int
    size: int
    function: Function

    @property
    def mixes_tokens(self) -> bool:
        return True  # Its input has all rows.

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden, inner = Features(hidden_size), Features(self.size)
        return (
            LinearGroup("layer_input_gate", Role.INPUT, (Linear("per_layer_input_gate", (inner,), hidden),)),
            LinearGroup("layer_input", Role.INPUT, (Linear("per_layer_projection", (hidden,), inner),)),
        )

    def build(self, builder: Builder) -> "LayerInputModule":
        return LayerInputModule(self, builder)


class LayerInputModule:
    def __init__(self, block: LayerInput, builder: Builder) -> None:
        self._gate, self._output = map(builder.projection, block.linears(builder.hidden_size))
        self._gates = Gates(block.function, block.size, first=0, stride=block.size)
        self._layer = block.layer

    def forward(self, x: Input, step: StepState) -> Product:
        assert step.layer_inputs is not None
        gates = self._gate.multiply(x.rounded(self._gate.rounding))
        gated = gate_heads(step.layer_inputs[self._layer], gates, self._gates, self._output.rounding)
        return self._output.multiply(gated)
