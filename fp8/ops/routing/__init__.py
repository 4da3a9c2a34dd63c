"""The router's choice of experts."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product

LEAST_TOTAL = 1e-20  # Sigmoids can all be zero.


class Shared(IntEnum):
    """Whether the stack ends in an expert that every token gets as a last choice, and with what weight."""

    NONE = 0
    WHOLE = 1
    GATED = 2  # The sigmoid of one more logit.


@dataclass(frozen=True, slots=True)
class RoutingRule:
    experts: int
    choices: int
    renormalize: bool  # Whether a token's weights add up to 1 over its own experts, and not over all.
    shared: Shared = Shared.NONE
    sigmoid: bool = False  # Each expert's share is the sigmoid of its logit, and not its part of a softmax.
    groups: int = 1  # Of neighbouring experts. A group ranks by the sum of its two best.
    kept_groups: int = 1  # A token's experts all come from this many of the best groups.
    scale: float = 1.0  # Multiplies the weights at the end, but not a shared expert's.

    @property
    def stacked_experts(self) -> int:
        return self.experts + bool(self.shared)


def route(
    logits: Product, rule: RoutingRule, zeros: Tensor, correction: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    """Each token's experts with the largest shares, weighted by those. `zeros`, int32 [stacked experts], are used up.

    A `correction`, float32 [experts], is added to the shares for the choice, but not for the weights.
    `gains`, of the same shape, multiply the finished weights.
    """
    if not logits.parts.is_cuda:
        return route_torch(logits, rule, correction, gains)
    from fp8.ops.routing import kernel

    return kernel.route(logits, rule, zeros, correction, gains)


def route_torch(
    logits: Product, rule: RoutingRule, correction: Tensor | None = None, gains: Tensor | None = None
) -> Routing:
    scores = logits.finish(torch.float32)
    shares = scores[:, : rule.experts].sigmoid() if rule.sigmoid else scores[:, : rule.experts].softmax(1)
    merits = shares if correction is None else shares + correction
    if rule.kept_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        dropped = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)[:, rule.kept_groups :]
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    experts = merits.topk(rule.choices).indices
    weights = shares.gather(1, experts)
    if rule.renormalize:
        weights /= weights.sum(1, keepdim=True) + LEAST_TOTAL
    weights *= rule.scale if gains is None else rule.scale * gains[experts]
    if rule.shared:
        weight = scores[:, -1:].sigmoid() if rule.shared == Shared.GATED else torch.ones_like(scores[:, :1])
        weights = torch.cat((weights, weight), dim=1)
        experts = torch.cat((experts, torch.full_like(experts[:, :1], rule.experts)), dim=1)
    return Routing(experts.T.int().contiguous(), weights.T.contiguous())
