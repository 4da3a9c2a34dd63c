"""The choice of how many tokens to draft, against made-up costs and luck."""

import random

import pytest

from fp8_server.engine.run.speculation.pacing import Pacing

MOST = 5


def speed(pacing, sequences, chance, cost_per_draft, steps=1500):
    """Tokens for each sequence in the time of a plain step."""
    luck = random.Random(0)
    tokens = seconds = verifying = 0
    for _ in range(steps):
        drafted = pacing.choose(sequences, MOST)
        accepted = [next((n for n in range(verifying) if luck.random() >= chance), verifying) for _ in range(sequences)]
        took = 1 + cost_per_draft * (verifying + drafted) / 2
        disturbed = took * luck.choice([1] * 20 + [3])
        pacing.observe([(verifying, count) for count in accepted], drafted, disturbed)
        tokens, seconds, verifying = tokens + 1 + sum(accepted) / sequences, seconds + took, drafted
    return tokens / seconds


@pytest.mark.parametrize("sequences", [1, 32])
@pytest.mark.parametrize("cost", [0.02, 0.1, 0.6])
@pytest.mark.parametrize("chance", [0.0, 0.4, 0.9])
def test_it_comes_near_the_best_fixed_number(sequences, chance, cost):
    best = max(sum(chance**n for n in range(drafts + 1)) / (1 + cost * drafts) for drafts in range(MOST + 1))

    assert speed(Pacing(MOST, fixed=False), sequences, chance, cost) > (0.9 if chance else 0.95) * best


def test_drafting_resumes_when_the_drafter_gets_better():
    pacing = Pacing(MOST, fixed=False)
    speed(pacing, 8, 0.0, 0.1)

    assert speed(pacing, 8, 0.9, 0.1, steps=500) > 2


def test_counts_are_by_position():
    pacing = Pacing(3, fixed=True)
    pacing.observe([(3, 1), (3, 3), (2, 0), (0, 0)], 3, None)

    assert pacing.counts == ((3, 3, 2), (2, 1, 1))
