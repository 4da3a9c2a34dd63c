"""The router's choice, and each expert's list of pairs. Nothing is sorted, and the host reads nothing."""

import torch
import triton
import triton.language as tl

from fp8.matmul.routing import Routing
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.kernels.operands import Source, load_row, source_of
from fp8.numbers.product import Product


def route(logits: Product, choices: int, renormalize: bool) -> Routing:
    (tokens, count), device = logits.shape, logits.parts.device
    routing = Routing(
        torch.empty((choices, tokens), dtype=torch.int32, device=device),
        torch.empty((choices, tokens), dtype=torch.float32, device=device),
        torch.zeros(count, dtype=torch.int32, device=device),
        torch.empty((count, tokens), dtype=torch.int32, device=device),
    )
    sizes = (choices, power_of_two_above(choices), power_of_two_above(count))
    _route_kernel[(tokens,)](source_of(logits), *routing, *sizes, renormalize, num_warps=1, **launch_options(device))
    return routing


@triton.jit
def _route_kernel(
    logits: Source,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    ids, choices = tl.arange(0, BLOCK), tl.arange(0, CHOICES_BLOCK)
    scores = tl.where(ids < logits.COLS, load_row(logits, ids, ids < logits.COLS), float("-inf"))
    shares = tl.exp(scores - tl.max(scores))
    total = tl.sum(shares)
    # Compared as integers, among which NaN has a place too: every token must get distinct, real experts.
    left = tl.where(ids < logits.COLS, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, chosen_shares = tl.zeros_like(choices), tl.zeros(choices.shape, tl.float32)
    for choice in tl.static_range(CHOICES):
        best, expert = tl.max(left, 0, return_indices=True)
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_shares = tl.where(choices == choice, best.to(tl.float32, bitcast=True) / total, chosen_shares)
        left = tl.where(ids == expert, -1, left)
    if RENORMALIZE:
        chosen_shares /= tl.sum(chosen_shares)
    pairs, real = choices * tokens + token, choices < CHOICES
    tl.store(experts + pairs, chosen, real)
    tl.store(weights + pairs, chosen_shares, real)
    # The order of an expert's pairs varies from run to run, but no pair's sums depend on it.
    places = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
    tl.store(members + chosen * tokens + places, pairs, real)
