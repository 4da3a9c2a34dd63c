"""A mixture of experts. Each rank holds a slice of every expert."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from fp8.numbers.product import Product
from fp8.numbers.rounding import real_values
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import swiglu
from fp8.ops.routing import RoutingRule, Shared, route
from fp8_server.model.blocks.base import Block, Builder, Input
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """An MLP that every token goes through beside its own experts."""

    mlp: Mlp
    gate_module: str | None = None  # Weights its result by the sigmoid of this module's one output.


@dataclass(frozen=True, slots=True)
class Experts(Block):
    rule: RoutingRule
    inner_size: int
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: SharedExpert | None = None
    correction: str | None = None  # The tensor that is added to the experts' shares for the choice alone.

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        inner = Features(self.inner_size, name="features in an expert")
        router = [Linear(f"{self.module}.gate", (Features(self.rule.experts),), hidden)]
        if self.shared and self.shared.gate_module:
            router.append(Linear(self.shared.gate_module, (Features(1),), hidden))
        rows = self.rule.choices + bool(self.rule.shared)
        return (
            LinearGroup("router", Role.ROUTER, tuple(router)),
            LinearGroup("gate_up", Role.INPUT, self._stack(self.projections[:2], inner, hidden), rows),
            LinearGroup("down", Role.OUTPUT, self._stack(self.projections[2:], hidden, inner), rows),
            *(self.shared.mlp.linears(hidden_size) if self.shared and not self.rule.shared else ()),
        )

    def parameters(self) -> tuple[Parameter, ...]:
        return (Parameter(self.correction, (self.rule.experts,), float32=True),) if self.correction else ()

    def optimized_for(self, prefix: str, dtypes: Mapping[str, str]) -> Self:
        """A shared expert in the others' shape and format joins their stack, which saves its launches."""
        if self.shared is None or self.shared.mlp.inner_size != self.inner_size:
            return self
        for name in self.projections:
            routed = dtypes.get(f"{prefix}{self.module}.experts.0.{name}.weight")
            if routed != dtypes.get(f"{prefix}{self.shared.mlp.module}.{name}.weight"):
                return self
        return replace(self, rule=replace(self.rule, shared=Shared.GATED if self.shared.gate_module else Shared.WHOLE))

    def build(self, builder: Builder) -> "ExpertsModule":
        return ExpertsModule(self, builder)

    def _stack(self, names: tuple[str, ...], outputs: Features, inputs: Features) -> tuple[Linear, ...]:
        experts = [f"{self.module}.experts.{expert}" for expert in range(self.rule.experts)]
        if self.shared and self.rule.shared:
            experts.append(self.shared.mlp.module)
        return tuple(
            Linear(f"{expert}.{name}", (outputs,), inputs, expert=index)
            for index, expert in enumerate(experts)
            for name in names
        )


class ExpertsModule:
    def __init__(self, block: Experts, builder: Builder) -> None:
        self._rule = block.rule
        self._correction = builder.tensor(block.correction) if block.correction else None
        self._dtype = builder.execution.dtype
        self._router, self._gate_up, self._down = map(builder.projection, block.linears(builder.hidden_size)[:3])
        self._apart = block.shared.mlp.build(builder) if block.shared and not block.rule.shared else None

    def forward(self, x: Input, step: StepState) -> Product:
        if self._apart is None:
            for_router, for_experts = x.for_both(self._router, self._gate_up)
        else:
            plain = real_values(x.rounded(None))
            for_router, for_experts = quantize(plain, self._router.rounding), quantize(plain, self._gate_up.rounding)
        logits = self._router.multiply(for_router)
        routing = route(logits, self._rule, step.zeros.take(self._rule.stacked_experts), self._correction)
        gate_up = self._gate_up.multiply(for_experts, routing)
        routed = self._down.multiply(swiglu(gate_up, self._dtype, self._down.rounding), routing)
        if self._apart is None:
            return routed
        shared = finish(self._apart.multiply(quantize(plain, self._apart.rounding)), torch.float32)
        if logits.shape[1] > self._rule.experts:
            shared *= finish(logits, torch.float32)[:, -1:].sigmoid()
        return Product((shared + finish(routed, torch.float32))[None])
