"""A mixture of experts. Each rank holds a slice of every expert."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.numbers.rows import add, finish, quantize
from fp8.ops.activations import SWIGLU, Activation, activate
from fp8.ops.experts import FusedExperts, fuse_experts
from fp8.ops.norms import add_norm_twice
from fp8.ops.routing import RoutingRule, Shared, route
from fp8_server.model.blocks.base import Block, Builder, Input, Module
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import Features, Linear, LinearGroup, Parameter, Role


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """An MLP that every token goes through beside its own experts."""

    mlp: Mlp
    gate_module: str | None = None  # Weights its result by the sigmoid of this module's one output.


@dataclass(frozen=True, slots=True)
class LatentSpace:
    """The routed experts work on fewer features than the residual has, between two products that all of them share."""

    size: int
    entry_module: str
    exit_module: str
    bias: bool = False

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        """Every rank has both in whole."""
        hidden, latent = Features(hidden_size), Features(self.size)
        return (
            LinearGroup("to_latent", Role.INPUT, (Linear(self.entry_module, (latent,), hidden, self.bias),)),
            LinearGroup("from_latent", Role.INPUT, (Linear(self.exit_module, (hidden,), latent, self.bias),)),
        )


@dataclass(frozen=True, slots=True)
class Experts(Block):
    rule: RoutingRule
    inner_size: int
    module: str = "mlp"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # Without the first if nothing is gated.
    shared: SharedExpert | None = None
    correction: str | None = None  # The tensor that is added to the experts' shares for the choice alone.
    activation: Activation = SWIGLU
    latent: LatentSpace | None = None
    router_name: str = "gate"  # Within `module`, which is empty for the layer itself.

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        hidden = Features(hidden_size)
        inner = Features(self.inner_size, name="features in an expert")
        router = [Linear(self._within(self.router_name), (Features(self.rule.experts),), hidden)]
        if self.shared and self.shared.gate_module:
            router.append(Linear(self.shared.gate_module, (Features(1),), hidden))
        outer = Features(self.latent.size) if self.latent else hidden
        return (
            LinearGroup("router", Role.ROUTER, tuple(router)),
            LinearGroup("gate_up", Role.INPUT, self._stack(self.projections[:-1], inner, outer)),
            LinearGroup("down", Role.OUTPUT, self._stack(self.projections[-1:], outer, inner)),
            *(self.latent.linears(hidden_size) if self.latent else ()),
            *(self.shared.mlp.linears(hidden_size) if self.shared and not self.rule.shared else ()),
        )

    def parameters(self) -> tuple[Parameter, ...]:
        return (Parameter(self.correction, (self.rule.experts,), float32=True),) if self.correction else ()

    def optimized_for(self, prefix: str, dtypes: Mapping[str, str]) -> Self:
        """A shared expert in the others' shape and format joins their stack, which saves its launches."""
        if self.shared is None or self.shared.mlp.inner_size != self.inner_size or self.shared.mlp.bias or self.latent:
            return self
        for name in self.projections:
            routed = dtypes.get(prefix + self._within(f"experts.0.{name}.weight"))
            if routed != dtypes.get(f"{prefix}{self.shared.mlp.module}.{name}.weight"):
                return self
        return replace(self, rule=replace(self.rule, shared=Shared.GATED if self.shared.gate_module else Shared.WHOLE))

    def build(self, builder: Builder) -> Module:
        return ExpertsModule(self, builder)

    def _within(self, name: str) -> str:
        return f"{self.module}.{name}".removeprefix(".")

    def _stack(self, names: tuple[str, ...], outputs: Features, inputs: Features) -> tuple[Linear, ...]:
        experts = [self._within(f"experts.{expert}") for expert in range(self.rule.experts)]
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
        self._activation = block.activation
        self._latent = [*map(builder.projection, block.latent.linears(builder.hidden_size))] if block.latent else None
        self._apart = block.shared.mlp.build(builder) if block.shared and not block.rule.shared else None
        self._fused = self._fuse(block.linears(builder.hidden_size)[1:3], builder)

    def forward(self, x: Input, step: StepState) -> Product:
        first = self._latent[0] if self._latent else self._gate_up
        if self._apart is None:
            for_router, for_experts = x.for_both(self._router, first)
            return self._through_experts(for_experts, self._router.multiply(for_router), step)
        plain, for_shared = add_norm_twice(*x, self._apart.rounding)
        logits = self._router.multiply(quantize(plain, self._router.rounding))
        shared = self._apart.multiply(for_shared)
        if logits.shape[1] > self._rule.experts:
            shared = Product(finish(shared, torch.float32)[None], finish(logits, torch.float32)[:, -1:].sigmoid())
        return add(self._through_experts(quantize(plain, first.rounding), logits, step), shared, self._dtype)

    def _through_experts(self, x: Activations, logits: Product, step: StepState) -> Product:
        routing = route(logits, self._rule, step.zeros.take(self._rule.stacked_experts), self._correction)
        if self._latent:
            x = quantize(finish(self._latent[0].multiply(x), self._dtype), self._gate_up.rounding)
        if self._fused and self._fused.suits(x, routing):
            routed = Product(self._fused(x, routing))
        else:
            inner = activate(self._gate_up.multiply(x, routing), self._activation, self._dtype, self._down.rounding)
            routed = self._down.multiply(inner, routing)
        if self._latent is None:
            return routed
        return self._latent[1].multiply(quantize(finish(routed, self._dtype), self._latent[1].rounding))

    def _fuse(self, groups: tuple[LinearGroup, ...], builder: Builder) -> FusedExperts | None:
        gate_up, down = (builder.weights.linears[builder.prefix + group.name] for group in groups)
        if builder.execution.collectives or builder.execution.backend == "reference" or len(gate_up) > 1:
            return None
        roundings = (self._gate_up.rounding, self._down.rounding)
        fused = fuse_experts((gate_up[0].weight, down[0].weight), roundings, self._activation, self._dtype)
        return fused._replace(least_mean_pairs=0) if fused and builder.execution.batch_invariant else fused
