"""The order in which scores are adjusted and drawn from."""

from collections.abc import Mapping
from types import ModuleType

import numpy as np
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8_server.engine.run.sampling import reference
from fp8_server.engine.run.sampling.adjust import add_biases, forbid, penalize
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.rules import Rules
from fp8_server.engine.schedule.sequence import Sequence


def sample(
    scores: Tensor, sequences: list[Sequence], allowed: Mapping[int, np.ndarray], out: Tensor
) -> PendingLogprobs | None:
    """Draw a token for each row into `out`, using up `scores`. Returns the logprobs of the rows that ask for them."""
    ops = _ops_for(scores)
    penalize(scores, sequences)
    add_biases(scores, sequences)
    forbid(scores, allowed)
    settings = [sequence.request.sampling for sequence in sequences]
    rules = None
    if any(s.temperature for s in settings):
        draw_numbers = [len(sequence.tokens) - sequence.prompt_length for sequence in sequences]
        rules = Rules.of(settings, draw_numbers, scores.shape[1], scores.device)
        scores /= rules.temperature[:, None]
        if any(s.top_k or s.top_p < 1 or s.typical_p < 1 for s in settings):
            ops.truncate(scores, rules)
    ops.draw(scores, rules, out)

    asking = {row: count for row, sequence in enumerate(sequences) if (count := sequence.request.logprobs) is not None}
    if not asking:
        return None
    rows = upload({"rows": np.array(list(asking))}, scores.device)["rows"]
    return PendingLogprobs(scores[rows], out[rows], list(asking.values()))


def _ops_for(scores: Tensor) -> ModuleType:
    if not scores.is_cuda:
        return reference
    from fp8_server.engine.run.sampling import kernels  # A CPU build of torch brings no Triton.

    return kernels
