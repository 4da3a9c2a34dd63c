"""Penalties and biases. Each touches only the rows that ask for it."""

from array import array

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8_server.engine.messages import Sampling
from fp8_server.engine.schedule.sequence import Sequence


def penalize(scores: Tensor, sequences: list[Sequence], assumed: list[list[int]]) -> None:
    rows = [row for row, sequence in enumerate(sequences) if _has_penalty(sequence.request.sampling)]
    if not rows:
        return
    chosen = [sequences[row] for row in rows]
    vocab = scores.shape[1]
    histories = [
        sequence.tokens + array("i", assumed[row]) if assumed[row] else sequence.tokens
        for row, sequence in zip(rows, chosen, strict=True)
    ]
    lengths = list(map(len, histories))
    samplings = [sequence.request.sampling for sequence in chosen]
    factors = [
        (s.repetition_penalty, s.share_penalty / length, s.frequency_penalty, s.presence_penalty)
        for s, length in zip(samplings, lengths, strict=True)
    ]
    tables = {
        "tokens": np.frombuffer(b"".join(histories), np.int32),
        "rows": np.array(rows),
        "lengths": np.array(lengths),
        "outputs_from": np.cumsum(lengths) - lengths + [sequence.prompt_length for sequence in chosen],
        "factors": np.array(factors).clip(-1e30, 1e30).astype(np.float32).view(np.int32),
    }
    sent = upload(tables, scores.device)
    # One entry for each token of each history. Entries of the same token compute and write the same score.
    owners = torch.repeat_interleave(sent["lengths"], output_size=sum(lengths))
    is_output = torch.arange(len(owners), device=scores.device) >= sent["outputs_from"][owners]
    bins = owners.long() * vocab + sent["tokens"]
    tally = scores.new_zeros(len(rows) * vocab, 2)
    tally.index_add_(0, bins, torch.stack((torch.ones_like(is_output), is_output), dim=1).float())
    count, output_count = tally[bins].T
    repetition, share, frequency, presence = sent["factors"].view(torch.float32)[owners].T
    places = (sent["rows"][owners], sent["tokens"])
    seen = scores[places]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    scores[places] = seen - share * count - frequency * output_count - presence * (output_count > 0)


def add_biases(scores: Tensor, sequences: list[Sequence]) -> None:
    entries = [
        (row, token, bias)
        for row, sequence in enumerate(sequences)
        for token, bias in sequence.request.sampling.logit_bias.items()
    ]
    if entries:
        rows, tokens, biases = map(np.array, zip(*entries, strict=True))
        sent = upload(
            {"rows": rows, "tokens": tokens, "biases": biases.astype(np.float32).view(np.int32)}, scores.device
        )
        scores[sent["rows"], sent["tokens"]] += sent["biases"].view(torch.float32)


def adjusts(sampling: Sampling) -> bool:
    return _has_penalty(sampling) or bool(sampling.logit_bias)


def _has_penalty(s: Sampling) -> bool:
    return bool(s.repetition_penalty != 1 or s.share_penalty or s.frequency_penalty or s.presence_penalty)
