"""The scale search, against trying every scale."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8 import fp8_quantize
from fp8.numbers import scale_search
from fp8.numbers.scale_search import covering_scale, quantize_searching, search_input_scale
from numerics import E4M3, nearest, randn, real_values, same_bytes

BFLOAT16_NUMBERS = torch.arange(1, 0x7F80, dtype=torch.int16).view(torch.bfloat16).double()


def least_error(values):
    """Over all bfloat16 scales that clip nothing, up to four times the smallest."""
    values = values.double().flatten()
    lowest = values.abs().max() / 448
    scales = BFLOAT16_NUMBERS[(lowest <= BFLOAT16_NUMBERS) & (4 * lowest > BFLOAT16_NUMBERS)][:, None]
    return (nearest(values / scales, E4M3) * scales - values).square().sum(1).min()


@pytest.mark.parametrize(("granularity", "block"), [("row", (1, 72)), ("tensor", (10, 72)), ((4, 32), (4, 32))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_no_other_scale_has_less_error(device, granularity, block, dtype):
    weight = (randn(10, 72) * torch.logspace(-1, 1, 10)[:, None]).to(dtype)

    result = quantize_searching(weight.to(device), granularity)

    errors = (real_values(result).cpu() - weight.double()).square()
    # The search ignores underflow, and it rates a float32 value by its first ten mantissa bits.
    slack = 1.02 if dtype == torch.float32 else 1.0001
    for row in range(0, 10, block[0]):
        for col in range(0, 72, block[1]):
            place = slice(row, row + block[0]), slice(col, col + block[1])
            assert errors[place].sum() <= least_error(weight[place]) * slack


@given(st.integers(1, 9), st.integers(1, 70), st.integers(-30, 100), st.sampled_from(["row", (2, 16), (128, 128)]))
def test_scales_fit_bfloat16_and_clip_nothing(rows, cols, exponent, granularity):
    weight = (randn(rows, cols, seed=rows * cols) * 2.0**exponent).bfloat16()

    result = quantize_searching(weight, granularity)

    assert torch.equal(result.scale.bfloat16().float(), result.scale)
    assert (result.scale >= fp8_quantize(weight, granularity=granularity).scale).all()
    assert same_bytes(result.data, fp8_quantize(weight, result.scale, granularity=granularity).data)


def test_a_column_that_alone_matters_is_rounded_best(device):
    weight = randn(16, 64).bfloat16()
    importance = torch.zeros(64).index_fill_(0, torch.tensor(5), 1)

    result = quantize_searching(weight.to(device), "row", importance.to(device))

    # Its own mantissa is among the scales', so it loses nothing.
    assert torch.equal(result.dequantize()[:, 5].cpu(), weight[:, 5].float())


@pytest.mark.parametrize("huge", [1, 30_000])
def test_no_other_input_scale_has_less_error(device, huge):
    inputs = randn(40, 24) / 8 + randn(1, 24, seed=1)  # Steady features, as real ones are, make scales differ.
    inputs[0] *= huge  # Most of the other tokens' values then underflow.
    inputs, importance = inputs.bfloat16(), randn(24, seed=2).square()
    lowest = covering_scale(inputs.float().abs().max())

    scale = search_input_scale(inputs.to(device), importance.to(device), lowest).item()

    scales = BFLOAT16_NUMBERS[(lowest <= BFLOAT16_NUMBERS) & (2 * lowest > BFLOAT16_NUMBERS)]
    exact = inputs.double()
    relative = [(nearest(exact / each, E4M3) * each - exact) / exact.norm(dim=1, keepdim=True) for each in scales]
    errors = (torch.stack(relative).square() * importance).sum((1, 2))
    assert errors[scales == scale].item() <= errors.min() * 1.0001 < errors.median() * 0.95


def test_rows_of_zeros_stay_zeros(device):
    result = quantize_searching(torch.zeros(3, 8, device=device), "row")

    assert (result.scale > 0).all() and not result.dequantize().any()


@pytest.mark.parametrize("granularity", ["row", "tensor", (4, 16)])
def test_working_in_bands_changes_nothing(monkeypatch, granularity):
    weight = randn(21, 40).bfloat16()
    whole = quantize_searching(weight, granularity)
    monkeypatch.setattr(scale_search, "_CPU_BAND", 200)

    banded = quantize_searching(weight, granularity)

    assert same_bytes(banded.data, whole.data) and torch.equal(banded.scale, whole.scale)


@given(st.floats(2.0**-30, 2.0**100, width=32))
def test_a_covering_scale_is_the_next_bfloat16(absmax):
    exact = (torch.tensor(absmax) / 448).item()

    assert covering_scale(torch.tensor(absmax)).item() == BFLOAT16_NUMBERS[exact <= BFLOAT16_NUMBERS][0]
