"""A decoder's matrix products, whatever form the checkpoint gave their weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fp8 import Fp8Linear, ScaledTensor
from fp8.matmul.backends.base import NARROW, ProductSpec
from fp8.matmul.experts import ExpertProduct
from fp8.matmul.linear import BoundLinear
from fp8.matmul.routing import Routing
from fp8.numbers.hardware import hardware_of
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput, Rounding, real_values
from fp8.numbers.rows import finish, quantize, quantize_by_choice
from fp8_loaders.weights import LinearWeights, SharedInput
from fp8_server.model.blocks.collectives import Collectives
from fp8_server.model.blocks.weights import Role, Shard


class Projection(Protocol):
    rounding: Rounding | None  # The form in which `multiply` wants its input.

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        """Only experts look at `routing`."""


@dataclass(frozen=True, slots=True)
class Execution:
    """How weights are to be run."""

    device: torch.device
    dtype: torch.dtype
    backend: str = "auto"
    weight_only: bool = False
    shard: Shard = field(default_factory=Shard)
    collectives: Collectives | None = None
    batch_invariant: bool = False


class Dense:
    """An unquantized weight. With `exact`, its sums stay in float32."""

    rounding: Rounding | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None, *, exact: bool = False) -> None:
        self.weight = weight
        self.bias = bias
        self._exact = exact

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        x = real_values(x)
        if self._exact and x.is_cuda and x.dtype == self.weight.dtype and hardware_of(x.device).capability:
            return Product(torch.mm(x, self.weight.T, out_dtype=torch.float32)[None], bias=self.bias)
        return Product(linear(x.to(self.weight.dtype), self.weight, self.bias)[None])


class KernelDense:
    """An unquantized weight on our own kernel. With `exact`, its sums stay in float32."""

    rounding: Rounding | None = None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
        *,
        exact: bool = True,
        batch_invariant: bool = False,
    ) -> None:
        """A float32 weight may have inputs of another `dtype`."""
        from fp8.matmul.kernel import Matmul  # A CPU build of torch brings no Triton.

        rows, cols = weight.shape
        dtype = dtype or weight.dtype
        spec = ProductSpec(rows, cols, weight.dtype, "tensor", None, weight.dtype, dtype, 0, batch_invariant)
        self._matmul = Matmul(spec, weight, bias, exact)

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        return self._matmul(x)

    def multiply_beside(self, x: Activations, other: Product) -> Product:
        return self._matmul(x, beside=other.starts_next_safely)


class Quantized:
    def __init__(self, layer: BoundLinear) -> None:
        self._layer = layer
        self.rounding = layer.rounding

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        return self._layer.multiply(x)


class ExpertStack:
    """Gives a row for each pair of token and expert, or, if it `merges`, each token's weighted sum of those."""

    def __init__(self, product: ExpertProduct, merges: bool) -> None:
        self._product = product
        self._merges = merges
        # Stored scales are each expert's own, so they can be applied only once the experts are chosen.
        self._by_expert = product.rounding if product.rounds_by_expert else None
        self.rounding = None if self._by_expert else product.rounding

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        assert routing is not None
        if self._by_expert:
            x = quantize_by_choice(real_values(x), self._by_expert, routing.experts.view(-1))
        sums = self._product.multiply(x, routing, weighted=self._merges)
        return Product(sums if self._merges else sums.flatten(0, 1)[None])


class SideBySide:
    """Modules that share an input but could not be fused exactly. Each rounds that input in its own way."""

    rounding: Rounding | None = None

    def __init__(self, members: Sequence[Projection]) -> None:
        self._members = members

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        x = real_values(x)
        products = [member.multiply(quantize(x, member.rounding), routing) for member in self._members]
        return Product(torch.cat([finish(product, x.dtype) for product in products], dim=1)[None])


class RowByRow:
    """For batch invariance on a CPU, whose products sum in an order that depends on the number of rows."""

    rounding: Rounding | None = None

    def __init__(self, whole: Projection) -> None:
        self._whole = whole

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        products = (self._whole.multiply(quantize(row, self._whole.rounding)) for row in real_values(x).split(1))
        return Product(torch.cat([finish(product, torch.float32) for product in products])[None])


class AcrossRanks:
    """A product of which each rank holds some columns, and so computes a part of every sum."""

    def __init__(
        self, part: Projection, shared: SharedInput | None, collectives: Collectives, dtype: torch.dtype
    ) -> None:
        self._part = part
        self._collectives = collectives
        self._dtype = dtype
        self._shared = part.rounding and shared
        self.rounding = None if self._shared else part.rounding

    def multiply(self, x: Activations, routing: Routing | None = None) -> Product:
        if self._shared and (rounding := self._part.rounding):
            x = real_values(x)
            scale = rounding.scale_for(self._shared_absmax(x, rounding, self._shared))
            x = quantize(x, replace(rounding, scale=scale))
        return Product(self._collectives.add_up(finish(self._part.multiply(x, routing), self._dtype))[None])

    def _shared_absmax(self, x: Tensor, rounding: Rounding, shared: SharedInput) -> Tensor:
        """For each of this rank's scales, the largest value that one rank alone would have computed it from."""
        if isinstance(rounding.granularity, str):
            return self._collectives.largest(
                torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True, dtype=torch.float32)
            )
        width = rounding.granularity[1]
        own = x.unflatten(1, (-1, width)).abs().amax(2).float()
        first = shared.start // width
        per_group = shared.group // width
        groups = -(-shared.total // shared.group)
        placed = pad(own, (first, groups * per_group - first - own.shape[1]))
        largest = self._collectives.largest(placed.unflatten(1, (groups, per_group)).amax(2))
        return largest.repeat_interleave(per_group, 1)[:, first : first + own.shape[1]]


def multiply_together(
    narrow: Projection, for_narrow: Activations, wide: Projection, for_wide: Activations
) -> tuple[Product, Product]:
    """Two products of one input. A narrow one takes no time of its own where it can work beside the wide one."""
    if isinstance(narrow, KernelDense) and isinstance(for_wide, ScaledTensor):
        product = wide.multiply(KeptInput.of(for_wide, real_values(for_narrow)))
        return narrow.multiply_beside(for_narrow, product), product
    product = wide.multiply(for_wide)
    return narrow.multiply(for_narrow), product


def build_projection(
    group: Sequence[LinearWeights], execution: Execution, role: Role, following: Tensor | None = None
) -> Projection:
    """`following` is the weight of a product that comes soon after this one."""
    members = [_member(weights, execution, role, following if weights is group[-1] else None) for weights in group]
    if execution.collectives and role == Role.OUTPUT:
        return AcrossRanks(members[0], group[0].shared_input, execution.collectives, execution.dtype)
    if role == Role.LOGITS and execution.batch_invariant and execution.device.type == "cpu":
        return RowByRow(members[0])  # All other products see one sequence at a time.
    return members[0] if len(members) == 1 else SideBySide(members)


def _member(weights: LinearWeights, execution: Execution, role: Role, following: Tensor | None) -> Projection:
    invariant = execution.batch_invariant
    if not isinstance(weights.weight, ScaledTensor):
        if weights.experts:
            product = ExpertProduct.dense(weights.weight, weights.experts, execution.backend, invariant)
            return ExpertStack(product, merges=role == Role.OUTPUT)
        exact = role in (Role.ROUTER, Role.GATES, Role.LOGITS)
        narrow = role in (Role.ROUTER, Role.GATES) and len(weights.weight) <= NARROW
        if weights.weight.is_cuda and execution.backend != "reference" and (narrow or invariant):
            return KernelDense(weights.weight, weights.bias, execution.dtype, exact=exact, batch_invariant=invariant)
        return Dense(weights.weight, weights.bias, exact=exact)
    weight_only = execution.weight_only or role == Role.ABSORBED
    activations, input_scale = (None, None) if weight_only else (weights.activations, weights.input_scale)
    scales_by_expert = None
    if weights.experts and input_scale is not None:
        # Exporters often give all experts one scale, which the kernel that makes the input can then apply.
        alike = bool((input_scale == input_scale[0]).all())
        input_scale, scales_by_expert = (input_scale[:1], None) if alike else (None, input_scale)
    layer = Fp8Linear(
        weights.weight,
        weights.bias,
        activations=activations if scales_by_expert is None else "row",
        input_scale=input_scale,
        scale_upper_bound=weights.scale_upper_bound,
        backend=execution.backend,
        power_of_two=weights.power_of_two,
        activation_dtype=weights.activation_dtype,
    )
    if weights.experts:
        product = ExpertProduct.fp8(layer, weights.experts, scales_by_expert, execution.dtype, invariant)
        return ExpertStack(product, merges=role == Role.OUTPUT)
    bound = BoundLinear(layer, execution.dtype, invariant)
    if following is not None:
        bound.precede(following)
    return Quantized(bound)
