"""The MLP."""

from dataclasses import dataclass

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.ops.activations import SWIGLU, Activation, activate
from fp8_server.model.blocks.adapters import Adapted
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Role


@dataclass(frozen=True, slots=True)
class Mlp(Block):
    inner_size: int
    bias: bool = False
    stored_fused: bool = False
    module: str = "mlp"
    group_prefix: str = ""  # Sets its groups apart from those of another MLP in the layer.
    activation: Activation = SWIGLU  # Unless it is gated, there is no gate_proj.

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        inner = Features(self.inner_size, name="MLP features")
        outputs: dict[str, tuple[Features, ...]] = {"gate_proj": (inner,), "up_proj": (inner,)}
        if not self.activation.gated:
            del outputs["gate_proj"]
        elif self.stored_fused:
            outputs = {"gate_up_proj": (inner, inner)}
        gate_up = tuple(Linear(f"{self.module}.{name}", each, hidden, self.bias) for name, each in outputs.items())
        down = Linear(f"{self.module}.down_proj", (hidden,), inner, self.bias)
        return (
            LinearGroup(f"{self.group_prefix}gate_up", Role.INPUT, gate_up),
            LinearGroup(f"{self.group_prefix}down", Role.OUTPUT, (down,)),
        )

    def build(self, builder: Builder) -> "MlpModule":
        return MlpModule(self, builder)


class MlpModule:
    def __init__(self, block: Mlp, builder: Builder) -> None:
        self._gate_up, self._down = map(builder.projection, block.linears(builder.hidden_size))
        self.rounding = self._gate_up.rounding
        self._activation = block.activation
        self._dtype = builder.execution.dtype

    def forward(self, x: Input, step: StepState) -> Product:
        return self.multiply(x.rounded(self.rounding))

    def multiply(self, x: Activations) -> Product:
        if isinstance(self._gate_up, Adapted):
            inner = self._gate_up.activated(x, self._activation, self._down.rounding)
        else:
            inner = activate(self._gate_up.multiply(x), self._activation, self._dtype, self._down.rounding)
        return self._down.multiply(inner)
