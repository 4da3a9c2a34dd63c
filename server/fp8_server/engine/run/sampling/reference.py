"""Truncating and drawing in plain torch. It serves CPUs, and the kernels are tested against it."""

import numpy as np
import torch
from torch import Tensor

from fp8_server.engine.run.sampling.rules import Rules


def truncate(scores: Tensor, rules: Rules) -> None:
    """Apply top-k, top-p and typical-p in turn, by setting scores to -inf. Ties at a cut all stay."""
    limits = zip(rules.top_k.tolist(), rules.top_p.tolist(), rules.typical_p.tolist(), strict=True)
    for row, (top_k, top_p, typical_p) in zip(scores, limits, strict=True):
        if top_k:
            row.masked_fill_(row < row.topk(int(top_k)).values[-1], -torch.inf)
        if top_p < 1:
            _keep_mass(row, row, top_p)
        if typical_p < 1:
            mean = (row.softmax(0) * row).nansum()
            _keep_mass(row, -(row - mean).abs(), typical_p)


def draw(scores: Tensor, rules: Rules | None, out: Tensor) -> None:
    """Write each row's token to `out`, or -1 if its scores are not a distribution. Without rules, all are greedy."""
    noisy = scores if rules is None else scores.clone()
    for row, (samples, *key) in enumerate([] if rules is None else rules.noise.cpu().numpy().view(np.uint32).tolist()):
        if samples:
            noisy[row] += torch.from_numpy(np.random.default_rng(key).gumbel(size=scores.shape[1])).to(scores)
    best, tokens = noisy.max(1)
    out.copy_(torch.where(best.isfinite(), tokens, -1))


def _keep_mass(row: Tensor, merit: Tensor, mass: float) -> None:
    ranked, order = merit.sort(descending=True)
    needed = (row.double().softmax(0)[order].cumsum(0) < mass).sum().clamp(max=len(row) - 1)
    row.masked_fill_(merit < ranked[needed], -torch.inf)
