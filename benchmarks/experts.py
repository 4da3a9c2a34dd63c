"""Microseconds for one layer of Qwen3-30B-A3B's experts, from the router to the weighted sums.

Weights are random, with block scales, and so is the routing. The limit is the time to read the chosen experts once.
"""

import torch
from gpu_timing import limits_parser, microseconds, print_header, print_row, require_gpu

from fp8 import ScaledTensor, fp8_quantize
from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import SWIGLU, activate
from fp8.ops.experts import fuse_experts
from fp8.ops.routing import RoutingRule, route
from fp8_loaders.weights import LinearWeights
from fp8_server.model.blocks.projection import Execution, Projection, build_projection
from fp8_server.model.blocks.weights import Role

EXPERTS, CHOICES, HIDDEN, INNER = 128, 8, 2048, 768
DTYPE = torch.bfloat16


def random_stack(outputs: int, inputs: int, device: torch.device) -> ScaledTensor:
    values = torch.randn(EXPERTS * outputs, inputs, dtype=DTYPE, device=device) * 0.02
    return fp8_quantize(values, granularity=(128, 128))


def projection_of(stack: ScaledTensor, role: Role) -> Projection:
    weights = LinearWeights(stack, activations=(1, 128), experts=EXPERTS)
    return build_projection([weights], Execution(stack.data.device, DTYPE), role)


class Layer:
    def __init__(self, device: torch.device) -> None:
        scores = torch.randn(EXPERTS, HIDDEN, dtype=DTYPE, device=device) * 0.02
        stacks = random_stack(2 * INNER, HIDDEN, device), random_stack(HIDDEN, INNER, device)
        self.router = build_projection([LinearWeights(scores)], Execution(device, DTYPE), Role.ROUTER)
        self.gate_up, self.down = map(projection_of, stacks, (Role.INPUT, Role.OUTPUT))
        self.fused = fuse_experts(stacks, (self.gate_up.rounding, self.down.rounding), SWIGLU, DTYPE)

    def run(self, x: torch.Tensor, fused: bool = False) -> Routing:
        counts = x.new_zeros(EXPERTS, dtype=torch.int32)
        routing = route(self.router.multiply(x), RoutingRule(EXPERTS, CHOICES, True), counts)
        rounded = quantize(x, self.gate_up.rounding)
        if fused:
            finish(Product(self.fused(rounded, routing)), DTYPE)
        else:
            inner = activate(self.gate_up.multiply(rounded, routing), SWIGLU, DTYPE, self.down.rounding)
            finish(self.down.multiply(inner, routing), DTYPE)
        return routing

    def time(self, inputs: torch.Tensor, fused: bool) -> float:
        return microseconds(lambda: [self.run(x, fused) for x in inputs], 4) / len(inputs)


def main() -> None:
    parser = limits_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 256, 1024, 8192])
    args = parser.parse_args()
    device = require_gpu()
    layer = Layer(device)
    ways = {"Small tiles": False} | ({"Fused": True} if layer.fused else {})
    print_header(["Tokens", "Experts used", "Memory limit", *ways])
    for tokens in args.tokens:
        # Several inputs in turn, so that one token's few experts do not stay in the L2 cache.
        inputs = torch.randn(8, tokens, HIDDEN, dtype=DTYPE, device=device)
        used = sum(len(layer.run(x).experts.unique()) for x in inputs) / len(inputs)
        limit = used * 3 * HIDDEN * INNER / args.bandwidth / 1e6
        print_row([tokens, used, limit, *(layer.time(inputs, fused) for fused in ways.values())])


if __name__ == "__main__":
    main()
