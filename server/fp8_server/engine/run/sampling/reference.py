"""Truncating, drawing and logprobs in plain torch. It serves CPUs, and the kernels are tested against it."""

import numpy as np
import torch
from torch import Tensor

from fp8_server.engine.run.sampling.rules import NOT_FINITE, NOTHING_LEFT, Column, Rules


def truncate(scores: Tensor, rules: Rules) -> None:
    """Apply min-p, top-k, top-p and typical-p in turn, and write the range that stays. Ties at a cut all stay."""
    limits = rules.table.view(torch.float32)[:, : Column.FLOOR].tolist()
    for index, (row, limit) in enumerate(zip(eligible(scores, rules), limits, strict=True)):
        temperature, gap, top_k, top_p, typical_p = limit
        row.masked_fill_(row < row.max() - gap, -torch.inf)
        if top_k:
            row.masked_fill_(row < row.topk(int(top_k)).values[-1], -torch.inf)
        if top_p < 1:
            _keep_mass(row, temperature, row, top_p)
        if typical_p < 1:
            mean = ((row / temperature).softmax(0) * row).nansum()
            _keep_mass(row, temperature, -(row - mean).abs(), typical_p)
        rules.floats(Column.FLOOR)[index] = row.nan_to_num(neginf=torch.inf).min()
        rules.floats(Column.CEILING)[index] = row.max()


def draw_greedily(scores: Tensor, out: Tensor) -> None:
    """Write each row's first best token to `out`, or the reason why its scores are not a distribution."""
    best, tokens = scores.max(1)
    failure = torch.where(best.isneginf(), NOTHING_LEFT, NOT_FINITE)
    out.copy_(torch.where(best.isfinite(), tokens, failure))


def draw(scores: Tensor, rules: Rules, out: Tensor) -> None:
    noisy = eligible(scores, rules).div_(rules.floats(Column.TEMPERATURE)[:, None])
    noise = rules.table[:, Column.SAMPLES : Column.DRAW + 1].cpu().numpy().view(np.uint32)
    for row, (samples, *key) in zip(noisy, noise.tolist(), strict=True):
        if samples:
            row += torch.from_numpy(np.random.default_rng(key).gumbel(size=len(row))).to(row)
    draw_greedily(noisy, out)


def logprobs(scores: Tensor, rules: Rules, tokens: Tensor, most: int) -> Tensor:
    """int32 [rows, 2 + 2 * most]: the logprob of the row's token and its rank, then the best tokens and their logprobs.

    Logprobs are float32 bits. What a row did not ask for is undefined.
    """
    raw = rules.table[:, Column.RAW, None] != 0
    if not raw.all():
        scores = torch.where(raw, scores, eligible(scores, rules) / rules.floats(Column.TEMPERATURE)[:, None])
    chosen = tokens.long().clamp(min=0)[:, None]
    rank = 1 + (scores > scores.gather(1, chosen)).sum(1, keepdim=True)
    best = scores.topk(most).indices
    normalized = scores.log_softmax(1).view(torch.int32)
    return torch.cat((normalized.gather(1, chosen), rank.int(), best.int(), normalized.gather(1, best)), dim=1)


def eligible(scores: Tensor, rules: Rules) -> Tensor:
    """A copy of the scores, with -inf for what a row's mask or range rules out."""
    dropped = (scores < rules.floats(Column.FLOOR)[:, None]) | (scores > rules.floats(Column.CEILING)[:, None])
    for row, start in zip(dropped, rules.table[:, Column.MASK].tolist(), strict=True):
        if start >= 0:
            words = rules.masks.flatten()[start : start + -(-len(row) // 32)].cpu().numpy()
            row |= torch.from_numpy(np.unpackbits(words.view(np.uint8), count=len(row), bitorder="little") == 0).to(row)
    # A NaN or an overflow is noticed even where it could not have been drawn.
    return scores.masked_fill(dropped & scores.isfinite(), -torch.inf)


def _keep_mass(row: Tensor, temperature: float, merit: Tensor, mass: float) -> None:
    ranked, order = merit.sort(descending=True)
    needed = ((row.double() / temperature).softmax(0)[order].cumsum(0) < mass).sum().clamp(max=len(row) - 1)
    row.masked_fill_((merit < ranked[needed]) & row.isfinite(), -torch.inf)
