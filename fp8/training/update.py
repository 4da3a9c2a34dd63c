"""One AdamW update of one tensor, as both the kernel and its emulation see it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Odd multipliers of the hash that gives each element its random number. Below 2^31, their products fit an int64.
MIXERS = (0x6D2B4F35, 0x4C8E93A7, 0x59F1C6BB)


class WeightScales(NamedTuple):
    """The float32 companions of an FP8 weight, each [rows, 1] or [1, 1].

    The update reads with `scale` and writes with `new_scale`. They are apart because many programs share a scale.
    """

    scale: Tensor
    absmax: Tensor
    new_scale: Tensor
    new_absmax: Tensor  # Zeros at first.


class UpdateTensors(NamedTuple):
    """All contiguous."""

    weight: Tensor
    grad: Tensor
    first_moment: Tensor
    second_moment: Tensor
    master: Tensor | None
    clip: Tensor | None  # One factor for the gradient.
    scales: WeightScales | None


class Step(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    decay: float  # The share of a weight that weight decay leaves.
    step_size: float  # The learning rate over the first moment's bias correction.
    correction: float  # Of the second moment's root.
    max_update: float  # No weight moves further than this.
    key: int  # 31 random bits.


def plan_step(count: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, key: int) -> Step:
    beta1, beta2 = betas
    step_size = lr / (1 - beta1**count)
    correction = (1 - beta2**count) ** -0.5
    # By Cauchy-Schwarz, whatever the gradients were, |first moment| <= ratio * sqrt(second moment).
    ratio = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    return Step(beta1, beta2, eps, 1 - lr * weight_decay, step_size, correction, step_size * ratio / correction, key)


def spacing_of(dtype: torch.dtype) -> tuple[float, float]:
    """The gap between a format's values from 1 to 2, and the power of two below which the gaps stop shrinking."""
    # bfloat16's least gap would be subnormal in float32.
    return torch.finfo(dtype).eps, max(torch.finfo(dtype).tiny, 2.0**-100)
