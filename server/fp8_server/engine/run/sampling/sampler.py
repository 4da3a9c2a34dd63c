"""The order in which scores are adjusted and drawn from."""

from types import ModuleType

import numpy as np
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.sampling import reference
from fp8_server.engine.run.sampling.adjust import add_biases, adjusts, penalize
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.rules import Masks, Row, Rules
from fp8_server.engine.schedule.sequence import Sequence


def sample(
    scores: Tensor, sequences: list[Sequence], masks: Masks | None, out: Tensor, assumed: list[list[int]] | None = None
) -> PendingLogprobs | None:
    """Draw a token for each row into `out`, using up `scores`. Returns the logprobs of the rows that ask for them.

    A row draws as if its sequence had gone on with the drafts that it has `assumed`.
    """
    assumed = assumed or [[]] * len(sequences)
    ops = ops_for(scores)
    requests = [sequence.request for sequence in sequences]
    raw_rows = None
    if any(adjusts(request.sampling) for request in requests):
        raw_rows = _save_raw_rows(scores, requests)
        penalize(scores, sequences, assumed)
        add_biases(scores, sequences)
    if masks is None and not any(request.sampling.temperature or request.logprobs is not None for request in requests):
        ops.draw_greedily(scores, out)
        return None
    rows = [
        Row(request.sampling, len(sequence.tokens) + len(drafts) - sequence.prompt_length, request.logprobs)
        for request, sequence, drafts in zip(requests, sequences, assumed, strict=True)
    ]
    rules = Rules.of(rows, masks, scores.shape[1], scores.device)
    if any(_truncates(request.sampling) for request in requests):
        ops.truncate(scores, rules)
    ops.draw(scores, rules, out)
    if raw_rows is not None:
        scores.index_copy_(0, *raw_rows)
    alternatives = [request.logprobs for request in requests]
    most = max((count for count in alternatives if count is not None), default=None)
    if most is None:
        return None
    return PendingLogprobs(ops.logprobs(scores, rules, out, min(most, scores.shape[1])), alternatives)


def score(logits: Tensor, tokens: np.ndarray, alternatives: int) -> PendingLogprobs:
    """The model's own logprobs for tokens that are known, one to a row."""
    count, vocab = logits.shape
    rules = Rules.of([Row(Sampling(raw_logprobs=True), alternatives=alternatives)] * count, None, vocab, logits.device)
    sent = upload({"tokens": tokens}, logits.device)["tokens"]
    table = ops_for(logits).logprobs(logits, rules, sent, min(alternatives, vocab))
    return PendingLogprobs(table, [alternatives] * count)


def _save_raw_rows(scores: Tensor, requests: list[Request]) -> tuple[Tensor, Tensor] | None:
    """Only penalties and biases change scores. Returns the rows that must be put back for their logprobs."""
    rows = [
        row
        for row, request in enumerate(requests)
        if request.logprobs is not None and request.sampling.raw_logprobs and adjusts(request.sampling)
    ]
    if not rows:
        return None
    indices = upload({"rows": np.array(rows)}, scores.device)["rows"].long()
    return indices, scores[indices]


def _truncates(s: Sampling) -> bool:
    return bool(s.temperature and (s.min_p or s.top_k or s.top_p < 1 or s.typical_p < 1))


def ops_for(scores: Tensor) -> ModuleType:
    if not scores.is_cuda:
        return reference
    from fp8_server.engine.run.sampling import kernels  # A CPU build of torch brings no Triton.

    return kernels
