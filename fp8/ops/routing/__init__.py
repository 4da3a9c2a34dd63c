"""The router's choice of experts."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product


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

    @property
    def stacked_experts(self) -> int:
        return self.experts + bool(self.shared)


def route(logits: Product, rule: RoutingRule, zeros: Tensor) -> Routing:
    """Each token's likeliest experts, weighted by their softmax. `zeros`, int32 [stacked experts], are used up."""
    if not logits.parts.is_cuda:
        return route_torch(logits, rule)
    from fp8.ops.routing import kernel

    return kernel.route(logits, rule, zeros)


def route_torch(logits: Product, rule: RoutingRule) -> Routing:
    scores = logits.finish(torch.float32)
    weights, experts = scores[:, : rule.experts].softmax(1).topk(rule.choices)
    if rule.renormalize:
        weights /= weights.sum(1, keepdim=True)
    if rule.shared:
        weight = scores[:, -1:].sigmoid() if rule.shared == Shared.GATED else torch.ones_like(scores[:, :1])
        weights = torch.cat((weights, weight), dim=1)
        experts = torch.cat((experts, torch.full_like(experts[:, :1], rule.experts)), dim=1)
    return Routing(experts.T.int().contiguous(), weights.T.contiguous())
