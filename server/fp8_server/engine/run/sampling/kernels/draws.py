"""Drawing a token: the best score, after Gumbel noise for the rows that sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import most_warps, power_of_two_above
from fp8_server.engine.run.sampling.kernels.rows import (
    COLUMNS,
    DRAW,
    SAMPLES,
    SEED_HIGH,
    SEED_LOW,
    TEMPERATURE,
    first_best,
    load_eligible,
    load_float,
    view_of,
)
from fp8_server.engine.run.sampling.rules import NOT_FINITE, NOTHING_LEFT, Rules

BLOCK = 4096
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_NOTHING_LEFT = tl.constexpr(NOTHING_LEFT)


def draw_greedily(scores: Tensor, out: Tensor) -> None:
    """One launch: with no noise to compute, one program can read a whole row."""
    rows, vocab = scores.shape
    _greedy_kernel[(rows,)](scores, out, vocab, BLOCK, num_warps=most_warps(scores.device))


def draw(scores: Tensor, rules: Rules, out: Tensor) -> None:
    rows, vocab = scores.shape
    blocks = -(-vocab // BLOCK)
    bests = torch.empty((rows, blocks), dtype=torch.float32, device=scores.device)
    tokens = torch.empty((rows, blocks), dtype=torch.int32, device=scores.device)
    _block_best_kernel[(rows, blocks)](scores, rules.table, rules.masks, bests, tokens, vocab, BLOCK, num_warps=8)
    _row_best_kernel[(rows,)](bests, tokens, out, vocab, blocks, power_of_two_above(blocks), num_warps=1)


@triton.jit
def _greedy_kernel(scores: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    scores += tl.program_id(0).to(tl.int64) * VOCAB
    bests = tl.full((BLOCK,), float("-inf"), tl.float32)
    tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, 4 * BLOCK):
        for piece in tl.static_range(4):  # So that several loads are under way at once.
            ids = start + piece * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(scores + ids, ids < VOCAB, float("-inf"))
            values = tl.where(values != values, float("inf"), values)
            tokens = tl.where(values > bests, ids, tokens)
            bests = tl.maximum(bests, values)
    _store_winner(out, bests, tokens, VOCAB)


@triton.jit
def _block_best_kernel(
    scores: tl.tensor,
    rules: tl.tensor,
    masks: tl.tensor,
    bests: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rules += tl.program_id(0) * COLUMNS
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = load_eligible(view_of(scores, rules, masks, VOCAB), ids, VOCAB)
    if tl.load(rules + SAMPLES) != 0:
        values = values / load_float(rules + TEMPERATURE) + _gumbel(rules, ids)
    best, token = first_best(values, ids, VOCAB)
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(bests + place, best)
    tl.store(tokens + place, token)


@triton.jit
def _gumbel(rules: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low = tl.load(rules + SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(rules + SEED_HIGH).to(tl.uint32, bitcast=True)
    seed = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
    zeros = tl.zeros_like(ids)
    bits, _, _, _ = tl.philox(seed, ids, zeros + tl.load(rules + DRAW), zeros, zeros)
    # Winners come from the smallest of these numbers, where float32 is dense and 1 - uniform would lose them.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1.0 / 4294967296.0), 0.99999994)
    return -tl.log(tl.where(uniform < 0.001, uniform + 0.5 * uniform * uniform, -tl.log(1.0 - uniform)))


@triton.jit
def _row_best_kernel(
    bests: tl.tensor, tokens: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> None:
    blocks = tl.arange(0, PADDED)
    places = tl.program_id(0) * COUNT + blocks
    values = tl.load(bests + places, blocks < COUNT, float("-inf"))
    _store_winner(out, values, tl.load(tokens + places, blocks < COUNT, VOCAB), VOCAB)


@triton.jit
def _store_winner(out: tl.tensor, values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> None:
    best, token = first_best(values, tokens, VOCAB)
    token = tl.where(best == float("-inf"), _NOTHING_LEFT, token)
    tl.store(out + tl.program_id(0), tl.where(best == float("inf"), _NOT_FINITE, token))
