"""One attention call, as both the kernels and their emulation see it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

HEAD_SIZES = (32, 64, 128)
# Probabilities and their gradients are rounded so many at a time, along the axis that their product sums.
FORWARD_KEYS = 128
BACKWARD_KEYS = 128
BACKWARD_QUERIES = 64
# The least maxima that such a group is scaled by: a gradient, and the log2 of a probability.
SMALLEST_GRADIENT = 1e-30
SMALLEST_EXPONENT = -100.0

HeadScales = tuple[Tensor | None, Tensor | None, Tensor | None]  # Of q, k and v: [sequences, heads], or to be computed.


class Span(NamedTuple):
    """Where one sequence lies in a [batch, heads, tokens, size] tensor."""

    row: int
    start: int
    length: int

    def of(self, x: Tensor) -> Tensor:
        return x[self.row, :, self.start : self.start + self.length]


@dataclass(frozen=True, slots=True)
class Problem:
    queries: tuple[Span, ...]
    keys: tuple[Span, ...]
    key_shape: torch.Size
    causal: bool
    softmax_scale: float
    dtype: torch.dtype  # Of the codes.


def empty_heads(shape: torch.Size, like: Tensor) -> Tensor:
    """A token's heads lie together, as the projections before and after attention want them."""
    _, heads, tokens, size = shape
    return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))
