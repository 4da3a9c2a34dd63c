"""Routing and the experts' product, in Triton and in torch, against float64."""

import pytest
import torch

from checkpoints import relative_error
from fp8 import Fp8Linear, ScaledTensor, fp8_quantize
from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.experts import ExpertProduct
from fp8.matmul.kernel import Matmul
from fp8.numbers.kernels import rows as row_kernel
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.numbers.rows import quantize_by_choice_torch
from fp8.ops.routing import RoutingRule, Shared, route_torch
from fp8.ops.routing import kernel as routing_kernel
from numerics import E4M3, GPUS, KERNEL_DTYPE, ON_GPU, nearest, randn, real_values

# The result is rounded to 16 bits once, and Hopper's FP8 sums add less.
LIMIT = 0.003
SMALL, QWEN3_30B, NEMOTRON_NANO = (5, 2, 64, 192), (128, 8, 1536, 2048), (16, 6, 2688, 1856)
SCHEMES = {
    "static": ("row", "row"),
    "static-alike": ("row", "row"),
    "dynamic": ("row", "row"),
    "block": ((64, 128), (1, 128)),
    "one-scale": ("tensor", "row"),
    "weight-only": ("row", None),
}


def route(logits, rule, correction=None, gains=None):
    zeros = torch.zeros(rule.stacked_experts, dtype=torch.int32, device=logits.parts.device)
    return routing_kernel.route(logits, rule, zeros, correction, gains)


def routed(tokens, experts, choices, device):
    """The last expert gets no token, and the first gets all."""
    logits = randn(1, tokens, experts, seed=3)
    logits[..., 0], logits[..., -1] = 4, -30
    return route(Product(logits.to(device)), RoutingRule(experts, choices, True))


def exact(inputs, weights, routing):
    inputs = inputs.repeat(routing.experts.numel() // len(inputs), 1)
    chosen = routing.experts.flatten()
    sums = inputs.new_zeros(len(chosen), weights.shape[1])
    for expert, weight in enumerate(weights):
        sums[chosen == expert] = inputs[chosen == expert] @ weight.T
    return sums.unflatten(0, routing.experts.shape)


@pytest.mark.parametrize("shared", Shared)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "choices"), [(5, 3), (8, 8), (128, 8)])
def test_routing_matches_the_reference_and_lists_every_pair_once(experts, choices, renormalize, shared, device):
    logits = Product(randn(1, 7, experts + (shared == Shared.GATED)).to(device) * 3)
    rule = RoutingRule(experts, choices, renormalize, shared)

    routing, wanted = route(logits, rule), route_torch(logits, rule)

    assert torch.equal(routing.experts, wanted.experts)
    torch.testing.assert_close(routing.weights, wanted.weights)
    for expert, (count, members) in enumerate(zip(routing.counts, routing.members, strict=True)):
        assert sorted(members[:count].tolist()) == (wanted.experts.flatten() == expert).nonzero()[:, 0].tolist()


def test_each_experts_gain_multiplies_its_renormalized_weight_and_leaves_the_choice_alone(device):
    logits, gains = Product(randn(1, 7, 12).to(device)), randn(12, seed=1).to(device)
    rule = RoutingRule(12, 3, True)
    plain = route_torch(logits, rule)

    for routing in (route(logits, rule, gains=gains), route_torch(logits, rule, gains=gains)):
        assert torch.equal(routing.experts, plain.experts)
        torch.testing.assert_close(routing.weights, plain.weights * gains[plain.experts])


@pytest.mark.parametrize("sigmoid", [True, False])
@pytest.mark.parametrize(
    ("experts", "choices", "groups", "kept"), [(15, 4, 3, 2), (12, 6, 6, 3), (256, 8, 8, 4), (160, 22, 1, 1)]
)
def test_corrected_choices_within_groups_match_the_reference(experts, choices, groups, kept, sigmoid, device):
    logits, correction = Product(randn(2, 5, experts).to(device)), randn(experts, seed=1).to(device) / 4 - 0.8
    rule = RoutingRule(experts, choices, sigmoid, Shared.WHOLE, sigmoid, groups, kept, scale=2.5)

    routing, wanted = route(logits, rule, correction), route_torch(logits, rule, correction)

    assert torch.equal(routing.experts, wanted.experts)
    torch.testing.assert_close(routing.weights, wanted.weights)
    assert not torch.equal(wanted.experts, route_torch(logits, rule).experts)
    assert all(len((chosen // (experts // groups)).unique()) <= kept for chosen in wanted.experts[:-1].T)


def test_sigmoids_that_are_all_zero_or_nan_still_give_distinct_experts(device):
    logits = torch.full((1, 2, 9), -200.0, device=device)
    logits[0, 1, 7] = torch.nan

    routing = route(Product(logits), RoutingRule(9, 6, True, sigmoid=True, groups=3, kept_groups=2))

    assert [sorted(chosen) for chosen in routing.experts.T.tolist()] == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, 8]]
    assert not routing.weights[:, 0].any()
    assert routing.weights[:, 1].isnan().all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_within_the_tables(poison, device):
    logits = randn(1, 3, 5).to(device)
    logits[0, 1, 2] = poison

    routing = route(Product(logits), RoutingRule(5, 3, True))

    assert len(set(routing.experts[:, 1].tolist()) & set(range(5))) == 3
    assert routing.weights.isnan().any(0).tolist() == [False, True, False]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("backend", "sizes", "token_counts"),
    [
        ("reference", SMALL, [1, 19]),
        ("triton", SMALL, [1, 19]),
        pytest.param("triton", QWEN3_30B, [1, 256, 500, 2000], marks=ON_GPU),
        pytest.param("triton", NEMOTRON_NANO, [1, 100], marks=ON_GPU),
        pytest.param("as on sm_80", SMALL, [1, 200], marks=ON_GPU),
    ],
)
def test_each_pair_meets_its_own_experts_weight_and_scales(scheme, backend, sizes, token_counts, device, pretend):
    (experts, choices, outputs, inputs), (granularity, activations) = sizes, SCHEMES[scheme]
    if backend == "as on sm_80":
        pretend(GPUS["sm_80"])
    sizes_by_expert = torch.linspace(0.01, 0.2, experts, device=device)
    values = randn(outputs, inputs).to(device)[None] * sizes_by_expert[:, None, None]
    weight = fp8_quantize(values.roll(1, 2).cumsum(0).flatten(0, 1) / experts, granularity=granularity)
    input_scales = sizes_by_expert / 10 if scheme == "static" else None  # The smallest make inputs saturate.
    options = {"activations": activations, "input_scale": 0.01 if scheme == "static-alike" else None}
    layer = Fp8Linear(weight, backend=backend.replace("as on sm_80", "auto"), **options)
    product = ExpertProduct.fp8(layer, experts, input_scales, KERNEL_DTYPE)
    real_weights = real_values(weight).unflatten(0, (experts, outputs))

    for tokens in token_counts:
        routing = routed(tokens, experts, choices, device)
        for rows in [tokens * choices] if input_scales is not None else [tokens, tokens * choices]:
            plain = randn(rows, inputs, seed=1).to(device, KERNEL_DTYPE)
            if product.rounds_by_expert:
                x = row_kernel.quantize_by_choice(plain, product.rounding, routing.experts.flatten())
            else:
                x = row_kernel.quantize(plain, product.rounding)
            real = real_values(x) if isinstance(x, ScaledTensor) else x.double()
            if input_scales is not None and isinstance(x, ScaledTensor):
                own = input_scales[routing.experts.flatten(), None].double()
                assert relative_error(real, nearest(plain / own, E4M3) * own) < 0.002  # A rare tie may tip.
            wanted = exact(real, real_weights, routing)

            weighted = rows > tokens
            actual = product.multiply(x, routing, weighted=weighted)
            assert relative_error(actual, wanted * routing.weights[..., None] if weighted else wanted) < LIMIT


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_16_bit_experts(backend, device):
    weight, x = (randn(*shape).to(device, KERNEL_DTYPE) for shape in ((5 * 70, 100), (40, 100)))
    routing = routed(40, 5, 2, device)

    actual = ExpertProduct.dense(weight, 5, backend).multiply(x, routing, weighted=False)

    assert relative_error(actual, exact(x.double(), weight.double().view(5, 70, 100), routing)) < LIMIT


@pytest.mark.parametrize("backend", ["scaled-mm", "fbgemm"])
def test_a_forced_backend_without_an_experts_product_is_an_error(backend, pretend):
    pretend(GPUS["sm_90"])
    layer = Fp8Linear(fp8_quantize(randn(64, 32)), backend=backend)

    with pytest.raises(ValueError, match="no product for a stack of experts"):
        ExpertProduct.fp8(layer, 2, None, torch.bfloat16)


def test_a_row_is_rounded_for_each_of_its_choices_with_that_choices_scale(device):
    x, choices = randn(3, 100).to(device, KERNEL_DTYPE), torch.tensor([2, 0, 0, 1, 3, 2], device=device).int()
    rounding = Rounding("row", E4M3, 448.0, torch.tensor([[0.001], [0.01], [0.3], [2.0]], device=device))

    actual, wanted = row_kernel.quantize_by_choice(x, rounding, choices), quantize_by_choice_torch(x, rounding, choices)

    assert torch.equal(actual.dequantize(), wanted.dequantize())


def test_two_unfinished_products_are_added(device):
    first = Product(randn(3, 2, 1100).to(device, KERNEL_DTYPE))
    second = Product(*(randn(*shape, seed=1).to(device) for shape in ((1, 2, 1100), (2, 1), (1100, 1), (1100,))))

    total = row_kernel.add(first, second, torch.float32)

    torch.testing.assert_close(total.parts[0], first.finish(torch.float32) + second.finish(torch.float32))


@pytest.mark.parametrize("inputs", [1024, pytest.param(2688, marks=ON_GPU), pytest.param(3712, marks=ON_GPU)])
@pytest.mark.parametrize("stored", [KERNEL_DTYPE, torch.float32])
@pytest.mark.parametrize("rows", [1, 40, 130])
def test_a_routers_weight_of_odd_size_gives_float32_sums(rows, stored, inputs, device):
    weight, x = randn(33, inputs).to(device, stored), randn(rows, inputs, seed=1).to(device, KERNEL_DTYPE)
    spec = ProductSpec(33, inputs, stored, "tensor", None, stored, KERNEL_DTYPE)

    sums = Matmul(spec, weight, None, exact=True)(x).finish(torch.float32)

    assert relative_error(sums, x.double() @ weight.double().T) < 1e-5
