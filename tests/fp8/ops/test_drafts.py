"""The kernels that serve speculation."""

import random
from dataclasses import replace

import pytest
import torch

from checkpoints import relative_error
from fp8.numbers.rounding import real_values
from fp8.ops.attention import shift_kernel
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.attention.shift import Shift, shift_attention_torch
from fp8.ops.lookup import LONGEST_MATCH, kernel, look_up_torch
from fp8.ops.recurrent import kernel as recurrent_kernel
from fp8.ops.recurrent import twin
from fp8.ops.recurrent.state import RecurrentCache, Slots
from numerics import KERNEL_DTYPE
from paged import batch_of, scattered_spans
from recurrent import MambaNet, Net


@pytest.mark.parametrize("shift", [shift_kernel.shift_attention, shift_attention_torch])
@pytest.mark.parametrize(
    ("window", "longer", "sees_more"), [(None, [], False), (40, [(3, 50)], False), (None, [], True)]
)
def test_shifted_tables_are_those_of_the_later_positions(device, shift, window, longer, sees_more):
    steps = [0, 1, 16, 5]
    later, _ = scattered_spans([(0, 1), (32, 1), (700, 1), (95, 1), *longer])
    earlier = [span._replace(start=span.start - step) for span, step in zip(later, [*steps, 0], strict=False)]
    ahead = torch.tensor([*steps, 0, 0], dtype=torch.int32, device=device)
    beyond = ahead // 2 if sees_more else None

    shifted = shift(batch_of(earlier, 2, device, 2, window), ahead, beyond)

    wanted = batch_of(later, 2, device, 2, window)
    assert torch.equal(shifted.positions, wanted.positions)
    assert torch.equal(shifted.slots, wanted.slots)
    lengths = {(row, length) for row, _, _, length, _ in shifted.parts.tolist() if row >= 0}
    assert lengths == {(row, later[row].start + 1 + sees_more * (step // 2)) for row, step in enumerate(steps)}


def guess(text, count):
    def length_of_match(end):
        most = min(LONGEST_MATCH, end + 1)
        return next((back for back in range(most) if text[end - back] != text[-1 - back]), most)

    following = max(range(len(text) - 1), key=lambda end: (length_of_match(end), end)) + 1
    return (text[following:] * count)[:count]


@pytest.mark.parametrize("look_up", [kernel.look_up, look_up_torch])
def test_lookup_continues_the_longest_and_latest_match(device, look_up):
    luck = random.Random(0)
    texts = [[5, 5], [1, 2], [1, 2, 3, 9, 3, 7, 2, 3], [*range(70), 0, 1], [4, *[1, 2] * 20], [*range(40)]]
    texts += [[luck.randrange(kinds) for _ in range(length)] for kinds, length in ((2, 33), (3, 300), (5, 2500))]
    spans, pages = scattered_spans([(len(text) - 2, 1) for text in texts])
    history = torch.ones(pages * PAGE_SIZE + 1, dtype=torch.int32)
    for span, text in zip(spans, texts, strict=True):
        slots = [span.pages[n // PAGE_SIZE] * PAGE_SIZE + n % PAGE_SIZE for n in range(len(text) - 1)]
        history[slots] = torch.tensor(text[:-1], dtype=torch.int32)
    newest = torch.tensor([*(text[-1] for text in texts), 0], dtype=torch.int32)

    guesses = look_up(history.to(device), batch_of(spans, 2, device, padding=1), newest.to(device), 5)

    assert guesses.tolist() == [*(guess(text, 5) for text in texts), [0] * 5]


@pytest.mark.parametrize("recur", [recurrent_kernel.recur, twin.recur])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (Net, (1, 1, 24, 16)),
        pytest.param(Net, (2, 4, 128, 128), marks=pytest.mark.slow),
        pytest.param(MambaNet, (2, 4, 16, 40), marks=pytest.mark.slow),
    ],
)
def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(device, recur, kind, sizes):
    net = kind(device, *sizes)

    def run(recur, cache, step, ahead=(), depths=(), padding=0):
        batch, _ = net.batch(
            [(0, start - more, *rest) for (_, start, *rest), more in zip(step, ahead or [0], strict=True)], padding
        )
        if depths:
            tables = (
                torch.tensor([*each, *[0] * padding], dtype=torch.int32, device=device) for each in (ahead, depths)
            )
            batch = replace(batch, shift=Shift(*tables))
        return real_values(recur(*net.inputs(step, padding), net.weights, net.norm, cache, batch, None))

    # The cache's dtype is also that of the convolution's inputs.
    wanted = run(twin.recur, net.poisoned_cache(KERNEL_DTYPE), [(0, 0, 20, Slots(0, 0))])
    states, rings, _ = net.poisoned_cache(KERNEL_DTYPE)
    slots, width, channels = rings.shape
    journal = states.new_full((slots, 7, channels + 2 * sizes[1]), torch.nan)
    cache = RecurrentCache(states, rings.new_full((slots, width + 3, channels), torch.nan), journal)
    run(recur, cache, [(0, 0, 2, Slots(1, 1))])
    position, behind, slots = 2, 0, Slots(1, 2)
    for drafts, accepted in ((3, 3), (3, 1), (1, 0), (2, 2), (0, 0)):
        # Another sequence's inputs stand for wrong drafts.
        step = [(int(depth > accepted), position + depth, 1, slots) for depth in range(drafts + 1)]

        actual = run(recur, cache, step, [behind] * len(step), range(len(step)), padding=drafts % 2)

        # About eight roundings to bfloat16 lie between the inputs and the result, at 0.0017 each.
        assert relative_error(actual[: accepted + 1], wanted[position : position + accepted + 1]) < 0.008
        position, behind, slots = position + accepted + 1, accepted, Slots(2, 2)
