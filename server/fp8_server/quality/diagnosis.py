"""Where a model loses: each FP8 layer's noise, and the values that each stored scale clips.

Every layer is given the reference's activations, so its figures are its own and not those of the layers before it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.formats import E4M3, largest
from fp8.numbers.product import Product
from fp8.numbers.rows import finish, quantize
from fp8_loaders.load import load_weights
from fp8_loaders.progress import Track
from fp8_server.engine.run.runner import running_on
from fp8_server.model.blocks.projection import Execution, build_projection
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.planning import PlannedModel
from fp8_server.quality.layerwise import LayerwiseRun, layer_plan

# Keeps the ratio of a layer without noise, or without signal, finite.
_LEAST_ENERGY = 1e-30


class Diagnosis(NamedTuple):
    layers: list[dict[str, Any]]  # JSON data, the worst first.
    scales: list[dict[str, Any]]


def diagnose(
    model: PlannedModel,
    reference: PlannedModel,
    windows: Sequence[list[int]],
    execution: Execution,
    fp8_cache: bool,
    track: Track,
) -> Diagnosis:
    layers: list[dict[str, Any]] = []
    scales: list[dict[str, Any]] = []
    with running_on(execution.device):
        run = LayerwiseRun(reference, windows, Execution(execution.device, execution.dtype))
        for index in track(range(len(model.architecture.layers)), "Layers"):
            quantized = _QuantizedLayer(model, index, execution, fp8_cache)
            run.advance(index, quantized)
            for module, (signal, noise) in quantized.energies.items():
                sqnr = 10 * math.log10(max(signal.item(), _LEAST_ENERGY) / max(noise.item(), _LEAST_ENERGY))
                layers.append({"module": module, "layer": index, "sqnr_db": sqnr})
            scales += [
                {"scale": name, "layer": index, **clipping.figures()} for name, clipping in quantized.clippings.items()
            ]
            del quantized  # Before the next is loaded.
    layers.sort(key=lambda layer: layer["sqnr_db"])
    scales.sort(key=lambda scale: (-scale["clipped_share"], -scale["peak_ratio"]))
    return Diagnosis(layers, scales)


def _for_all_experts(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.*.", name)


@dataclass(slots=True)
class _Clipping:
    values: int = 0
    clipped: int = 0
    peak_ratio: float = 0.0

    def add(self, seen: Tensor, limit: Tensor | float) -> None:
        ratios = seen.float().abs() / limit
        self.values += ratios.numel()
        self.clipped += int((ratios > 1).sum())
        self.peak_ratio = max(self.peak_ratio, ratios.max().item())

    def figures(self) -> dict[str, float]:
        return {"clipped_share": self.clipped / self.values, "peak_ratio": self.peak_ratio}


class _QuantizedLayer:
    """One layer of the FP8 model, which repeats each of the reference's products."""

    def __init__(self, model: PlannedModel, index: int, execution: Execution, fp8_cache: bool) -> None:
        self._plan = layer_plan(model, index)
        self._prefix = model.architecture.prefix(index)
        self._weight_only = execution.weight_only
        self._fp8_cache = fp8_cache
        self._weights = load_weights(self._plan, execution.device, execution.dtype)
        blocks = (branch.block for branch in model.architecture.layers[index])
        roles = {
            self._prefix + group.name: group.role
            for block in blocks
            for group in block.linears(model.architecture.hidden_size)
        }
        self._projections = {
            product: build_projection([weights], execution, roles[name])
            for name, products in self._plan.linears.items()
            for product, weights in zip(products, self._weights.linears[name], strict=True)
            if product.scheme
        }
        self.energies: dict[str, Tensor] = {}  # Of the reference's output, and of the difference from it.
        self.clippings: dict[str, _Clipping] = {}

    def see_product(self, group: LinearGroup, x: Tensor, result: Product, routing: Routing | None) -> None:
        name = self._prefix + group.name
        products = self._plan.linears[name]
        wanted = finish(result, torch.float32).split([p.shape[0] // (p.experts or 1) for p in products], dim=1)
        for product, weights, exact in zip(products, self._weights.linears[name], wanted, strict=True):
            if (projection := self._projections.get(product)) is None:
                continue
            rounding = projection.rounding
            rounded = finish(projection.multiply(quantize(x, rounding), routing), torch.float32)
            by_column = torch.stack((exact.square().sum(0), (rounded - exact).square().sum(0))).double()
            parts = [part for part in product.parts if not part.expert]  # The first expert stands for all.
            for part, energy in zip(parts, by_column.split([p.weight.shape[0] for p in parts], dim=1), strict=True):
                module = _for_all_experts(part.module)
                self.energies[module] = energy.sum(1) + self.energies.get(module, 0)
                if part.input_scale_name is None or weights.input_scale is None:
                    continue
                if routing is not None and not self._weight_only:
                    limits = weights.input_scale[routing.experts.view(-1, 1)] * largest(product.code_dtype)
                    pairs = x.repeat(len(limits) // len(x), 1)
                    self._clipping(_for_all_experts(part.input_scale_name)).add(pairs, limits)
                elif rounding and rounding.scale is not None:
                    self._clipping(part.input_scale_name).add(x, rounding.scale * rounding.limit)

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        attention = self._prefix + attention
        if self._fp8_cache and (scales := self._weights.kv_scales.get(attention)):
            for name, seen, scale in (("k_scale", keys, scales.key), ("v_scale", values, scales.value)):
                self._clipping(f"{attention}.{name}").add(seen, scale[:, None, None] * largest(E4M3))

    def _clipping(self, name: str) -> _Clipping:
        return self.clippings.setdefault(name, _Clipping())
