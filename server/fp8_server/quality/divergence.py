"""How far a model's next-token distributions are from a reference's."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

# Bounds the temporaries, which are as wide as the vocabulary.
_ROWS_AT_ONCE = 64


class Divergence:
    """Add windows, then read the `figures`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._per_token: list[Tensor] = []

    def add(self, logits: Tensor, reference_logits: Tensor, next_tokens: Tensor) -> None:
        """Row i of both [tokens, vocab] predicts `next_tokens[i]`."""
        pieces = (each.split(_ROWS_AT_ONCE) for each in (logits, reference_logits, next_tokens))
        for piece in zip(*pieces, strict=True):
            ours, theirs, wanted = (each.to(self._device) for each in piece)
            log_q, log_p = ours.log_softmax(-1), theirs.log_softmax(-1)
            surprises = [-log.gather(1, wanted[:, None])[:, 0] for log in (log_q, log_p)]
            kl = (log_p.exp() * (log_p - log_q)).sum(-1).clamp_(min=0)  # Rounding can take it just below.
            self._per_token.append(torch.stack((*surprises, kl, (ours.argmax(-1) == theirs.argmax(-1)).float())).cpu())

    def figures(self) -> dict[str, Any]:
        surprise, _, kl, agrees = torch.cat(self._per_token, dim=1).double()
        return {
            "perplexity": _perplexity(surprise),
            "mean_kl": kl.mean().item(),
            "p99_kl": kl.quantile(0.99).item(),
            "top1_agreement": agrees.mean().item(),
        }

    def reference_perplexity(self) -> float:
        return _perplexity(torch.cat(self._per_token, dim=1)[1].double())


def _perplexity(surprises: Tensor) -> float:
    # A ruined model's would overflow, and JSON has no infinity.
    return math.exp(min(surprises.mean().item(), math.floor(math.log(sys.float_info.max))))
