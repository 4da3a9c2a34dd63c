"""The router's choice of experts."""

import torch

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product


def route(logits: Product, choices: int, renormalize: bool) -> Routing:
    """Each token's likeliest experts, weighted by their softmax over all experts or over the chosen ones."""
    if not logits.parts.is_cuda:
        return route_torch(logits, choices, renormalize)
    from fp8.ops.routing import kernel

    return kernel.route(logits, choices, renormalize)


def route_torch(logits: Product, choices: int, renormalize: bool) -> Routing:
    weights, experts = logits.finish(torch.float32).softmax(1).topk(choices)
    if renormalize:
        weights /= weights.sum(1, keepdim=True)
    return Routing(experts.T.int().contiguous(), weights.T.contiguous())
