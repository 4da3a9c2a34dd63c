"""Each fused kernel against its unfused reference."""

import pytest
import torch

from checkpoints import relative_error
from fp8 import ScaledTensor, fp8_quantize
from fp8.numbers.kernels import rows as row_kernel
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding
from fp8.ops.activations import (
    GEGLU,
    SQUARED_RELU,
    SWIGLU,
    Function,
    Gates,
    activate_torch,
    gate_heads_torch,
    soft_cap_torch,
)
from fp8.ops.activations import kernel as activation_kernel
from fp8.ops.norms import Norm, NormedUpdate, add_norm_torch, sum_of_norms_torch
from fp8.ops.norms import kernel as norm_kernel
from numerics import E4M3, E5M2, FNUZ, KERNEL_DTYPE, ON_GPU, finite_values, randn, same_bytes

ROUNDINGS = ["none", "static", "row", "bounded", "group", "power-of-two", "tensor"]


def rounding_called(name, device, dtype=E4M3):
    limit = torch.finfo(dtype).max
    return {
        "none": None,
        "static": Rounding("tensor", dtype, limit, torch.full((1, 1), 0.003, device=device)),
        "row": Rounding("row", dtype, limit),
        "bounded": Rounding("row", dtype, limit, upper_bound=1.5),
        "group": Rounding((1, 128), dtype, limit),
        "power-of-two": Rounding((1, 128), dtype, limit, power_of_two=True),
        "tensor": Rounding("tensor", dtype, limit),
    }[name]


def unfinished(form, rows, cols, device):
    if form == "split":
        return Product(randn(4, rows, cols).to(device) / 2)
    scales = (randn(rows, 1, seed=1).abs() + 0.5) / 1000, randn(cols, 1, seed=2).abs() + 0.5
    sums, bias = (randn(1, rows, cols) * 1000).to(device, KERNEL_DTYPE), randn(cols, seed=3).to(device, KERNEL_DTYPE)
    return Product(sums, *(scale.to(device) for scale in scales), bias)


def assert_same_but_for_float32_rounding(actual, wanted):
    if not isinstance(wanted, ScaledTensor):
        assert actual.dtype == wanted.dtype
        assert relative_error(actual, wanted) < 5e-4  # A few values fall on the other side of a 16-bit tie.
        return
    assert actual.granularity == wanted.granularity
    torch.testing.assert_close(actual.scale, wanted.scale, rtol=1e-5, atol=0)
    steps = (actual.data.view(torch.uint8).int() - wanted.data.view(torch.uint8).int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [E4M3, FNUZ, E5M2])
@pytest.mark.parametrize("name", ROUNDINGS[1:])
def test_the_kernel_rounds_bit_for_bit_like_fp8_quantize(name, dtype, device):
    rows = 2048 if device.type == "cuda" else 6
    x = (randn(rows, 1100) * randn(rows, 1100, seed=1).mul(3).exp()).clamp(-6e4, 6e4).to(device, KERNEL_DTYPE)
    x[0], x[1, :200] = 0, -0.0
    rounding = rounding_called(name, device, dtype)

    actual = row_kernel.quantize(x, rounding)

    options = {"granularity": rounding.granularity, "power_of_two": rounding.power_of_two, "dtype": dtype}
    wanted = fp8_quantize(x, rounding.scale, rounding.upper_bound, **options)
    assert torch.equal(actual.scale, wanted.scale)
    assert same_bytes(actual.data, wanted.data)


@pytest.mark.parametrize("dtype", [E4M3, FNUZ, E5M2])
def test_ties_overflow_and_nan_round_like_fp8_quantize(dtype, device):
    values = finite_values(dtype)
    x = torch.cat((values, (values[1:] + values[:-1]) / 2, torch.tensor([1e9, -torch.inf, -1e-30, torch.nan]))) * 3
    x, scale = x.float().to(device)[None], torch.full((1, 1), 3.0, device=device)

    actual = row_kernel.quantize(x, Rounding("tensor", dtype, values.max().item(), scale)).data.float()

    torch.testing.assert_close(actual, fp8_quantize(x, scale, dtype=dtype).data.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ROUNDINGS[:-1])
@pytest.mark.parametrize("form", ["split", "unscaled"])
@pytest.mark.parametrize(("rows", "cols"), [(3, 1100), pytest.param(300, 14336, marks=ON_GPU)])
def test_swiglu(name, form, rows, cols, device):
    arguments = (unfinished(form, rows, 2 * cols, device), SWIGLU, KERNEL_DTYPE, rounding_called(name, device))

    assert_same_but_for_float32_rounding(activation_kernel.activate(*arguments), activate_torch(*arguments))


@pytest.mark.parametrize("name", ["none", "row", "group"])
@pytest.mark.parametrize("activation", [GEGLU, SQUARED_RELU])
def test_other_activations(activation, name, device):
    arguments = (unfinished("unscaled", 3, 2200, device), activation, KERNEL_DTYPE, rounding_called(name, device))

    assert_same_but_for_float32_rounding(activation_kernel.activate(*arguments), activate_torch(*arguments))


@pytest.mark.parametrize(
    "gates",
    [
        Gates(Function.SIGMOID, 80, 80, 160),
        Gates(Function.GELU, 240, 0, 240),
        Gates(Function.SIGMOID, 80, 360, 80),
        Gates(Function.SOFTPLUS, 80, 597, 1, one_per_head=True),
    ],
)
def test_heads_are_gated_from_any_place_in_a_product(gates, device):
    heads = randn(3, 240, seed=6).to(device, KERNEL_DTYPE)
    arguments = (heads, unfinished("unscaled", 3, 600, device), gates, rounding_called("row", device))

    assert_same_but_for_float32_rounding(activation_kernel.gate_heads(*arguments), gate_heads_torch(*arguments))


def test_a_soft_cap_bounds_any_score_and_keeps_nan(device):
    scores = randn(1, 3, 1100).to(device) * 50
    scores[0, 0, :4] = torch.tensor([1e30, -1e30, 0, torch.nan])

    capped = activation_kernel.soft_cap(Product(scores), 0.5, 30.0)

    # The kernel takes a difference of numbers near the cap, which float32 holds to about 4e-6.
    torch.testing.assert_close(capped, soft_cap_torch(Product(scores), 0.5, 30.0), rtol=0, atol=5e-5, equal_nan=True)


@pytest.mark.parametrize("name", ROUNDINGS[:-1])
@pytest.mark.parametrize("form", [None, "split", "unscaled"])
@pytest.mark.parametrize(("rows", "cols"), [(3, 1100), pytest.param(300, 4096, marks=ON_GPU)])
def test_add_norm(name, form, rows, cols, device):
    before = randn(rows, cols, seed=4).to(device, KERNEL_DTYPE)
    update, norm = form and unfinished(form, rows, cols, device), Norm(randn(cols, seed=5).to(before), 1e-2)
    residual, wanted_residual = before.clone(), before.clone()
    add_norm_torch(wanted_residual, update, norm, None)

    actual = norm_kernel.add_norm(residual, update, norm, rounding_called(name, device))

    assert_same_but_for_float32_rounding(residual, wanted_residual)
    assert_same_but_for_float32_rounding(actual, add_norm_torch(residual, None, norm, rounding_called(name, device)))


def test_a_norm_can_give_its_result_both_plain_and_rounded(device):
    residual, norm = randn(3, 200).to(device, KERNEL_DTYPE), Norm(randn(200, seed=1).to(device), 1e-5)
    rounding = rounding_called("row", device)

    plain, rounded = norm_kernel.add_norm_twice(residual, None, norm, rounding)

    assert_same_but_for_float32_rounding(plain, add_norm_torch(residual, None, norm, None))
    assert_same_but_for_float32_rounding(rounded, add_norm_torch(residual, None, norm, rounding))


@pytest.mark.parametrize(("gain", "normalized"), [(None, True), (0.3, True), (0.3, False)])
def test_an_update_can_have_its_own_norm_and_a_gain_on_the_sum(gain, normalized, device):
    residual = randn(3, 1100, seed=4).to(device, KERNEL_DTYPE)
    norm = Norm(randn(1100, seed=5).to(residual), 1e-2) if normalized else None
    own_norm = Norm(randn(1100, seed=6).to(device), 0.5)
    update = NormedUpdate(unfinished("unscaled", 3, 1100, device), own_norm, gain and torch.tensor([gain]).to(device))
    wanted_residual = residual.clone()
    add_norm_torch(wanted_residual, update, None, None)
    rounding = rounding_called("row", device)

    actual = norm_kernel.add_norm(residual, update, norm, rounding)

    assert_same_but_for_float32_rounding(residual, wanted_residual)
    assert_same_but_for_float32_rounding(actual, add_norm_torch(residual, None, norm, rounding))


def test_two_results_are_added_after_their_own_norms(device):
    products = [unfinished(form, 3, 1100, device) for form in ("split", "unscaled")]
    norms = Norm(randn(1100, seed=5).to(device), 0.1), Norm(randn(1100, seed=6).to(device, KERNEL_DTYPE), 0.5)

    actual = norm_kernel.sum_of_norms(*products, norms)

    assert relative_error(actual.parts, sum_of_norms_torch(*products, norms).parts) < 1e-6
