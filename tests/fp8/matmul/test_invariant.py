"""Products whose rows have the same bits in every batch, and the trials that choose their backends."""

from dataclasses import replace

import pytest
import torch

from checkpoints import relative_error
from fp8 import Fp8Linear, ScaledTensor, fp8_quantize
from fp8.matmul import dispatch
from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.backends.invariant import InvariantScaledMm, InvariantTriton, order_failure
from fp8.matmul.kernel import Matmul
from fp8.matmul.linear import BoundLinear
from fp8.matmul.tiling import launch_settings
from numerics import E4M3, GPUS, KERNEL_DTYPE, ON_HOPPER, randn

CPU = torch.device("cpu")
SPEC = ProductSpec(16, 1024, E4M3, "row", "row", E4M3, torch.bfloat16, batch_invariant=True)
SCHEMES = [("row", "row"), ("tensor", "tensor"), ("row", "tensor"), ("tensor", "row"), ((128, 128), (1, 128))]


def exact_tile(x, weight):
    return (x.double() @ weight.double()).float()


def our_tile(x, weight):
    one = torch.ones(1, 1, device=x.device)
    spec = ProductSpec(weight.shape[1], 128, E4M3, "tensor", "tensor", E4M3, torch.float32)
    return Matmul(spec, ScaledTensor(weight.T.contiguous(), one), None)(ScaledTensor(x.contiguous(), one)).parts[0]


def library_that_splits_sums_from(least_rows, multiply=exact_tile):
    def scaled_mm(x, weight, *_, out_dtype, **__):
        tiles = list(map(multiply, x.split(128, 1), weight.split(128)))
        return (sum(tiles) if len(x) < least_rows else sum(tiles[:4]) + sum(tiles[4:])).to(out_dtype)

    return scaled_mm


@pytest.mark.parametrize(("least_rows", "failure"), [(10**6, None), (96, "a batch of 96 rows changed its bits")])
def test_the_trial_sees_a_library_that_splits_its_sums_for_some_batches(least_rows, failure, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", library_that_splits_sums_from(least_rows))

    assert order_failure(InvariantScaledMm, SPEC, CPU) == failure


@pytest.fixture
def choose(device, pretend, monkeypatch):
    def beside_library_that_splits_sums_from(least_rows):
        monkeypatch.setattr(torch, "_scaled_mm", library_that_splits_sums_from(least_rows, our_tile))
        return dispatch.choose_backend(replace(SPEC, dtype=KERNEL_DTYPE), device)

    pretend(GPUS["sm_89"])  # The interpreter has no dependent launch.
    monkeypatch.setattr(dispatch, "_trial_failure", lambda *_: None)
    monkeypatch.setattr(InvariantScaledMm, "tried_rows", [32])
    return beside_library_that_splits_sums_from


@pytest.mark.parametrize(("least_rows", "few_rows"), [(10**6, "triton"), (0, "scaled-mm")])
def test_few_rows_take_our_kernel_only_if_the_library_sums_in_its_order(least_rows, few_rows, choose):
    choice = choose(least_rows)

    assert (choice.few_rows, choice.many_rows) == (few_rows, "scaled-mm")
    assert ("not triton: a batch of 16 rows changed its bits" in choice.describe()) == (few_rows != "triton")


def test_the_library_serves_alone_if_our_kernel_cannot_run(choose, monkeypatch):
    monkeypatch.setattr(InvariantTriton, "_sums", lambda *_: 1 / 0)

    assert choose(10**6).describe().startswith("scaled-mm (not triton: its trial product raised ZeroDivisionError")


@pytest.mark.parametrize("tile_rows", [16, 32])
def test_sums_in_order_are_neither_split_nor_begun_with_their_third_tile(tile_rows, pretend):
    pretend(GPUS["sm_90"])
    spec, weight = replace(SPEC, out_features=4096, in_features=4096), torch.empty(16)

    free, in_order = (
        launch_settings(replace(spec, sums_in_order=on), weight, tile_rows, False) for on in (False, True)
    )

    assert free["SPLITS"] > 1 and free["PRELOAD"] > 0
    assert (in_order["SPLITS"], in_order["PRELOAD"], in_order["STEP"]) == (1, 0, 128)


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
