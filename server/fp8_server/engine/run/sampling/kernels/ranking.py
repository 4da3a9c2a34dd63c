"""Logprobs in one pass over the scores: blocks are summed up first, and only those with a winner are read again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import power_of_two_above
from fp8_server.engine.run.sampling.kernels.rows import (
    ALTERNATIVES,
    COLUMNS,
    RAW,
    TEMPERATURE,
    View,
    first_best,
    load_eligible,
    load_float,
    store_float,
    view_of,
)
from fp8_server.engine.run.sampling.rules import Rules

BLOCK = 2048
# A block's best score, its first token with that score, its weight beside that token's, and how many beat the chosen.
SUMMARY = tl.constexpr(4)


def logprobs(scores: Tensor, rules: Rules, tokens: Tensor, most: int) -> Tensor:
    rows, vocab = scores.shape
    blocks = -(-vocab // BLOCK)
    summaries = torch.empty((rows, blocks, SUMMARY.value), dtype=torch.int32, device=scores.device)
    out = torch.empty((rows, 2 + 2 * most), dtype=torch.int32, device=scores.device)
    inputs = (scores, rules.table, rules.masks, tokens, summaries)
    _block_summary_kernel[(rows, blocks)](*inputs, vocab, BLOCK)
    _row_logprobs_kernel[(rows,)](*inputs, out, most, vocab, BLOCK, blocks, power_of_two_above(blocks))
    return out


@triton.jit
def _block_summary_kernel(
    scores: tl.tensor,
    rules: tl.tensor,
    masks: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rules += tl.program_id(0) * COLUMNS
    if tl.load(rules + ALTERNATIVES) < 0:
        return
    view, sharpness = _reported(scores, rules, masks, VOCAB)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = load_eligible(view, ids, VOCAB)
    best, token = first_best(values, ids, VOCAB)
    weights = tl.where(values > float("-inf"), tl.exp((values - best) * sharpness), 0.0)
    summaries += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * SUMMARY
    store_float(summaries, best)
    tl.store(summaries + 1, token)
    store_float(summaries + 2, tl.sum(weights))
    tl.store(summaries + 3, tl.sum((values > _chosen_score(view, tokens, VOCAB)).to(tl.int32)))


@triton.jit(do_not_specialize=["most"])
def _row_logprobs_kernel(
    scores: tl.tensor,
    rules: tl.tensor,
    masks: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    most: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    rules += tl.program_id(0) * COLUMNS
    alternatives = tl.load(rules + ALTERNATIVES)
    if alternatives < 0:
        return
    view, sharpness = _reported(scores, rules, masks, VOCAB)
    blocks = tl.arange(0, PADDED)
    real = blocks < COUNT
    summaries += (tl.program_id(0) * COUNT + blocks) * SUMMARY
    bests = tl.where(real, tl.load(summaries, real, 0).to(tl.float32, bitcast=True), float("-inf"))
    leaders = tl.load(summaries + 1, real, VOCAB)
    weights = tl.load(summaries + 2, real, 0).to(tl.float32, bitcast=True)
    peak = tl.max(bests)
    log_total = tl.log(tl.sum(weights * tl.exp((bests - peak) * sharpness)))
    out += tl.program_id(0).to(tl.int64) * (2 + 2 * most)
    store_float(out, (_chosen_score(view, tokens, VOCAB) - peak) * sharpness - log_total)
    tl.store(out + 1, 1 + tl.sum(tl.load(summaries + 3, real, 0)))
    for place in range(alternatives):
        best, token = first_best(bests, leaders, VOCAB)
        tl.store(out + 2 + place, token)
        store_float(out + 2 + most + place, (best - peak) * sharpness - log_total)
        # Tokens are listed by falling score and then by rising id, so this one tells which of its block are left.
        ids = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
        values = load_eligible(view, ids, VOCAB)
        left = (values < best) | ((values == best) & (ids > token))
        next_best, successor = first_best(tl.where(left, values, float("-inf")), tl.where(left, ids, VOCAB), VOCAB)
        bests = tl.where(blocks == token // BLOCK, next_best, bests)
        leaders = tl.where(blocks == token // BLOCK, successor, leaders)


@triton.jit
def _reported(scores: tl.tensor, rules: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr) -> tuple["View", tl.tensor]:
    """The view that a row's logprobs describe, and its inverse temperature."""
    row, mask, masked, floor, ceiling = view_of(scores, rules, masks, VOCAB)
    processed = tl.load(rules + RAW) == 0
    floor = tl.where(processed, floor, float("-inf"))
    ceiling = tl.where(processed, ceiling, float("inf"))
    sharpness = tl.where(processed, 1 / load_float(rules + TEMPERATURE), 1.0)
    return (row, mask, masked & processed, floor, ceiling), sharpness


@triton.jit
def _chosen_score(view: "View", tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return load_eligible(view, tl.maximum(tl.load(tokens + tl.program_id(0)), 0), VOCAB)  # A failed draw is negative.
