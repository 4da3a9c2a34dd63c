"""Rounds weights and chooses static scales by what a text feeds each layer of the source model."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.compensation import Compensation
from fp8.numbers.product import Product
from fp8.numbers.scale_search import covering_scale, quantize_searching, search_input_scale
from fp8_loaders.export.stream import Calibrated, read_finite_weight
from fp8_loaders.plan.linears import LinearPlan
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.progress import Track
from fp8_loaders.weights import KvScales
from fp8_server.engine.run.runner import running_on
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.placement import resolve_dtype
from fp8_server.model.planning import PlannedModel
from fp8_server.quality.layerwise import LayerwiseRun

logger = logging.getLogger(__name__)

# Other text goes past the calibration's largest value. Room above it costs a float format only its smallest values.
HEADROOM = 2.0
# An input scale is searched for over one doubling, which is centred on that room.
LEAST_HEADROOM = HEADROOM / 2**0.5
# Fewer say too little about a layer's inputs.
LEAST_TOKENS = 64


def execution_for(architecture: Architecture, device: torch.device) -> Execution:
    # Most CPUs multiply float32 several times faster than 16 bits, and one layer has room for it.
    return Execution(device, torch.float32 if device.type == "cpu" else resolve_dtype("auto", architecture))


def calibrate(
    model: PlannedModel,
    recipe: LoadPlan,
    windows: Sequence[list[int]],
    device: torch.device,
    kv_scales: bool,
    track: Track,
) -> Iterator[Calibrated]:
    """One layer at a time, for the modules that `recipe` quantizes.

    Every layer sees the source model's activations, so its result holds whichever others are kept in 16 bits.
    """
    architecture = model.architecture
    with running_on(device):
        run = LayerwiseRun(model, windows, execution_for(architecture, device))
    starved: list[str] = []
    for index in track(range(len(architecture.layers)), "Calibrating"):
        layer = _Layer(recipe, architecture.prefix(index), kv_scales)
        with running_on(device):
            run.advance(index, layer)
            found = layer.settle()
        starved += layer.starved()
        yield found
    for names in starved:
        logger.warning("Saw fewer than %d tokens, and got plain rounding: %s.", LEAST_TOKENS, names)


@dataclass(slots=True)
class _Inputs:
    """What one group was fed, window by window."""

    rows: list[Tensor] = field(default_factory=list)
    experts: list[Tensor] = field(default_factory=list)  # [rows, the experts that read each]

    def add(self, x: Tensor, routing: Routing | None) -> None:
        self.rows.append(x.clone())
        if routing is not None:
            self.experts.append(routing.experts.reshape(-1, len(x)).T.clone())


class _Layer:
    """Observes one layer, and then settles its weights and scales."""

    def __init__(self, recipe: LoadPlan, prefix: str, kv_scales: bool) -> None:
        self._recipe = recipe
        self._prefix = prefix
        self._wants_kv_scales = kv_scales
        self._inputs: dict[str, _Inputs] = defaultdict(_Inputs)
        self._kv_peaks: dict[str, Tensor] = {}
        self._starved_modules: list[str] = []
        self._starved_experts: set[int] = set()
        self._found = Calibrated({}, {}, {})

    def see_product(self, group: LinearGroup, x: Tensor, result: Product, routing: Routing | None) -> None:
        if self._parts_to_round(group.name):
            self._inputs[group.name].add(x, routing)

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        if self._wants_kv_scales:
            peaks = torch.stack((_peak(keys), _peak(values)))
            self._kv_peaks[attention] = torch.maximum(self._kv_peaks.get(attention, peaks), peaks)

    def settle(self) -> Calibrated:
        for group in list(self._inputs):
            self._settle_group(group)
        for attention, peaks in self._kv_peaks.items():
            module = self._prefix + attention
            self._found.kv_scales[module] = KvScales(*covering_scale(_finite(peaks, module) * HEADROOM))
        return self._found

    def starved(self) -> list[str]:
        """What saw too few tokens, as one phrase or none."""
        experts = ", ".join(map(str, sorted(self._starved_experts)))
        names = self._starved_modules + ([f"experts {experts} of {self._prefix[:-1]}"] if experts else [])
        return [", ".join(names)] if names else []

    def _parts_to_round(self, group: str) -> list[LinearPlan]:
        parts = (part for product in self._recipe.linears[self._prefix + group] for part in product.parts)
        return [part for part in parts if part.scheme and part.weight_scale is None]

    def _settle_group(self, group: str) -> None:
        seen = self._inputs.pop(group)
        inputs = torch.cat(seen.rows)
        experts = torch.cat(seen.experts) if seen.experts else None
        del seen
        readers = defaultdict(list)
        for part in self._parts_to_round(group):
            readers[part.expert].append(part)
        group_peak = _finite(_peak(inputs), self._prefix + group)
        for expert, parts in readers.items():
            own = inputs if experts is None or expert is None else inputs[(experts == expert).any(1)]
            self._settle_parts(parts, own, group_peak)

    def _settle_parts(self, parts: list[LinearPlan], inputs: Tensor, group_peak: Tensor) -> None:
        """All of `parts` read `inputs`."""
        scheme, expert = parts[0].scheme, parts[0].expert
        assert scheme is not None and scheme.weights is not None
        modules = [part.module for part in parts]
        weights = [read_finite_weight(self._recipe, part, inputs.device) for part in parts]
        enough = len(inputs) >= LEAST_TOKENS
        if not enough and expert is None:
            self._starved_modules += modules
        elif not enough and expert is not None:
            self._starved_experts.add(expert)
        quantize = Compensation(inputs).quantize if enough else quantize_searching
        for module, weight in zip(modules, weights, strict=True):
            self._found.weights[module] = quantize(weight, scheme.weights)
        if scheme.static:
            scale = _input_scale(inputs, weights) if enough else covering_scale(group_peak * HEADROOM)
            self._found.input_scales.update(dict.fromkeys(modules, scale))


def _input_scale(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    importance = torch.stack([weight.float().square().sum(0) for weight in weights]).sum(0)
    return search_input_scale(inputs, importance, covering_scale(_peak(inputs) * LEAST_HEADROOM)).cpu()


def _peak(values: Tensor) -> Tensor:
    return torch.stack(values.aminmax()).float().abs().amax()


def _finite(peak: Tensor, module: str) -> Tensor:
    if not peak.isfinite().all():
        raise ValueError(
            f"The calibration text leads to NaN or infinity in {module}. Check the model's weights; "
            "if it overflows in float16, use --device cpu, which calibrates in float32."
        )
    return peak.cpu()
