"""Truncating with no sort: a cut is found by bisection."""

import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import most_warps, power_of_two_above
from fp8_server.engine.run.sampling.kernels.rows import (
    CEILING,
    COLUMNS,
    FLOOR,
    MIN_P_GAP,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TYPICAL_P,
    View,
    load_eligible,
    load_float,
    store_float,
    view_of,
)
from fp8_server.engine.run.sampling.rules import Rules

# A pass takes four blocks at a time, so that several loads are under way at once.
MOST_BLOCK = 4096


def truncate(scores: Tensor, rules: Rules) -> None:
    rows, vocab = scores.shape
    block = min(power_of_two_above(vocab // 4), MOST_BLOCK)
    _truncate_kernel[(rows,)](scores, rules.table, rules.masks, vocab, block, num_warps=most_warps(scores.device))


@triton.jit
def _truncate_kernel(
    scores: tl.tensor, rules: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rules += tl.program_id(0) * COLUMNS
    row, mask, masked, floor, ceiling = view_of(scores, rules, masks, VOCAB)
    sharpness = 1 / load_float(rules + TEMPERATURE)
    gap = load_float(rules + MIN_P_GAP)
    if gap < float("inf"):
        peak, _ = _extremes((row, mask, masked, floor, ceiling), VOCAB, BLOCK)
        floor = peak - gap
    count = load_float(rules + TOP_K)
    if count > 0:
        floor, ceiling = _keep((row, mask, masked, floor, ceiling), sharpness, count, "count", VOCAB, BLOCK)
    mass = load_float(rules + TOP_P)
    if mass < 1:
        floor, ceiling = _keep((row, mask, masked, floor, ceiling), sharpness, mass, "mass", VOCAB, BLOCK)
    mass = load_float(rules + TYPICAL_P)
    if mass < 1:
        floor, ceiling = _keep((row, mask, masked, floor, ceiling), sharpness, mass, "typical", VOCAB, BLOCK)
    tl.debug_barrier()  # Every thread has read the range before one overwrites it.
    store_float(rules + FLOOR, floor)
    store_float(rules + CEILING, ceiling)


@triton.jit
def _keep(
    view: "View", sharpness: tl.tensor, amount: tl.tensor, RULE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of the fewest best tokens whose count or share of probability reaches `amount`."""
    INF: tl.constexpr = float("inf")
    peak, least = _extremes(view, VOCAB, BLOCK)
    total, mean = _moments(view, peak, sharpness, VOCAB, BLOCK)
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
        weight = tl.zeros((BLOCK,), tl.float32)
        above, below = weight + INF, weight - INF
        for start in range(0, VOCAB, 4 * BLOCK):
            for piece in tl.static_range(4):
                values = load_eligible(view, start + piece * BLOCK + tl.arange(0, BLOCK), VOCAB)
                merit = _merit(values, mean, RULE)
                kept = merit >= middle
                weight += tl.where(kept, 1.0 if RULE == "count" else tl.exp((values - peak) * sharpness), 0.0)
                above = tl.where(kept, tl.minimum(above, merit), above)
                below = tl.where(kept, below, tl.maximum(below, merit))
        kept_weight, least_kept, best_dropped = tl.sum(weight), tl.min(above), tl.max(below)
        enough = (kept_weight >= target) & (least_kept < INF)
        low, high = tl.where(enough, least_kept, low), tl.where(enough, high, tl.maximum(best_dropped, low))
        low_weight, high_weight = tl.where(enough, kept_weight, low_weight), tl.where(enough, high_weight, kept_weight)
        guess = ~guess | (high - low < 0.5 * width)
    if RULE == "typical":
        low, peak = _typical_range(view, mean, low, VOCAB, BLOCK)
    return low, peak


@triton.jit
def _extremes(view: "View", VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest and the lowest eligible score."""
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    lowest = tl.full((BLOCK,), float("inf"), tl.float32)
    for start in range(0, VOCAB, 4 * BLOCK):
        for piece in tl.static_range(4):
            values = load_eligible(view, start + piece * BLOCK + tl.arange(0, BLOCK), VOCAB)
            highest = tl.maximum(highest, values)
            lowest = tl.where(values > float("-inf"), tl.minimum(lowest, values), lowest)
    return tl.max(highest), tl.min(lowest)


@triton.jit
def _moments(
    view: "View", peak: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight of all tokens beside that of the best, and the expected score."""
    totals = tl.zeros((BLOCK,), tl.float32)
    moments = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, 4 * BLOCK):
        for piece in tl.static_range(4):
            values = load_eligible(view, start + piece * BLOCK + tl.arange(0, BLOCK), VOCAB)
            weights = tl.exp((values - peak) * sharpness)
            totals += weights
            moments += weights * tl.where(weights > 0, values, 0.0)
    total = tl.sum(totals)
    return total, tl.sum(moments) / total


@triton.jit
def _typical_range(
    view: "View", mean: tl.tensor, least_merit: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its ends are scores that occur. Computing them from `mean` would round some tokens in or out."""
    lowest = tl.full((BLOCK,), float("inf"), tl.float32)
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        values = load_eligible(view, start + tl.arange(0, BLOCK), VOCAB)
        kept = _merit(values, mean, "typical") >= least_merit
        lowest = tl.where(kept, tl.minimum(lowest, values), lowest)
        highest = tl.where(kept, tl.maximum(highest, values), highest)
    return tl.min(lowest), tl.max(highest)


@triton.jit
def _merit(values: tl.tensor, mean: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    # A token is typical when its surprise is near the entropy, which is when its score is near the expected score.
    return -tl.abs(values - mean) if RULE == "typical" else values
