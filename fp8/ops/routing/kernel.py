"""The router's choice, and each expert's list of pairs. Nothing is sorted, and the host reads nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.kernels.operands import Source, load_row, source_of
from fp8.numbers.product import Product
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.routing import RoutingRule, Shared


def route(logits: Product, rule: RoutingRule, zeros: Tensor) -> Routing:
    tokens, device = logits.shape[0], logits.parts.device
    choices = rule.choices + bool(rule.shared)
    routing = Routing(
        torch.empty((choices, tokens), dtype=torch.int32, device=device),
        torch.empty((choices, tokens), dtype=torch.float32, device=device),
        zeros,
        torch.empty((rule.stacked_experts, tokens), dtype=torch.int32, device=device),
    )
    _route_kernel[(tokens,)](
        source_of(logits),
        *routing,
        rule.experts,
        power_of_two_above(rule.experts),
        rule.choices,
        power_of_two_above(choices),
        rule.renormalize,
        bool(rule.shared),
        rule.shared == Shared.GATED,
        num_warps=1,
        **launch_options(device),
    )
    return routing


@triton.jit
def _route_kernel(
    logits: Source,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SHARED: tl.constexpr,
    GATED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    ids, choices = tl.arange(0, BLOCK), tl.arange(0, CHOICES_BLOCK)
    scores = tl.where(ids < EXPERTS, load_row(logits, ids, ids < EXPERTS), float("-inf"))
    shared_weight = sigmoid(load_row(logits, tl.zeros_like(choices) + EXPERTS, choices >= 0)) if GATED else 1.0
    shares = tl.exp(scores - tl.max(scores))
    total = tl.sum(shares)
    # Compared as integers, among which NaN has a place too: every token must get distinct, real experts.
    left = tl.where(ids < EXPERTS, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, chosen_shares = tl.zeros_like(choices), tl.zeros(choices.shape, tl.float32)
    for choice in tl.static_range(CHOICES):
        # Two reductions of integers are one instruction each. One that carries indices takes ten shuffles.
        best = tl.max(left)
        expert = tl.min(tl.where(left == best, ids, BLOCK))
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_shares = tl.where(choices == choice, best.to(tl.float32, bitcast=True), chosen_shares)
        left = tl.where(ids == expert, -1, left)
    chosen_shares /= tl.sum(chosen_shares) if RENORMALIZE else total
    if SHARED:
        chosen = tl.where(choices == CHOICES, EXPERTS, chosen)
        chosen_shares = tl.where(choices == CHOICES, shared_weight, chosen_shares)
    pairs, real = choices * tokens + token, choices < (CHOICES + 1 if SHARED else CHOICES)
    tl.store(experts + pairs, chosen, real)
    tl.store(weights + pairs, chosen_shares, real)
    # The order of an expert's pairs varies from run to run, but no pair's sums depend on it.
    places = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
    tl.store(members + chosen * tokens + places, pairs, real)
