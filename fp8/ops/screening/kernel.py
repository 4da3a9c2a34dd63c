"""The kernels of a `Screen`. By Cauchy and Schwarz, |w x - w' x'| is at most |w - w'| |x| + |w'| |x - x'|."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.ops.screening import MOST_ROWS, Screen

TOKENS = 64
DEPTH = 256
STAGES = 3
RESCORED_TOKENS = 256
_LARGEST_CODE = tl.constexpr(127.0)
_FINE_STEPS = tl.constexpr(254.0)  # An input is two codes. The second counts these parts of the first one's step.
_FLOAT32_ERROR = tl.constexpr(2.0**-14)  # Far more than float32 sums lose, as a share of |w| |x|.
_FACTS = tl.constexpr(4)  # Of an input: its step, its length, that of its error, and the best lower bound.


def copy_weight(screen: Screen) -> None:
    vocab, size = screen.weight.shape
    block = power_of_two_above(size)
    _copy_weight_kernel[(vocab,)](*screen, vocab, size, block, num_warps=warps_for(block, 32))


def score_contenders(screen: Screen, hidden: Tensor) -> Tensor:
    (vocab, size), rows, device = screen.weight.shape, len(hidden), hidden.device
    hidden, block, options = hidden.contiguous(), power_of_two_above(size), launch_options(device)
    codes = torch.empty((rows, 2, size), dtype=torch.int8, device=device)
    facts = torch.empty((rows, _FACTS.value), dtype=torch.float32, device=device)
    scores = torch.empty((rows, vocab), dtype=torch.float32, device=device)
    _split_input_kernel[(rows,)](hidden, codes, facts, size, block, num_warps=warps_for(block, 8), **options)
    tile = (TOKENS, MOST_ROWS, DEPTH)
    _bound_kernel[(-(-vocab // TOKENS),)](
        screen.codes, screen.measures, codes, facts, scores, rows, vocab, size, *tile, num_stages=STAGES, **options
    )
    _rescore_kernel[(rows, -(-vocab // RESCORED_TOKENS))](
        screen.weight, hidden, facts, scores, vocab, size, RESCORED_TOKENS, block, **options
    )
    return scores


@triton.jit
def _nearest(values: tl.tensor) -> tl.tensor:
    return tl.clamp(tl.floor(values + 0.5), -_LARGEST_CODE, _LARGEST_CODE)


@triton.jit
def _step_for(values: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(values)), 1e-30) / _LARGEST_CODE


@triton.jit
def _length(values: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(values * values))


@triton.jit
def _copy_weight_kernel(
    weight: tl.tensor,
    codes: tl.tensor,
    measures: tl.tensor,
    VOCAB: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(weight + token * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    step = _step_for(values)
    steps = _nearest(values / step)
    tl.store(codes + token * SIZE + columns, steps.to(tl.int8), columns < SIZE)
    tl.store(measures + token, step)
    tl.store(measures + VOCAB + token, _length(steps * step))
    tl.store(measures + 2 * VOCAB + token, _length(values - steps * step))


@triton.jit
def _split_input_kernel(
    hidden: tl.tensor, codes: tl.tensor, facts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """One code would be too coarse, since a few features of a hidden state are far larger than the rest."""
    await_inputs(EARLY)
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(hidden + row * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
    step, length = _step_for(values), _length(values)
    coarse = _nearest(values / step)
    fine = _nearest((values / step - coarse) * _FINE_STEPS)
    tl.store(codes + 2 * row * SIZE + columns, coarse.to(tl.int8), columns < SIZE)
    tl.store(codes + (2 * row + 1) * SIZE + columns, fine.to(tl.int8), columns < SIZE)
    facts += row * _FACTS
    tl.store(facts, step)
    tl.store(facts + 1, length)
    tl.store(facts + 2, _length(values - (coarse + fine / _FINE_STEPS) * step) + _FLOAT32_ERROR * length)
    tl.store(facts + 3, float("-inf"))


@triton.jit(do_not_specialize=["row_count"])
def _bound_kernel(
    weight_codes: tl.tensor,
    measures: tl.tensor,
    input_codes: tl.tensor,
    facts: tl.tensor,
    upper_bounds: tl.tensor,
    row_count: tl.tensor,
    VOCAB: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY, RELEASE=False)
    # Places past the end repeat the last token.
    tokens = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), VOCAB - 1)
    pieces, depths = tl.arange(0, 2 * ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    weights, inputs = weight_codes + tokens.to(tl.int64)[:, None] * SIZE + depths, input_codes + pieces * SIZE + depths
    sums = tl.zeros((TOKENS, 2 * ROWS), tl.int32)
    for done in range(0, SIZE, DEPTH):
        inside = (done + depths < SIZE) | (SIZE % DEPTH == 0)
        weight = tl.load(weights + done, inside, 0, eviction_policy="evict_first")
        sums = tl.dot(weight, tl.load(inputs + done, inside & (pieces < 2 * row_count), 0).T, sums, out_dtype=tl.int32)
    coarse, fine = tl.split(tl.reshape(sums.to(tl.float32), (TOKENS, ROWS, 2)))

    rows = tl.arange(0, ROWS)
    exists = rows < row_count
    step, length, error = [tl.load(facts + rows * _FACTS + fact, exists, 0.0)[None, :] for fact in (0, 1, 2)]
    own_step, own_length, own_error = [tl.load(measures + at * VOCAB + tokens)[:, None] for at in (0, 1, 2)]
    estimates = (coarse + fine / _FINE_STEPS) * own_step * step
    margins = own_error * length + own_length * error
    tl.store(upper_bounds + rows[None, :] * VOCAB + tokens[:, None], estimates + margins, exists[None, :])
    tl.atomic_max(facts + rows * _FACTS + 3, tl.max(estimates - margins, 0), exists, sem="relaxed")


@triton.jit
def _rescore_kernel(
    weight: tl.tensor,
    hidden: tl.tensor,
    facts: tl.tensor,
    scores: tl.tensor,
    VOCAB: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Turns upper bounds into scores. One that is not finite stays, for the draw to report."""
    await_inputs(EARLY)
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    bounds = tl.load(scores + row * VOCAB + tokens, tokens < VOCAB, float("-inf"))
    floor = tl.load(facts + row * _FACTS + 3)
    results = tl.where(bounds < floor, float("-inf"), bounds)
    left = tl.where(tl.abs(results) < float("inf"), tokens, VOCAB)
    token = tl.min(left)
    while token < VOCAB:
        stored = tl.load(weight + token.to(tl.int64) * SIZE + columns, columns < SIZE, 0.0).to(tl.float32)
        score = tl.sum(stored * tl.load(hidden + row * SIZE + columns, columns < SIZE, 0.0).to(tl.float32))
        results, left = tl.where(tokens == token, score, results), tl.where(tokens == token, VOCAB, left)
        token = tl.min(left)
    tl.store(scores + row * VOCAB + tokens, results, tokens < VOCAB)
