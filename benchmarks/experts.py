"""One layer of Qwen3-30B-A3B's experts, from the router to the weighted sums, against the memory limit.

Weights are random, with block scales, and so is the routing. The limit is the time to read the chosen experts once.
"""

import torch
from gpu_timing import limits_parser, microseconds, print_header, print_row, require_gpu

from fp8 import fp8_quantize
from fp8.matmul.routing import Routing
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import swiglu
from fp8.ops.routing import RoutingRule, route
from fp8_loaders.weights import LinearWeights
from fp8_server.model.blocks.projection import Execution, Projection, build_projection
from fp8_server.model.blocks.weights import Role

EXPERTS, CHOICES, HIDDEN, INNER = 128, 8, 2048, 768
DTYPE = torch.bfloat16


def random_stack(outputs: int, inputs: int, role: Role, device: torch.device) -> Projection:
    values = torch.randn(EXPERTS * outputs, inputs, dtype=DTYPE, device=device) * 0.02
    weights = LinearWeights(fp8_quantize(values, granularity=(128, 128)), activations=(1, 128), experts=EXPERTS)
    return build_projection([weights], Execution(device, DTYPE), role)


class Layer:
    def __init__(self, device: torch.device) -> None:
        scores = torch.randn(EXPERTS, HIDDEN, dtype=DTYPE, device=device) * 0.02
        self.router = build_projection([LinearWeights(scores)], Execution(device, DTYPE), Role.ROUTER)
        self.gate_up = random_stack(2 * INNER, HIDDEN, Role.INPUT, device)
        self.down = random_stack(HIDDEN, INNER, Role.OUTPUT, device)

    def run(self, x: torch.Tensor) -> Routing:
        routing = route(
            self.router.multiply(x), RoutingRule(EXPERTS, CHOICES, True), x.new_zeros(EXPERTS, dtype=torch.int32)
        )
        gate_up = self.gate_up.multiply(quantize(x, self.gate_up.rounding), routing)
        finish(self.down.multiply(swiglu(gate_up, x.dtype, self.down.rounding), routing), x.dtype)
        return routing


def main() -> None:
    parser = limits_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 256, 8192])
    args = parser.parse_args()
    device = require_gpu()
    layer = Layer(device)
    print_header(["Tokens", "Experts used", "Microseconds", "Memory limit", "Share of the limit, %"])
    for tokens in args.tokens:
        # Several inputs in turn, so that one token's few experts do not stay in the L2 cache.
        inputs = torch.randn(8, tokens, HIDDEN, dtype=DTYPE, device=device)
        used = sum(len(layer.run(x).experts.unique()) for x in inputs) / len(inputs)
        spent = microseconds(lambda inputs=inputs: [layer.run(x) for x in inputs], 4) / len(inputs)
        limit = used * 3 * HIDDEN * INNER / args.bandwidth / 1e6
        print_row([tokens, used, spent, limit, 100 * limit / spent])


if __name__ == "__main__":
    main()
