"""Compensated rounding, judged by a layer's output on inputs that it was not shown."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8.numbers import compensation
from fp8.numbers.compensation import Compensation
from fp8.numbers.grid import nearest_code_value
from fp8.numbers.scale_search import quantize_searching
from numerics import E4M3, nearest, randn, real_values, same_bytes

COLS = 96


def correlated(tokens, seed):
    """Like real inputs: a few directions hold most of the energy, and a few features are large."""
    mixing = randn(COLS, COLS, seed=9) / torch.arange(1, COLS + 1)[:, None]
    return randn(tokens, COLS, seed=seed) @ mixing * randn(COLS, seed=8).exp()


def output_error(rounded, weight, inputs):
    return (inputs.double() @ (real_values(rounded).cpu() - weight.double()).T).square().sum()


def textbook_gptq(weight, inputs):
    """A column at a time, the largest inputs first, with the inverse updated by elimination."""
    moments = inputs.double().T @ inputs.double()
    inverse = (moments + 0.01 * moments.diagonal().mean() * torch.eye(COLS)).inverse()
    weight = weight.double()
    scale = weight.abs().amax(1) / 448
    for col in moments.diagonal().argsort(descending=True):
        error = weight[:, col] - nearest(weight[:, col] / scale, E4M3) * scale
        weight = weight - torch.outer(error, inverse[col] / inverse[col, col])
        inverse = inverse - torch.outer(inverse[:, col], inverse[col] / inverse[col, col])
    return weight


@pytest.mark.parametrize("granularity", ["row", (16, 32), (128, 128)])
def test_the_output_is_closer_on_other_inputs(device, granularity):
    weight, other = randn(40, COLS).bfloat16(), correlated(500, seed=2)

    rounded = Compensation(correlated(500, seed=1).to(device)).quantize(weight.to(device), granularity)

    plain = quantize_searching(weight, granularity)
    assert output_error(rounded, weight, other) < 0.25 * output_error(plain, weight, other)
    assert rounded.granularity == granularity and torch.equal(rounded.scale.bfloat16().float(), rounded.scale)


def test_it_loses_no_more_than_gptq():
    weight, seen, other = randn(64, COLS).bfloat16(), correlated(500, seed=1), correlated(500, seed=2)

    rounded = Compensation(seen).quantize(weight, "row")

    peer = (other.double() @ (textbook_gptq(weight, seen) - weight).T).square().sum()
    assert output_error(rounded, weight, other) <= peer


def test_a_small_sample_of_noise_does_little_harm():
    """There is nothing to gain from such inputs, and GPTQ's usual damping fits the sample's accidents."""
    weight, seen, other = randn(64, COLS).bfloat16(), randn(64, COLS, seed=1), randn(500, COLS, seed=2)

    rounded = Compensation(seen).quantize(weight, "row")

    assert output_error(rounded, weight, other) < 1.2 * output_error(quantize_searching(weight, "row"), weight, other)


def test_a_huge_token_counts_as_any_other():
    weight, seen = randn(8, COLS).bfloat16(), correlated(200, seed=1)
    with_huge = torch.cat((seen[:1] * 2.0**14, seen[1:]))

    results = [Compensation(each).quantize(weight, "row") for each in (seen, with_huge)]

    assert same_bytes(results[0].data, results[1].data)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 70), st.integers(-20, 15), st.integers(0, 40))
def test_odd_sizes_and_dead_features_leave_weights_near(rows, cols, tokens, exponent, dead):
    weight = (randn(rows, cols, seed=rows) * 2.0**exponent).bfloat16()
    weight[1:2] = 0
    inputs = randn(tokens, cols, seed=tokens) * 2.0**exponent
    inputs[:, :dead] = 0
    inputs[1:2] = 0

    rounded = Compensation(inputs).quantize(weight, "row")

    # Twice the largest error of plain rounding, which is 1/16 of a value.
    assert ((real_values(rounded) - weight.double()).norm(dim=1) <= weight.double().norm(dim=1) / 8).all()


def test_working_in_bands_changes_only_the_order_of_sums(monkeypatch):
    weight, seen = randn(21, COLS).bfloat16(), correlated(100, seed=1)
    whole = Compensation(seen).quantize(weight, (4, 16))
    monkeypatch.setattr(compensation, "_CPU_ROWS", 6)

    banded = Compensation(seen).quantize(weight, (4, 16))

    assert (real_values(banded) == real_values(whole)).double().mean() > 0.99


def test_the_grid_is_that_of_a_cast(device):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()  # With every tie between two codes.
    values = every[every.isfinite()]

    assert torch.equal(nearest_code_value(values.to(device)).cpu(), values.clamp(-448, 448).to(E4M3).float())
