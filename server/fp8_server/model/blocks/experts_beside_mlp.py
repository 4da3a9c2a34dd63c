"""Gemma 4's mixture: experts and a dense MLP side by side, each between two norms of its own."""

from dataclasses import dataclass

from fp8.numbers.product import Product
from fp8.ops.activations import activate
from fp8.ops.norms import Norm, add_norm, sum_of_norms
from fp8.ops.routing import route
from fp8_server.model.blocks.base import Builder, Input, Module
from fp8_server.model.blocks.experts import Experts
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.state import StepState
from fp8_server.model.blocks.weights import LinearGroup, Parameter

# The branch's own norm is the one before the MLP.
_NORMS = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
_ROUTER_WEIGHT, _GAINS = "router.scale", "router.per_expert_scale"


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    mlp: Mlp
    norm: RmsNorm
    hidden_size: int
    module: str = ""
    router_name: str = "router.proj"

    def linears(self, hidden_size: int) -> tuple[LinearGroup, ...]:
        return *Experts.linears(self, hidden_size), *self.mlp.linears(hidden_size)

    def parameters(self) -> tuple[Parameter, ...]:
        return (
            *(self.norm.parameter(module, self.hidden_size) for module in _NORMS),
            Parameter(_ROUTER_WEIGHT, (self.hidden_size,), float32=True),
            Parameter(_GAINS, (self.rule.experts,), float32=True),
        )

    def build(self, builder: Builder) -> Module:
        return ExpertsBesideMlpModule(self, builder)


class ExpertsBesideMlpModule:
    def __init__(self, block: ExpertsBesideMlp, builder: Builder) -> None:
        self._rule = block.rule
        self._activation = block.activation
        self._dtype = builder.execution.dtype
        self._mlp = block.mlp.build(builder)
        self._router, self._gate_up, self._down = map(builder.projection, block.linears(builder.hidden_size)[:3])
        self._before, self._after_mlp, self._after = (block.norm.build(module, builder) for module in _NORMS)
        self._router_norm = Norm(builder.tensor(_ROUTER_WEIGHT) * block.hidden_size**-0.5, block.norm.eps)
        self._gains = builder.tensor(_GAINS)

    def forward(self, x: Input, step: StepState) -> Product:
        dense = self._mlp.forward(x, step)  # First, since it brings the residual up to date.
        logits = self._router.multiply(add_norm(x.residual, None, self._router_norm, self._router.rounding))
        routing = route(logits, self._rule, step.zeros.take(self._rule.experts), gains=self._gains)
        gate_up = self._gate_up.multiply(add_norm(x.residual, None, self._before, self._gate_up.rounding), routing)
        routed = self._down.multiply(activate(gate_up, self._activation, self._dtype, self._down.rounding), routing)
        return sum_of_norms(dense, routed, (self._after_mlp, self._after))
