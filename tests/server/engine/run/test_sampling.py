import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.sampling import kernels, reference
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.rules import NOT_FINITE, NOTHING_LEFT, Masks, Row, Rules
from fp8_server.engine.run.sampling.sampler import sample
from fp8_server.engine.schedule.sequence import Sequence
from numerics import ON_GPU, randn

BOTH = pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernels"])


def rules_for(settings, scores, draw_numbers=None, masks=None, alternatives=None):
    blank = [None] * len(settings)
    rows = zip(settings, draw_numbers or [0] * len(settings), alternatives or blank, strict=True)
    return Rules.of([Row(*row) for row in rows], masks, scores.shape[1], scores.device)


def masks_of(allowed):
    """From flags [vocab] for some rows. There are spare words, with their bits set, as for a larger tokenizer."""
    flags = np.stack([np.pad(each, (0, 32 + -len(each) % 32), constant_values=True) for each in allowed.values()])
    return Masks(list(allowed), torch.from_numpy(np.packbits(flags, axis=1, bitorder="little").view(np.int32)))


def drawn(ops, scores, rules):
    out = torch.empty(len(scores), dtype=torch.int32, device=scores.device)
    if rules is None:
        ops.draw_greedily(scores, out)
    else:
        ops.draw(scores, rules, out)
    return out.tolist()


def warped(scores, sampling):
    """What transformers leaves of a row, in float64."""
    scores = scores.double()[None] / (sampling.temperature or 1)
    scores = MinPLogitsWarper(sampling.min_p)(None, scores) if sampling.min_p else scores
    scores = TopKLogitsWarper(sampling.top_k)(None, scores) if sampling.top_k else scores
    scores = TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p < 1 else scores
    scores = TypicalLogitsWarper(sampling.typical_p)(None, scores) if sampling.typical_p < 1 else scores
    return scores[0]


@BOTH
@pytest.mark.parametrize("vocab", [300, pytest.param(128256, marks=ON_GPU)])
def test_truncation_keeps_what_transformers_keeps(ops, vocab, device):
    cuts = [(5, 1, 1), (0, 0.7, 1), (0, 1, 0.4), (50, 0.9, 0.8), (1, 1, 1), (0, 1e-9, 1), (10**12, 1, 1), (200, 1, 1)]
    settings = [Sampling(temperature=1, top_k=k, top_p=p, typical_p=t) for k, p, t in cuts]
    settings += [
        Sampling(temperature=2, min_p=0.05),
        Sampling(temperature=1, min_p=1),
        Sampling(temperature=3, min_p=0.01, top_k=40, top_p=0.8, typical_p=0.7),
    ]
    original = randn(len(settings), vocab) * 4
    original[7, 100:] = -torch.inf
    allowed = (randn(vocab) > 0).numpy()
    scores = original.to(device, copy=True)
    rules = rules_for(settings, scores, masks=masks_of({10: allowed}))

    ops.truncate(scores, rules)

    assert torch.equal(scores.cpu(), original)
    original[10, ~allowed] = -torch.inf
    for actual, row, sampling in zip(reference.eligible(scores, rules).cpu(), original, settings, strict=True):
        assert torch.equal(actual, row.masked_fill(warped(row, sampling).isneginf(), -torch.inf))


@BOTH
def test_greedy_takes_the_first_best_and_a_row_that_is_not_finite_fails_alone(ops, device):
    scores = randn(5, 5000).to(device)
    scores[0, [700, 4100, 4796]] = 9
    scores[1, 7], scores[2, 4999], scores[3] = torch.nan, torch.inf, -torch.inf
    wanted = [700, NOT_FINITE, NOT_FINITE, NOTHING_LEFT, scores[4].argmax().item()]

    assert drawn(ops, scores, None) == wanted
    cutting = Sampling(temperature=1, top_k=9, top_p=0.5, typical_p=0.5, min_p=0.1)
    rules = rules_for([Sampling(), *[cutting] * 3, Sampling()], scores)
    ops.truncate(scores, rules)
    assert drawn(ops, scores, rules) == wanted


@BOTH
def test_a_mask_binds_its_own_row_and_hides_no_nan(ops, device):
    scores = randn(5, 5001).to(device)
    scores[4, 9] = torch.nan
    ids = np.arange(5001)
    masks = masks_of({3: ids < 0, 0: ids == 4127, 2: ids == 5000, 4: ids == 0})
    rules = rules_for([Sampling(), Sampling(), *[Sampling(temperature=1)] * 3], scores, masks=masks)

    assert drawn(ops, scores, rules) == [4127, scores[1].argmax().item(), 5000, NOTHING_LEFT, NOT_FINITE]


@BOTH
@pytest.mark.parametrize("vocab", [7, 4500, pytest.param(128256, marks=ON_GPU)])
def test_logprobs_are_the_log_softmax_of_the_raw_or_the_processed_scores(ops, vocab, device):
    cutting = Sampling(temperature=0.5, top_k=3)
    settings = [Sampling(), Sampling(), cutting, replace(cutting, raw_logprobs=True), Sampling(), Sampling()]
    alternatives = [9, None, 5, 4, 0, 6]
    original = randn(len(settings), vocab) * 3
    original[5] = original[5].round().clamp(max=2)  # Ties, within blocks and across them.
    allowed = np.arange(vocab) % 3 != 1
    tokens = [vocab - 1, 0, int(original[2].masked_fill(torch.tensor(~allowed), -99).argmax()), 1, 2, 3]
    scores = original.to(device)
    rules = rules_for(settings, scores, masks=masks_of({2: allowed, 3: allowed}), alternatives=alternatives)
    ops.truncate(scores, rules)

    table = ops.logprobs(scores, rules, torch.tensor(tokens, dtype=torch.int32, device=device), min(9, vocab))

    results = PendingLogprobs(table.cpu(), alternatives).read()
    assert list(results) == [0, 2, 3, 4, 5]
    wanted = original.double()
    wanted[2] = warped(original[2].masked_fill(torch.tensor(~allowed), -torch.inf), cutting)
    for row, result in results.items():
        chosen, top, rank = result.chosen, result.top, result.rank
        exact = wanted[row].log_softmax(0)
        ids, values = [token for token, _ in top], [value for _, value in top]
        assert chosen == pytest.approx(exact[tokens[row]].item(), abs=1e-5)  # float32 sums.
        assert rank == 1 + (exact > exact[tokens[row]]).sum()
        assert values == pytest.approx(exact.sort(descending=True).values[: alternatives[row]].tolist(), abs=1e-5)
        assert values == pytest.approx(exact[ids].tolist(), abs=1e-5)
        assert len(set(ids)) == len(ids)


@BOTH
def test_the_logprob_of_a_row_that_is_not_finite_is_nan(ops, device):
    scores = randn(3, 2500).to(device)
    scores[0, 2400], scores[1, 5] = torch.nan, torch.inf
    rules = rules_for([Sampling(raw_logprobs=True)] * 3, scores, alternatives=[2] * 3)

    table = ops.logprobs(scores, rules, torch.tensor([0, -1, 0], dtype=torch.int32, device=device), 2)

    results = PendingLogprobs(table.cpu(), [2] * 3).read()
    assert [math.isnan(result.chosen) for result in results.values()] == [True, True, False]


@BOTH
@pytest.mark.parametrize("varied", ["seed", "draw"])
def test_draws_follow_the_softmax(ops, varied, device):
    count = 20000 if device.type == "cuda" else 250
    probabilities = torch.tensor([0.5, 0.25, 0.15, 0.1, 0.0])
    scores = (2 * probabilities.log()).repeat(count, 1).to(device)
    settings = [Sampling(temperature=2, seed=n << 40 if varied == "seed" else 0) for n in range(count)]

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
        (Sampling(repetition_penalty=2, logit_bias={2: 99.0}, temperature=2, top_p=0.5, raw_logprobs=True), logits),
    ]
    sequences = [Sequence(Request(0, [0, 1], 9, sampling, logprobs=4), 99) for sampling, _ in cases]
    for sequence in sequences:
        sequence.tokens.extend([2, 2, 0])
    out = torch.empty(len(cases), dtype=torch.int32, device=device)
    masks = Masks([5], torch.tensor([[0b0110]], dtype=torch.int32))

    pending = sample(torch.tensor([logits] * len(cases), device=device), sequences, masks, out)

    assert out[6] == 2
    for token, logprobs, (_, scores) in zip(out.tolist(), pending.read().values(), cases, strict=True):
        assert dict(logprobs.top) == pytest.approx(
            dict(enumerate(torch.tensor(scores).log_softmax(0).tolist())), abs=1e-6
        )
        assert logprobs.chosen == dict(logprobs.top)[token]
