"""Static input and KV scales, from the largest values that a text gives rise to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.scale_search import covering_scale
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.progress import Track
from fp8_loaders.weights import KvScales
from fp8_server.engine.run.runner import running_on
from fp8_server.model.config import DecoderConfig
from fp8_server.model.placement import resolve_dtype
from fp8_server.quality.layerwise import LayerwiseRun

# Other text goes past the calibration's largest value. Room above it costs a float format only its smallest values.
HEADROOM = 2.0


class Calibration(NamedTuple):
    input_scales: dict[str, Tensor]  # By module. Those that read the same input get the same scale, and so can fuse.
    kv_scales: dict[str, KvScales]


def calibrate(
    plan: LoadPlan, config: DecoderConfig, windows: Sequence[list[int]], device: torch.device, track: Track
) -> Calibration:
    # Most CPUs multiply float32 several times faster than 16 bits, and one layer has room for it.
    dtype = torch.float32 if device.type == "cpu" else resolve_dtype("auto", config)
    peaks = _Peaks(config.experts.count if config.experts else 0)
    with running_on(device):
        run = LayerwiseRun(plan, config, windows, device, dtype)
        for index in track(range(config.layers), "Calibrating"):
            run.advance(index, peaks)
    input_scales = {
        part.module: _scale(peak if part.expert is None else _expert_peak(peak, part.expert), part.module)
        for group, peak in peaks.inputs.items()
        for product in plan.linears[group]
        for part in product.parts
    }
    kv_scales = {
        name: KvScales(_scale(peak, name), _scale(peaks.values[name], name)) for name, peak in peaks.keys.items()
    }
    return Calibration(input_scales, kv_scales)


class _Peaks:
    def __init__(self, experts: int) -> None:
        self._experts = experts
        self.inputs: dict[str, Tensor] = {}
        self.keys: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def see_product(self, group: str, x: Tensor, result: Product, routing: Routing | None) -> None:
        if routing is None:
            _keep_largest(self.inputs, group, x)
            return
        chosen, rows = routing.experts.view(-1).long(), x.abs().amax(1)
        peaks = self.inputs.setdefault(group, x.new_zeros(self._experts))
        peaks.scatter_reduce_(0, chosen, rows.repeat(len(chosen) // len(rows)), "amax")

    def see_cache(self, attention: str, keys: Tensor, values: Tensor) -> None:
        _keep_largest(self.keys, attention, keys)
        _keep_largest(self.values, attention, values)


def _keep_largest(peaks: dict[str, Tensor], name: str, seen: Tensor) -> None:
    peak = seen.abs().amax()
    peaks[name] = torch.maximum(peaks.get(name, peak), peak)


def _expert_peak(peaks: Tensor, expert: int) -> Tensor:
    """An expert that the text never reached gets the largest of its layer's."""
    return peaks[expert] if peaks[expert] != 0 else peaks.max()


def _scale(peak: Tensor, module: str) -> Tensor:
    if not peak.isfinite():
        raise ValueError(
            f"The calibration text leads to NaN or infinity in {module}. Check the model's weights; "
            "if it overflows in float16, use --device cpu, which calibrates in float32."
        )
    return covering_scale(peak.float().cpu() * HEADROOM)
