"""Truncating and drawing in Triton, with no sort: a cut is found by bisection, a token by the Gumbel maximum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import most_warps, power_of_two_above
from fp8_server.engine.run.sampling.rules import Rules

DRAW_BLOCK = 4096
TRUNCATE_BLOCK = 16384


def truncate(scores: Tensor, rules: Rules) -> None:
    rows, vocab = scores.shape
    block = min(power_of_two_above(vocab), TRUNCATE_BLOCK)
    warps = most_warps(scores.device)
    _truncate_kernel[(rows,)](scores, rules.top_k, rules.top_p, rules.typical_p, vocab, block, num_warps=warps)


def draw(scores: Tensor, rules: Rules | None, out: Tensor) -> None:
    rows, vocab = scores.shape
    blocks = -(-vocab // DRAW_BLOCK)
    bests = torch.empty((rows, blocks), dtype=torch.float32, device=scores.device)
    tokens = torch.empty((rows, blocks), dtype=torch.int32, device=scores.device)
    _block_best_kernel[(rows, blocks)](scores, rules and rules.noise, bests, tokens, vocab, DRAW_BLOCK, num_warps=8)
    _row_best_kernel[(rows,)](bests, tokens, out, blocks, power_of_two_above(blocks), num_warps=1)


@triton.jit
def _block_best_kernel(
    scores: tl.tensor, noise: tl.tensor, bests: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(scores + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, float("-inf"))
    if noise is not None:  # noqa: SIM102 - the first test is settled when compiling, the second when running.
        if tl.load(noise + 4 * row) != 0:
            values += _gumbel(noise + 4 * row + 1, ids)
    values = tl.where(values != values, float("inf"), values)
    best = tl.max(values)
    tl.store(bests + row * tl.num_programs(1) + block, best)
    tl.store(tokens + row * tl.num_programs(1) + block, tl.min(tl.where(values == best, ids, VOCAB)))


@triton.jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    zeros = tl.zeros_like(ids)
    bits, _, _, _ = tl.philox(
        (high.to(tl.uint64) << 32) | low.to(tl.uint64), ids, zeros + tl.load(key + 2), zeros, zeros
    )
    # Winners come from the smallest of these numbers, where float32 is dense and 1 - uniform would lose them.
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1.0 / 4294967296.0), 0.99999994)
    return -tl.log(tl.where(uniform < 0.001, uniform + 0.5 * uniform * uniform, -tl.log(1.0 - uniform)))


@triton.jit
def _row_best_kernel(
    bests: tl.tensor, tokens: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, blocks = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(bests + row * COUNT + blocks, blocks < COUNT, float("-inf"))
    best = tl.max(values)
    token = tl.min(tl.where(values == best, tl.load(tokens + row * COUNT + blocks, blocks < COUNT, 0), 2147483647))
    tl.store(out + row, tl.where(tl.abs(best) < float("inf"), token, -1))


@triton.jit
def _truncate_kernel(
    scores: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    typical_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    scores += row.to(tl.int64) * VOCAB
    count, mass, typical_mass = tl.load(top_k + row), tl.load(top_p + row), tl.load(typical_p + row)
    if count > 0:
        _keep(scores, count, "count", VOCAB, BLOCK)
    if mass < 1:
        _keep(scores, mass, "mass", VOCAB, BLOCK)
    if typical_mass < 1:
        _keep(scores, typical_mass, "typical", VOCAB, BLOCK)


@triton.jit
def _keep(scores: tl.tensor, amount: tl.tensor, RULE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Keep the fewest best tokens whose count or share of probability reaches `amount`."""
    INF: tl.constexpr = float("inf")
    peak, least, total, mean = _survey(scores, VOCAB, BLOCK)
    target = amount if RULE == "count" else amount * total
    low, high = least, peak
    if RULE == "typical":
        low, high = -tl.maximum(peak - mean, mean - least), tl.zeros_like(peak)
    # The cut lies in [low, high]. Each pass moves one end to a merit that occurs, so that the two meet exactly.
    low_weight, high_weight = tl.full((), VOCAB, tl.float32) if RULE == "count" else total, tl.zeros_like(peak)
    guess = tl.full((), False, tl.int1)
    while (low < high) & (peak < INF):
        # Guessing from the weights at the two ends saves passes. A poor guess is followed by a bisection.
        share = tl.clamp((low_weight - target) / tl.maximum(low_weight - high_weight, 1e-30), 0.03, 0.97)
        share, width = tl.where(guess, share, 0.5), high - low
        middle = (1 - share) * low + share * high
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight = tl.zeros((BLOCK // 4,), tl.float32)
        above, below = weight + INF, weight - INF
        for start in range(0, VOCAB, BLOCK):
            for piece in tl.static_range(4):
                values = _load(scores, start + piece * (BLOCK // 4), VOCAB, BLOCK // 4)
                merit = _merit(values, mean, RULE)
                kept = merit >= middle
                weight += tl.where(kept, 1.0 if RULE == "count" else tl.exp(values - peak), 0.0)
                above = tl.where(kept, tl.minimum(above, merit), above)
                below = tl.where(kept, below, tl.maximum(below, merit))
        kept_weight, least_kept, best_dropped = tl.sum(weight), tl.min(above), tl.max(below)
        enough = (kept_weight >= target) & (least_kept < INF)
        low, high = tl.where(enough, least_kept, low), tl.where(enough, high, tl.maximum(best_dropped, low))
        low_weight, high_weight = tl.where(enough, kept_weight, low_weight), tl.where(enough, high_weight, kept_weight)
        guess = ~guess | (high - low < 0.5 * width)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = _load(scores, start, VOCAB, BLOCK)
        tl.store(scores + ids, tl.where(_merit(values, mean, RULE) < low, -INF, values), ids < VOCAB)
    tl.debug_barrier()  # The next rule reads what other threads wrote.


@triton.jit
def _survey(
    scores: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The highest and lowest finite score, the sum of exp(score - highest), and the expected score."""
    INF: tl.constexpr = float("inf")
    peak, least = tl.full((), -INF, tl.float32), tl.full((), INF, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        values = _load(scores, start, VOCAB, BLOCK)
        peak = tl.maximum(peak, tl.max(values))
        least = tl.minimum(least, tl.min(tl.where(values > -INF, values, INF)))
    total, moment = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, VOCAB, BLOCK):
        values = _load(scores, start, VOCAB, BLOCK)
        weights = tl.exp(values - peak)
        total += tl.sum(weights)
        moment += tl.sum(weights * tl.where(weights > 0, values, 0.0))
    return peak, least, total, moment / total


@triton.jit
def _load(scores: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, COUNT)
    return tl.load(scores + ids, ids < VOCAB, float("-inf"))


@triton.jit
def _merit(values: tl.tensor, mean: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    # A token is typical when its surprise is near the entropy, which is when its score is near the expected score.
    return -tl.abs(values - mean) if RULE == "typical" else values
