"""A mixture of experts. Each rank holds a slice of every expert."""

from dataclasses import dataclass

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, real_values
from fp8.numbers.rows import quantize
from fp8.ops.activations import swiglu
from fp8.ops.routing import route
from fp8_server.model.blocks.base import Block, Builder
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Role


@dataclass(frozen=True, slots=True)
class Experts(Block):
    count: int
    choices: int  # Experts per token.
    inner_size: int
    renormalize: bool  # Whether a token's weights add up to 1 over its own experts, and not over all.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        inner = Features(self.inner_size, name="features in an expert")
        router = Linear(f"{self.module}.gate", (Features(self.count),), hidden)
        return (
            LinearGroup("router", Role.ROUTER, (router,)),
            LinearGroup("gate_up", Role.INPUT, self._stack(self.projections[:2], inner, hidden), self.choices),
            LinearGroup("down", Role.OUTPUT, self._stack(self.projections[2:], hidden, inner), self.choices),
        )

    def build(self, builder: Builder) -> "ExpertsModule":
        return ExpertsModule(self, builder)

    def _stack(self, names: tuple[str, ...], outputs: Features, inputs: Features) -> tuple[Linear, ...]:
        return tuple(
            Linear(f"{self.module}.experts.{expert}.{name}", (outputs,), inputs, expert=expert)
            for expert in range(self.count)
            for name in names
        )


class ExpertsModule:
    rounding: Rounding | None = None  # The router and the experts round the same input in different ways.

    def __init__(self, block: Experts, builder: Builder) -> None:
        self._block = block
        self._router, self._gate_up, self._down = map(builder.projection, block.linears(builder.hidden_size))

    def forward(self, x: Activations, step: StepState) -> Product:
        x = real_values(x)
        scores = self._router.multiply(quantize(x, self._router.rounding))
        routing = route(scores, self._block.choices, self._block.renormalize)
        gate_up = self._gate_up.multiply(quantize(x, self._gate_up.rounding), routing)
        return self._down.multiply(swiglu(gate_up, x.dtype, self._down.rounding), routing)
