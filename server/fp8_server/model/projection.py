"""A decoder's matrix products, whatever form the checkpoint gave their weights."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8 import Fp8Linear, ScaledTensor
from fp8.linear import BoundLinear
from fp8.ops import ops_for
from fp8.product import Product
from fp8.rounding import Activations, Rounding
from fp8_loaders.weights import LinearWeights


class Projection(Protocol):
    rounding: Rounding | None  # The form in which `multiply` wants its input.

    def multiply(self, x: Activations) -> Product: ...


class Dense:
    """A 16-bit weight."""

    rounding: Rounding | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias

    def multiply(self, x: Activations) -> Product:
        assert isinstance(x, Tensor)
        return Product(linear(x, self.weight, self.bias)[None])


class SideBySide:
    """Modules that share an input but could not be fused exactly. Each rounds that input in its own way."""

    rounding: Rounding | None = None

    def __init__(self, members: Sequence[Projection]) -> None:
        self._members = members

    def multiply(self, x: Activations) -> Product:
        assert isinstance(x, Tensor)
        ops = ops_for(x.device)
        results = [ops.finish(member.multiply(ops.quantize(x, member.rounding)), x.dtype) for member in self._members]
        return Product(torch.cat(results, dim=1)[None])


def build_projection(group: Sequence[LinearWeights], dtype: torch.dtype, backend: str, weight_only: bool) -> Projection:
    members = [_member(weights, dtype, backend, weight_only) for weights in group]
    return members[0] if len(members) == 1 else SideBySide(members)


def _member(weights: LinearWeights, dtype: torch.dtype, backend: str, weight_only: bool) -> Projection:
    if not isinstance(weights.weight, ScaledTensor):
        return Dense(weights.weight, weights.bias)
    layer = Fp8Linear(
        weights.weight,
        weights.bias,
        activations=None if weight_only else weights.activations,
        input_scale=None if weight_only else weights.input_scale,
        scale_upper_bound=weights.scale_upper_bound,
        backend=backend,
        power_of_two=weights.power_of_two,
        activation_dtype=weights.activation_dtype,
    )
    return BoundLinear(layer, dtype)
