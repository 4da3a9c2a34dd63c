"""Static input and KV scales, from the largest values that a text gives rise to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.matmul.routing import Routing
from fp8.numbers.product import Product
from fp8.numbers.scale_search import covering_scale
from fp8_loaders.progress import Track
from fp8_loaders.weights import KvScales
from fp8_server.engine.run.runner import running_on
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.placement import resolve_dtype
from fp8_server.model.planning import PlannedModel
from fp8_server.quality.layerwise import LayerwiseRun

# Other text goes past the calibration's largest value. Room above it costs a float format only its smallest values.
HEADROOM = 2.0


class Calibration(NamedTuple):
    input_scales: dict[str, Tensor]  # By module. Those that read the same input get the same scale, and so can fuse.
    kv_scales: dict[str, KvScales]


def calibrate(model: PlannedModel, windows: Sequence[list[int]], device: torch.device, track: Track) -> Calibration:
    architecture = model.architecture
    # Most CPUs multiply float32 several times faster than 16 bits, and one layer has room for it.
    dtype = torch.float32 if device.type == "cpu" else resolve_dtype("auto", architecture)
    found = Calibration({}, {})
    with running_on(device):
        run = LayerwiseRun(model, windows, Execution(device, dtype))
        for index in track(range(len(architecture.layers)), "Calibrating"):
            peaks = _Peaks()
            run.advance(index, peaks)
            peaks.add_scales(architecture.prefix(index), found)
    return found


class _Peaks:
    """The largest values that one layer has seen."""

    def __init__(self) -> None:
        self.groups: dict[str, LinearGroup] = {}
        self.inputs: dict[str, Tensor] = {}
        self.keys: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def add_scales(self, prefix: str, found: Calibration) -> None:
        for name, peak in self.inputs.items():
            for linear in self.groups[name].members:
                own = peak if linear.expert is None else _expert_peak(peak, linear.expert)
                found.input_scales[prefix + linear.module] = _scale(own, prefix + linear.module)
        for name, peak in self.keys.items():
            module = prefix + name
            found.kv_scales[module] = KvScales(_scale(peak, module), _scale(self.values[name], module))

    def see_product(self, group: LinearGroup, x: Tensor, result: Product, routing: Routing | None) -> None:
        self.groups[group.name] = group
        if routing is None:
            _keep_largest(self.inputs, group.name, x)
            return
        chosen = routing.experts.view(-1).long()
        rows = x.abs().amax(1)
        peaks = self.inputs.setdefault(group.name, x.new_zeros(1 + max(each.expert or 0 for each in group.members)))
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
