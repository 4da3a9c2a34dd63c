"""Products whose rows have the same bits in every batch, and the trials that choose their backends."""

from dataclasses import replace

import pytest
import torch

from checkpoints import relative_error
from fp8 import Fp8Linear, fp8_quantize
from fp8.matmul import dispatch
from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.backends.invariant import InvariantScaledMm, InvariantTriton, order_failure
from fp8.matmul.linear import BoundLinear
from numerics import E4M3, GPUS, KERNEL_DTYPE, ON_HOPPER, randn

CPU = torch.device("cpu")
SPEC = ProductSpec(16, 1024, E4M3, "row", "row", E4M3, torch.bfloat16, batch_invariant=True)
SCHEMES = [("row", "row"), ("tensor", "tensor"), ("row", "tensor"), ("tensor", "row"), ((128, 128), (1, 128))]


def library_that_splits_sums_from(least_rows):
    def scaled_mm(x, weight, *_, out_dtype, **__):
        tiles = [(a.double() @ b.double()).float() for a, b in zip(x.split(128, 1), weight.split(128), strict=True)]
        return (sum(tiles) if len(x) < least_rows else sum(tiles[:4]) + sum(tiles[4:])).to(out_dtype)

    return scaled_mm


@pytest.mark.parametrize(("least_rows", "failure"), [(10**6, None), (96, "a batch of 96 rows changed its bits")])
def test_the_trial_sees_a_library_that_splits_its_sums_for_some_batches(least_rows, failure, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", library_that_splits_sums_from(least_rows))

    assert order_failure(InvariantScaledMm, SPEC, CPU) == failure


def test_few_rows_stay_with_a_library_whose_order_is_not_ours(device, pretend, monkeypatch):
    pretend(GPUS["sm_89"])  # The interpreter has no dependent launch.
    monkeypatch.setattr(dispatch, "_trial_failure", lambda *_: None)
    monkeypatch.setattr(torch, "_scaled_mm", library_that_splits_sums_from(0))

    choice = dispatch.choose_backend(replace(SPEC, dtype=KERNEL_DTYPE), device)

    assert choice.few_rows == choice.many_rows == "scaled-mm"
    assert "not triton: a batch of 16 rows changed its bits" in choice.describe()


@pytest.mark.parametrize(("weights", "activations"), SCHEMES)
def test_our_kernel_in_that_order_applies_every_scale_and_the_bias_once(weights, activations, device):
    weight = fp8_quantize((randn(128, 512) * randn(128, 1, seed=1).exp()).to(device), granularity=weights)
    x = fp8_quantize((randn(3, 512, seed=2) * randn(3, 1, seed=3).exp()).to(device), granularity=activations)
    bias = 50 * randn(128, seed=4).to(device)
    spec = ProductSpec(128, 512, E4M3, weights, activations, E4M3, torch.float16, batch_invariant=True)

    result = InvariantTriton(spec, weight, bias).multiply(x).finish(torch.float32)

    wanted = x.dequantize().double() @ weight.dequantize().double().T + bias
    assert relative_error(result, wanted) < 0.001  # Hopper's FP8 units sum in about 14 bits.


@ON_HOPPER
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("weights", "activations"), SCHEMES)
def test_on_hopper_our_kernel_and_cublas_give_a_row_the_same_bits(weights, activations, dtype, device):
    weight = fp8_quantize(randn(4096, 4096).to(device), granularity=weights)
    scale = 0.0123 if activations == "tensor" else None
    layer = Fp8Linear(weight, randn(4096, seed=1).to(device), activations=activations, input_scale=scale)
    bound = BoundLinear(layer, dtype, batch_invariant=True)
    inputs = randn(11000, 4096, seed=2).to(device, dtype)

    def multiply(rows):
        return bound.multiply(bound.rounding.apply(rows)).finish(torch.float32)

    together = multiply(inputs)

    assert (bound.choice.few_rows, bound.choice.many_rows) == ("triton", "scaled-mm")
    for size, rows in ((1, 3), (13, 650), (32, 2048), (50, 100)):
        assert torch.equal(torch.cat([multiply(piece) for piece in inputs[-rows:].split(size)]), together[-rows:])
