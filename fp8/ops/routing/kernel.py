"""The router's choice, and each expert's list of pairs. Nothing is sorted, and the host reads nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.kernels.operands import Source, load_row, source_of
from fp8.numbers.product import Product
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.routing import LEAST_TOTAL, RoutingRule, Shared

_LEAST_TOTAL = tl.constexpr(LEAST_TOTAL)
_FIRST, _NEVER = tl.constexpr(2**31 - 1), tl.constexpr(1 - 2**31)  # Above and below every float's `_ordered`.


class _Rule(NamedTuple):
    """A `RoutingRule`. The kernel has a slot for each expert, and pads each group to a power of two."""

    EXPERTS: tl.constexpr
    GROUP_SIZE: tl.constexpr
    GROUP_SLOTS: tl.constexpr
    SLOTS: tl.constexpr
    KEPT_GROUPS: tl.constexpr
    CHOICES: tl.constexpr
    CHOICES_BLOCK: tl.constexpr
    SIGMOID: tl.constexpr
    RENORMALIZE: tl.constexpr
    SCALE: tl.constexpr
    SHARED: tl.constexpr
    GATED: tl.constexpr


def route(
    logits: Product, rule: RoutingRule, zeros: Tensor, correction: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    tokens, device = logits.shape[0], logits.parts.device
    choices = rule.choices + bool(rule.shared)
    routing = Routing(
        torch.empty((choices, tokens), dtype=torch.int32, device=device),
        torch.empty((choices, tokens), dtype=torch.float32, device=device),
        zeros,
        torch.empty((rule.stacked_experts, tokens), dtype=torch.int32, device=device),
    )
    groups = rule.groups if rule.kept_groups < rule.groups else 1
    group_slots = power_of_two_above(rule.experts // groups)
    sizes = (rule.experts, rule.experts // groups, group_slots, group_slots * power_of_two_above(groups))
    counts = (rule.kept_groups, rule.choices, power_of_two_above(choices))
    weighting = (rule.sigmoid, rule.renormalize, rule.scale, bool(rule.shared), rule.shared == Shared.GATED)
    constants = _Rule(*map(tl.constexpr, (*sizes, *counts, *weighting)))
    _route_kernel[(tokens,)](
        source_of(logits), correction, gains, *routing, constants, num_warps=1, **launch_options(device)
    )
    return routing


@triton.jit
def _route_kernel(
    logits: Source,
    correction: tl.tensor,
    gains: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rule: _Rule,
    EARLY: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0), tl.num_programs(0)
    slots, choices = tl.arange(0, rule.SLOTS), tl.arange(0, rule.CHOICES_BLOCK)
    ids = _expert_in(slots, rule)
    exists = (slots % rule.GROUP_SLOTS < rule.GROUP_SIZE) & (ids < rule.EXPERTS)
    merits = tl.load(correction + ids, exists, 0.0) if correction is not None else 0.0
    await_inputs(EARLY)
    scores = tl.where(exists, load_row(logits, ids, exists), float("-inf"))
    gate = tl.zeros_like(choices) + rule.EXPERTS
    shared_weight = sigmoid(load_row(logits, gate, choices >= 0)) if rule.GATED else 1.0
    if rule.SIGMOID:
        shares = sigmoid(scores)
    else:
        shares = tl.exp(scores - tl.max(scores))
        shares /= tl.sum(shares)
    merits += shares
    left = tl.where(exists, _ordered(merits), _NEVER)
    if rule.GROUP_SIZE < rule.EXPERTS:
        left = _in_best_groups(left, merits, rule)
    chosen = tl.zeros_like(choices)
    for choice in tl.static_range(rule.CHOICES):
        # Two reductions of integers are one instruction each. One that carries indices takes ten shuffles.
        slot = tl.min(tl.where(left == tl.max(left), slots, rule.SLOTS))
        chosen = tl.where(choices == choice, slot, chosen)
        left = tl.where(slots == slot, _NEVER, left)
    chosen_shares = tl.where(choices < rule.CHOICES, tl.gather(shares, chosen, 0), 0.0)
    chosen = _expert_in(chosen, rule)
    if rule.RENORMALIZE:
        chosen_shares /= tl.sum(chosen_shares) + _LEAST_TOTAL
    chosen_shares *= rule.SCALE
    real = choices < rule.CHOICES
    if gains is not None:
        chosen_shares *= tl.load(gains + chosen, real, 0.0)
    if rule.SHARED:
        chosen = tl.where(real, chosen, rule.EXPERTS)
        chosen_shares = tl.where(real, chosen_shares, shared_weight)
        real = choices <= rule.CHOICES
    pairs = choices * tokens + token
    tl.store(experts + pairs, chosen, real)
    tl.store(weights + pairs, chosen_shares, real)
    # The order of an expert's pairs varies from run to run, but no pair's sums depend on it.
    places = tl.atomic_add(counts + chosen, 1, real, sem="relaxed")
    tl.store(members + chosen * tokens + places, pairs, real)


@triton.jit
def _expert_in(slots: tl.tensor, rule: _Rule) -> tl.tensor:
    return slots // rule.GROUP_SLOTS * rule.GROUP_SIZE + slots % rule.GROUP_SLOTS


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the floats' order, among which NaN has a place too: every token must get distinct, real experts."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, bits ^ ((bits >> 31) & 0x7FFFFFFF), _FIRST)


@triton.jit
def _in_best_groups(order: tl.tensor, merits: tl.tensor, rule: _Rule) -> tl.tensor:
    """`order`, without the experts of the other groups."""
    GROUPS: tl.constexpr = rule.SLOTS // rule.GROUP_SLOTS
    groups, places = tl.arange(0, GROUPS), tl.arange(0, rule.GROUP_SLOTS)[None, :]
    grouped = tl.reshape(order, (GROUPS, rule.GROUP_SLOTS))
    first = tl.argmax(grouped, 1)[:, None]
    second = tl.argmax(tl.where(places == first, _NEVER, grouped), 1)[:, None]
    two_best = tl.where((places == first) | (places == second), tl.reshape(merits, grouped.shape), 0.0)
    sums = tl.where(groups * rule.GROUP_SIZE < rule.EXPERTS, _ordered(tl.sum(two_best, 1)), _NEVER)
    tied_and_earlier = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((sums[None, :] > sums[:, None]) | tied_and_earlier).to(tl.int32), 1)
    return tl.reshape(tl.where(ahead[:, None] < rule.KEPT_GROUPS, grouped, _NEVER), order.shape)
