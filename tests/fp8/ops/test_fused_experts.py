"""The fused kernels for experts against float64, and when they are chosen."""

import pytest
import torch
from torch.nn.functional import gelu, silu

from checkpoints import relative_error
from fp8 import fp8_quantize
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.numbers.rows import quantize
from fp8.ops.activations import GEGLU, SQUARED_RELU, SWIGLU
from fp8.ops.experts import fuse_experts
from fp8.ops.routing import RoutingRule, route
from numerics import E4M3, GPUS, ON_HOPPER, randn

BLOCKS = Rounding((1, 128), E4M3, 448.0)


def stack(rows, cols, device, granularity):
    # Blocks of unlike sizes show a scale that is read from the wrong place.
    weight = randn(rows, cols) * torch.linspace(0.5, 2, cols) * torch.linspace(0.02, 0.08, rows)[:, None]
    return fp8_quantize(weight.to(device), granularity=granularity)


def stacks(experts, hidden, inner, device, granularity=(128, 128)):
    return stack(experts * 2 * inner, hidden, device, granularity), stack(experts * hidden, inner, device, granularity)


@ON_HOPPER
@pytest.mark.parametrize("tokens", [1, 70, 5000])
@pytest.mark.parametrize(
    ("activation", "function"), [(SWIGLU, silu), (GEGLU, lambda x: gelu(x, approximate="tanh"))], ids=["silu", "gelu"]
)
def test_each_pair_goes_through_its_own_expert(activation, function, tokens, device):
    experts, hidden, inner = 9, 512, 384
    weights = stacks(experts, hidden, inner, device)
    x = quantize((randn(tokens, hidden) * (randn(tokens, 1) / 2).exp()).to(device, torch.bfloat16), BLOCKS)
    logits = randn(1, tokens, experts, seed=1) + torch.linspace(-9, 2, experts)  # Some get no token, and some most.
    routing = route(Product(logits.to(device)), RoutingRule(experts, 3, True), torch.zeros(experts).int().to(device))

    actual = fuse_experts(weights, (BLOCKS, BLOCKS), activation, torch.bfloat16)(x, routing)

    wanted = torch.zeros_like(actual, dtype=torch.float64)
    matrices = zip(*(each.dequantize(torch.float64).chunk(experts) for each in weights), strict=True)
    for expert, (first, second) in enumerate(matrices):
        gate, up = (x.dequantize(torch.float64) @ first.T).chunk(2, dim=1)
        result = BLOCKS.apply((function(gate) * up).float()).dequantize(torch.float64) @ second.T
        wanted += result * (routing.weights * (routing.experts == expert))[..., None]
    # A few values near a tie take the other code. Without rounding them, the distance would be 0.026.
    assert relative_error(actual, wanted) < 0.01


def test_only_gated_experts_in_whole_blocks_on_hopper_are_fused(pretend):
    def fuses(hidden=256, inner=128, granularity=(128, 128), rounding=BLOCKS, activation=SWIGLU):
        weights = stacks(2, hidden, inner, "cpu", granularity)
        return fuse_experts(weights, (rounding, rounding), activation, torch.bfloat16) is not None

    pretend(GPUS["sm_90"])
    assert fuses()
    assert not any((fuses(hidden=384), fuses(inner=192), fuses(granularity="row")))
    assert not any((fuses(rounding=None), fuses(activation=SQUARED_RELU)))
    pretend(GPUS["sm_89"])
    assert not fuses()
