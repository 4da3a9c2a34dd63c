"""The recurrent kernels against their twin, which runs the recurrence a token at a time in float32."""

from itertools import pairwise

import pytest
import torch

from checkpoints import relative_error
from fp8.numbers.product import Product
from fp8.numbers.rounding import Rounding, real_values
from fp8.ops.recurrent import kernel, twin
from fp8.ops.recurrent.state import Slots
from numerics import E4M3, KERNEL_DTYPE, ON_GPU
from recurrent import MambaNet, Net

# About eight roundings to bfloat16 lie between the inputs and the result, at 0.0017 each.
LIMIT = 0.008
IN_PLACE = Slots(0, 0)


def assert_same_steps(net, steps, rounding=None, padding=0):
    """Each step is a list of (sequence, start, length, slots). Sequences are read at their positions."""
    # Both read the same 16-bit inputs: where a token's terms cancel, that rounding alone moves it by more than LIMIT.
    ours, theirs = net.poisoned_cache(KERNEL_DTYPE), net.poisoned_cache(KERNEL_DTYPE)
    for step in steps:
        batch, real = net.batch(step, padding)
        actual = kernel.recur(*net.inputs(step, padding), net.weights, net.norm, ours, batch, rounding)
        wanted = twin.recur(*net.inputs(step, padding), net.weights, net.norm, theirs, batch, None)
        lengths = [length for _, _, length, _ in step]
        for got, exact in zip(real_values(actual)[real].split(lengths), wanted[real].split(lengths), strict=True):
            assert relative_error(got[-512:], exact[-512:]) < (0.035 if rounding else LIMIT)  # e4m3's noise is 0.026.
        assert torch.equal(ours.states.isnan(), theirs.states.isnan())
        assert relative_error(ours.states.nan_to_num(), theirs.states.nan_to_num()) < LIMIT


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        (Net, (1, 2, 128, 128), {}),
        pytest.param(MambaNet, (1, 2, 128, 64), {}, marks=pytest.mark.slow),
        pytest.param(Net, (2, 6, 24, 40), {"by_key_head": True, "width": 3}, marks=pytest.mark.slow),
        pytest.param(MambaNet, (2, 6, 24, 80), {"bias": False, "width": 3}, marks=pytest.mark.slow),
    ],
)
def test_ragged_chunks_and_single_tokens_match_the_recurrence(kind, sizes, options, device):
    first = [(0, 0, 1, IN_PLACE), (1, 0, 63, Slots(1, 1)), (2, 0, 65, Slots(2, 2))]
    second = [(2, 65, 1, Slots(2, 2)), (0, 1, 2, IN_PLACE), (1, 63, 67, Slots(1, 1))]
    third = [(0, 3, 1, IN_PLACE), (1, 130, 1, Slots(1, 1))]

    assert_same_steps(kind(device, *sizes, **options), [first, second, third], padding=2)


@pytest.mark.parametrize("granularity", ["row", (1, 128)])
@pytest.mark.parametrize(("kind", "sizes"), [(Net, (1, 3, 16, 64)), (MambaNet, (2, 4, 16, 32))])
def test_the_result_is_rounded_for_the_next_product(kind, sizes, granularity, device):
    steps = [[(0, 0, 5, IN_PLACE)], [(0, 5, 1, IN_PLACE)]]

    assert_same_steps(kind(device, *sizes), steps, Rounding(granularity, E4M3, 448.0))


@pytest.mark.parametrize("kind", [Net, pytest.param(MambaNet, marks=pytest.mark.slow)])
def test_a_snapshot_goes_on_as_its_sequence_did(kind, device):
    net = kind(device, 1, 1, 32, 32)
    steps = [
        [(0, 0, 63, IN_PLACE)],
        [(0, 63, 70, Slots(0, 0, ((64, 1), (128, 2))))],
        [(0, 64, 1, Slots(1, 3)), (0, 128, 2, Slots(2, 4))],
        [(0, 65, 1, Slots(3, 3)), (0, 130, 1, Slots(4, 4))],
    ]
    assert_same_steps(net, steps)

    def run(cache, step):
        return twin.recur(*net.inputs(step), net.weights, net.norm, cache, net.batch(step)[0], None)

    cache = net.poisoned_cache(torch.float32)
    last = [run(cache, step) for step in steps][-1]
    unbroken = run(net.poisoned_cache(torch.float32), [(0, 0, 131, IN_PLACE)])
    assert relative_error(last, unbroken[[65, 130]]) < 1e-5


def test_equal_keys_written_at_full_strength_stay_accurate(device):
    net = Net(device, 1, 1, 32, 32)
    qkvz, steps = net.inputs([(0, 0, 64, IN_PLACE)])
    qkvz.parts[:, :, :64] = qkvz.parts[:, :1, :64]
    repeating = (qkvz, Product(torch.tensor([9.0, -9.0], device=device).repeat(1, 64, 1).to(steps.parts)))
    net.inputs = lambda *_: repeating

    assert_same_steps(net, [[(0, 0, 64, IN_PLACE)]])


@pytest.mark.parametrize("gain", [1e-2, pytest.param(1e5, marks=ON_GPU)])
def test_a_delta_nets_values_may_be_tiny_or_beyond_float16(gain, device):
    net = Net(device, 1, 1, 32, 32)
    net.weights.convolution[:, 64:] *= gain

    assert_same_steps(net, [[(0, 0, 70, IN_PLACE)]])


@ON_GPU
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (Net, (16, 32, 128, 128)),
        (Net, (16, 48, 128, 128)),
        (MambaNet, (8, 64, 128, 64)),
        (MambaNet, (2, 32, 128, 80)),
        (MambaNet, (2, 64, 256, 64)),
    ],
)
def test_the_state_does_not_drift_over_8192_tokens_at_real_sizes(kind, sizes, device):
    edges = [0, 8000, *range(8192, 8200)]
    steps = [[(0, start, end - start, IN_PLACE)] for start, end in pairwise(edges)]

    assert_same_steps(kind(device, *sizes, longest=8200), steps)
