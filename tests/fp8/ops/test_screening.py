"""The screened output layer against the whole product in float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp8.ops.screening import MOST_ROWS, Screen
from numerics import KERNEL_DTYPE, ON_GPU, randn


def assert_finds_the_winners(weight, hidden, device):
    """Returns the share of the tokens that were scored."""
    weight, hidden = weight.to(device, KERNEL_DTYPE), hidden.to(device, KERNEL_DTYPE)
    exact = hidden.double() @ weight.double().T

    scores = Screen.of(weight).contenders(hidden)

    kept = scores > -torch.inf
    assert kept[exact == exact.amax(1, keepdim=True)].all()
    sizes = hidden.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
    assert ((scores - exact).abs() <= 1e-6 * sizes)[kept].all()
    return kept.float().mean().item()


@pytest.mark.parametrize(
    ("rows", "vocab", "size"),
    [
        (1, 700, 256),
        (17, 300, 200),
        *(pytest.param(rows, 128256, 4096, marks=ON_GPU) for rows in (1, MOST_ROWS)),
        pytest.param(3, 248320, 5120, marks=ON_GPU),
    ],
)
def test_few_tokens_are_scored_and_the_winner_is_among_them(rows, vocab, size, device):
    weight = torch.randn(vocab, size, device=device, generator=torch.Generator(device).manual_seed(1)) / 50
    hidden = randn(rows, size)
    hidden[:, 5] *= 40

    assert assert_finds_the_winners(weight, hidden, device) < 0.02


def test_a_winner_that_the_copy_ranks_second_is_found(device):
    weight = torch.zeros(2, 128)
    weight[:, 0] = 127
    weight[0, 1:41] = 0.625  # Each is rounded up.
    weight[1, 1:] = 0.375  # Each is rounded to zero.
    hidden = torch.ones(1, 128)
    hidden[0, 0] = 0

    assert Screen.of(weight.to(device, KERNEL_DTYPE)).codes[:, 1:].sum(1).tolist() == [40, 0]
    assert_finds_the_winners(weight, hidden, device)


def test_a_winner_that_only_the_inputs_smallest_features_make_is_found(device):
    weight = torch.zeros(2, 128)
    weight[0, 1], weight[1, 2:] = 1, 1
    hidden = torch.full((1, 128), 0.015)  # Less than half a step of the second code.
    hidden[0, :2] = torch.tensor([1024.0, 1.0])

    assert_finds_the_winners(weight, hidden, device)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 100.0]), st.sampled_from([0.0, 1e-3, 1.0]))
def test_near_ties_and_rows_of_any_size_lose_no_winner(device, seed, gain, spread):
    weight = randn(1, 64, seed=seed) + spread * randn(40, 64, seed=seed + 1) * randn(40, 1, seed=seed + 2).exp()
    weight[7] = 0

    assert_finds_the_winners(weight, gain * randn(2, 64, seed=seed + 3), device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter.
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_and_harms_no_other(bad, device):
    screen = Screen.of(randn(200, 64).to(device, KERNEL_DTYPE))
    hidden = randn(2, 64, seed=1).to(device, KERNEL_DTYPE)
    sound = screen.contenders(hidden)
    hidden[0, 3] = bad

    scores = screen.contenders(hidden)

    assert not (scores[0] < torch.inf).all()
    assert torch.equal(scores[1], sound[1])
