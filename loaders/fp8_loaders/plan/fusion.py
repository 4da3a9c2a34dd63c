"""Joins modules that read the same input into one product. Scales are rearranged; no stored code changes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, groupby

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3
from fp8.numbers.scaled_tensor import Granularity, scale_shape
from fp8_loaders.dialects.description import Scheme
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.dtypes import FP8_CODES
from fp8_loaders.plan.linears import LinearPlan


@dataclass(frozen=True, slots=True, eq=False)
class ProductPlan:
    """Modules whose weights are stacked, in order, along the output axis."""

    parts: tuple[LinearPlan, ...]
    scheme: Scheme | None  # As it is served; None for an unquantized product.
    experts: int = 0  # If any, each has an equal run of the parts.

    @property
    def shape(self) -> torch.Size:
        first = self.parts[0]
        cols = first.weight.shape[1] if first.columns is None else len(first.columns)
        return torch.Size((sum(part.weight.shape[0] for part in self.parts), cols))

    def input_scales(self) -> Tensor:
        """One, or one for each expert."""
        leaders = self.parts[:: len(self.parts) // (self.experts or 1)]
        return torch.tensor([part.input_scale for part in leaders], dtype=torch.float32)

    def float_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What it is held in when it is not quantized."""
        return torch.float32 if self.parts[0].router and self.parts[0].weight.dtype == "F32" else dtype

    @property
    def code_dtype(self) -> torch.dtype:
        return FP8_CODES.get(self.parts[0].weight.dtype, E4M3)

    @property
    def granularity(self) -> Granularity:
        assert self.scheme is not None and self.scheme.weights is not None
        return self.scheme.weights

    def nbytes(self, dtype: torch.dtype) -> int:
        bias = self.shape[0] * dtype.itemsize if self.parts[0].bias else 0
        if self.scheme is None:
            return self.shape.numel() * self.float_dtype(dtype).itemsize + bias
        return self.shape.numel() + 4 * math.prod(scale_shape(self.shape, self.granularity)) + bias

    def stacked_scale(self) -> Tensor:
        """The parts' stored scales at the product's granularity; zeros where they are yet to be computed."""
        scales = [part.weight_scale for part in self.parts if part.weight_scale is not None]
        if not scales:
            return torch.zeros(self.shape[0], 1, dtype=torch.float32)
        if len(scales) == 1 or self.granularity == "tensor":
            return scales[0]
        if self.granularity == "row":
            return torch.cat([s.expand(part.weight.shape[0], 1) for s, part in zip(scales, self.parts, strict=True)])
        height = _block_height(self.scheme)
        repeats = _block_height(self.parts[0].scheme) // height
        grids = (scale.repeat_interleave(repeats, 0) for scale in scales)
        return torch.cat([g[: -(-part.weight.shape[0] // height)] for g, part in zip(grids, self.parts, strict=True)])


def fuse(modules: Iterable[LinearPlan]) -> tuple[ProductPlan, ...]:
    """One product for each run of modules that can share one exactly."""
    by_expert: dict[int | None, list[LinearPlan]] = defaultdict(list)
    for module in modules:
        by_expert[module.expert].append(module)
    if None in by_expert:
        runs, experts = [tuple(run) for _, run in groupby(by_expert[None], _fusion_key)], 0
    else:
        runs, experts = _stacks(list(by_expert.values())), len(by_expert)
    return tuple(ProductPlan(run, _served_scheme(run), experts) for run in runs)


def _stacks(experts: list[list[LinearPlan]]) -> list[tuple[LinearPlan, ...]]:
    """One stack of all modules if every expert's can fuse, or else one for each role."""
    roles = list(zip(*experts, strict=True))
    for first, *others in roles:
        for other in others:
            if _format_key(other) != _format_key(first):
                raise CheckpointError(
                    f"{first.module} and {other.module} are not quantized in the same way, but a layer's experts "
                    "run as one product. Quantize all of a layer's experts alike, or none."
                )
    fusable = all(_fusion_key(module) == _fusion_key(first) for first, *others in experts for module in others)
    return [tuple(chain(*experts))] if fusable else roles


def _fusion_key(module: LinearPlan) -> object:
    return _format_key(module), module.input_scale


def _format_key(module: LinearPlan) -> object:
    if module.scheme is None:
        return module.bias is None
    scheme = module.scheme if isinstance(module.scheme.weights, tuple) else replace(module.scheme, weights="row")
    return scheme, FP8_CODES.get(module.weight.dtype), module.bias is None


def _served_scheme(parts: tuple[LinearPlan, ...]) -> Scheme | None:
    scheme = parts[0].scheme
    if scheme is None:
        return None
    # A computed scale never spans tokens, or a request's result would depend on its neighbours.
    if isinstance(scheme.activations, tuple):
        scheme = replace(scheme, activations=(1, scheme.activations[1]))
    elif scheme.activations == "tensor" and not scheme.static:
        scheme = replace(scheme, activations="row")
    if isinstance(scheme.weights, tuple):
        # Where a part ends inside a block, all scales are repeated onto lower blocks that do end there.
        height = math.gcd(scheme.weights[0], *(part.weight.shape[0] for part in parts[:-1]))
        return replace(scheme, weights=(height, scheme.weights[1]))
    singles = [p.weight_scale.item() for p in parts if p.weight_scale is not None and p.weight_scale.numel() == 1]
    return replace(scheme, weights="tensor" if len(singles) == len(parts) and len(set(singles)) == 1 else "row")


def _block_height(scheme: Scheme | None) -> int:
    assert scheme is not None and isinstance(scheme.weights, tuple)
    return scheme.weights[0]
