import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.sampling import kernels, reference
from fp8_server.engine.run.sampling.rules import Rules
from fp8_server.engine.run.sampling.sampler import sample
from fp8_server.engine.schedule.sequence import Sequence
from numerics import ON_GPU, randn

BOTH = pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernels"])


def rules_for(settings, scores, draw_numbers=None):
    return Rules.of(settings, draw_numbers or [0] * len(settings), scores.shape[1], scores.device)


def drawn(ops, scores, rules):
    out = torch.empty(len(scores), dtype=torch.int32, device=scores.device)
    ops.draw(scores, rules, out)
    return out.tolist()


@BOTH
@pytest.mark.parametrize("vocab", [300, pytest.param(128256, marks=ON_GPU)])
def test_truncation_keeps_what_transformers_keeps(ops, vocab, device):
    cuts = [(5, 1, 1), (0, 0.7, 1), (0, 1, 0.4), (50, 0.9, 0.8), (1, 1, 1), (0, 1e-9, 1), (10**12, 1, 1), (200, 1, 1)]
    original = randn(len(cuts), vocab) * 4
    original[-1, 100:] = -torch.inf
    scores = original.clone().to(device)

    ops.truncate(
        scores, rules_for([Sampling(temperature=1, top_k=k, top_p=p, typical_p=t) for k, p, t in cuts], scores)
    )

    for actual, wanted, (top_k, top_p, typical_p) in zip(scores.cpu(), original.double()[:, None], cuts, strict=True):
        wanted = TopKLogitsWarper(top_k)(None, wanted) if top_k else wanted
        wanted = TopPLogitsWarper(top_p)(None, wanted) if top_p < 1 else wanted
        wanted = TypicalLogitsWarper(typical_p)(None, wanted) if typical_p < 1 else wanted
        assert torch.equal(actual, wanted[0].float())


@BOTH
def test_greedy_takes_the_first_best_and_a_row_that_is_not_finite_fails_alone(ops, device):
    scores = randn(5, 5000).to(device)
    scores[0, [4500, 4700]] = 9
    scores[1, 7], scores[2, 4999], scores[3] = torch.nan, torch.inf, -torch.inf
    wanted = [4500, -1, -1, -1, scores[4].argmax().item()]

    assert drawn(ops, scores, None) == wanted
    rules = rules_for(
        [Sampling(), *[Sampling(temperature=1, top_k=9, top_p=0.5, typical_p=0.5)] * 3, Sampling()], scores
    )
    ops.truncate(scores, rules)
    assert drawn(ops, scores, rules) == wanted


@BOTH
@pytest.mark.parametrize("varied", ["seed", "draw"])
def test_draws_follow_the_softmax(ops, varied, device):
    count = 20000 if device.type == "cuda" else 250
    probabilities = torch.tensor([0.5, 0.25, 0.15, 0.1, 0.0])
    scores = probabilities.log().repeat(count, 1).to(device)
    settings = [Sampling(temperature=1, seed=n << 40 if varied == "seed" else 0) for n in range(count)]

    tokens = drawn(ops, scores, rules_for(settings, scores, list(range(count)) if varied == "draw" else None))

    seen, expected = torch.tensor(tokens).bincount(minlength=5), probabilities * count
    assert seen[4] == 0
    assert ((seen - expected)[:4] ** 2 / expected[:4]).sum() < 16.3  # Chi-square, 3 degrees of freedom, p = 0.001.


@BOTH
def test_a_draw_does_not_depend_on_its_row_or_its_neighbours(ops, device):
    scores = torch.zeros(3, 5000, device=device)
    mine, other = Sampling(temperature=1, seed=2**64 - 1), Sampling(temperature=1, seed=5)

    alone = drawn(ops, scores[:1], rules_for([mine], scores, [3]))
    together = drawn(ops, scores, rules_for([other, Sampling(), mine], scores, [3, 0, 3]))

    assert together[1:] == [0, *alone]
    assert together[0] != together[2]


def test_penalties_bias_mask_and_temperature_apply_to_their_own_rows(device):
    logits = [2.0, -1.0, 0.5, 1.0]
    cases = [
        (Sampling(repetition_penalty=2), [1.0, -2.0, 0.25, 1.0]),
        (Sampling(), logits),
        (Sampling(share_penalty=1), [1.6, -1.2, 0.1, 1.0]),
        (Sampling(frequency_penalty=0.5, presence_penalty=0.25), [1.25, -1.0, -0.75, 1.0]),
        (Sampling(logit_bias={3: 5.0}, temperature=2), [1.0, -0.5, 0.25, 3.0]),
        (Sampling(), [-torch.inf, -1.0, 0.5, -torch.inf]),
    ]
    sequences = [Sequence(Request(0, [0, 1], 9, sampling, logprobs=4), 99) for sampling, _ in cases]
    for sequence in sequences:
        sequence.tokens.extend([2, 2, 0])
    out = torch.empty(len(cases), dtype=torch.int32, device=device)

    pending = sample(torch.tensor([logits] * len(cases), device=device), sequences, {5: np.array([0b0110])}, out)

    for token, logprobs, (_, scores) in zip(out.tolist(), pending.read(), cases, strict=True):
        assert dict(logprobs.top) == pytest.approx(
            dict(enumerate(torch.tensor(scores).log_softmax(0).tolist())), abs=1e-6
        )
        assert logprobs.chosen == dict(logprobs.top)[token]
