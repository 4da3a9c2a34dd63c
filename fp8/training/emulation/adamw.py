"""The AdamW update of one tensor."""

import torch
from torch import Tensor

from fp8.numbers.formats import largest, widen
from fp8.numbers.quantize import scale_from_absmax
from fp8.training.update import MIXERS, Step, UpdateTensors, spacing_of


def update(tensors: UpdateTensors, step: Step) -> None:
    """Update the moments and the weight in place, and fill the new scale and absmax of an FP8 weight.

    With a master copy, the weight is the nearest value to it. Without, it is rounded stochastically.
    """
    weight, grad, first, second, master, clip, scales = tensors
    grad = grad.float() if clip is None else grad.float() * clip
    first.mul_(step.beta1).add_(grad * (1 - step.beta1))
    second.mul_(step.beta2).add_(grad * grad * (1 - step.beta2))
    if master is not None:
        values = master
    else:
        values = weight.float() if scales is None else widen(weight, torch.float32) * scales.scale
    values = values * step.decay - step.step_size * first / (second.sqrt() * step.correction + step.eps)
    if master is not None:
        master.copy_(values)
    if scales is not None:
        limit = largest(weight.dtype)
        scales.new_scale.copy_(scale_from_absmax(scales.absmax + step.max_update, None, True, limit))
        values = (values / scales.new_scale).clamp_(-limit, limit)
    if master is None and weight.dtype != torch.float32:
        values = _round_stochastically(values, weight.dtype, step.key)
    if scales is not None:
        sizes = values.abs().amax(1 if len(scales.scale) > 1 else (0, 1), keepdim=True)
        scales.new_absmax.copy_(sizes * scales.new_scale)
    weight.copy_(values)


def _round_stochastically(values: Tensor, dtype: torch.dtype, key: int) -> Tensor:
    gap, least = spacing_of(dtype)
    gaps = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=least) * gap
    steps = values / gaps
    below = steps.floor()
    return (below + (_uniform(values, key) < steps - below)) * gaps


def _uniform(like: Tensor, key: int) -> Tensor:
    bits = torch.arange(like.numel(), device=like.device).bitwise_and_(0xFFFFFFFF)
    for mixer in MIXERS:
        bits.bitwise_xor_(key).mul_(mixer).bitwise_and_(0xFFFFFFFF)
        bits ^= bits >> 15
    return ((bits >> 8).float() * 2.0**-24).view(like.shape)
