"""The one place that picks a backend, and can say why."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8.matmul.backends.base import FEW_ROWS, Backend, ProductSpec
from fp8.matmul.backends.fbgemm import FbgemmBackend
from fp8.matmul.backends.invariant import InvariantScaledMm, InvariantTriton, order_failure
from fp8.matmul.backends.reference import ReferenceBackend, cpu_weight_dtype
from fp8.matmul.backends.scaled_mm import ScaledMmBackend
from fp8.matmul.backends.triton import TritonBackend
from fp8.numbers.formats import E4M3, E4M3_FNUZ
from fp8.numbers.hardware import Hardware, hardware_of
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.scaled_tensor import ScaledTensor

logger = logging.getLogger(__name__)

BACKENDS: dict[str, type[Backend[Any]]] = {
    "scaled-mm": ScaledMmBackend,
    "fbgemm": FbgemmBackend,
    "triton": TritonBackend,
    "reference": ReferenceBackend,
}


@dataclass(frozen=True, slots=True)
class Choice:
    spec: ProductSpec  # As it will run, which on some hardware differs from what was asked for.
    few_rows: str
    many_rows: str
    reasons: tuple[str, ...]

    def build(self, name: str, weight: ScaledTensor, bias: Tensor | None) -> Backend[Any]:
        if self.spec.batch_invariant and self.many_rows == "scaled-mm":
            return (InvariantTriton if name == "triton" else InvariantScaledMm)(self.spec, weight, bias)
        return BACKENDS[name](self.spec, weight, bias)

    def describe(self) -> str:
        names = self.many_rows
        if self.few_rows != self.many_rows:
            names = f"{self.few_rows} up to {FEW_ROWS} rows, then {self.many_rows}"
        return f"{names} ({'; '.join(self.reasons)})"


def require_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"There is no backend {name!r}. Use auto, {', '.join(BACKENDS)}.")


@functools.cache
def choose_backend(spec: ProductSpec, device: torch.device, requested: str = "auto") -> Choice:
    """Pick the backends for a layer, trying each on a small product first. A forced one that cannot run is an error."""
    require_backend_name(requested)
    hardware = hardware_of(device)
    spec, reasons = _adapt(spec, hardware, requested)
    if requested != "auto":
        if obstacle := _obstacle(requested, spec, device):
            raise ValueError(f"The {requested} backend cannot run this layer: {obstacle}. Use the auto backend.")
        few_rows = many_rows = requested
        reasons.append("forced")
    elif not hardware.is_gpu:
        few_rows = many_rows = "reference"
        reasons.append("no GPU in use")
    elif spec.batch_invariant:
        few_rows = many_rows = _first_working(("scaled-mm", "triton"), spec, device, reasons)
        if many_rows == "scaled-mm":
            if obstacle := _obstacle("triton", spec, device) or _order_trial_failure(InvariantTriton, spec, device):
                reasons.append(f"not triton: {obstacle}")
            else:
                few_rows = "triton"
        reasons.append("one order of summing for all batches, for batch invariance")
    else:
        few_rows = _first_working(("triton", "scaled-mm", "fbgemm", "reference"), spec, device, reasons)
        many_rows = _first_working(("scaled-mm", "fbgemm", "triton", "reference"), spec, device, reasons)
        reasons.append(f"the first in a fixed order of preference that can run on {hardware.arch}")
    if many_rows == "reference" and device.type == "cpu":
        extra = cpu_weight_dtype(spec.weight_granularity).itemsize
        reasons.append(f"codes are widened once at load, which takes {extra} more bytes a weight")
    choice = Choice(spec, few_rows, many_rows, tuple(dict.fromkeys(reasons)))
    logger.debug("%d x %d layers run on %s", spec.out_features, spec.in_features, choice.describe())
    return choice


def _adapt(spec: ProductSpec, hardware: Hardware, requested: str) -> tuple[ProductSpec, list[str]]:
    if not hardware.is_gpu or requested == "reference" or spec.activations is None:
        return spec, []
    if not hardware.native_formats:
        reason = f"{hardware.arch} has no FP8 units, so it runs weight-only and input scales are unused"
        return replace(spec, activations=None), [reason]
    if E4M3 not in hardware.native_formats and spec.weight_dtype == spec.activation_dtype == E4M3:
        reason = "e4m3fn codes are read as e4m3fnuz with doubled scales, which is exact"
        return replace(spec, weight_dtype=E4M3_FNUZ, activation_dtype=E4M3_FNUZ), [reason]
    return spec, []


def _first_working(names: tuple[str, ...], spec: ProductSpec, device: torch.device, reasons: list[str]) -> str:
    for name in names:
        row_multiple, col_multiple = BACKENDS[name].multiples(spec)
        if spec.out_features % row_multiple or spec.in_features % col_multiple:
            reasons.append(f"not {name}: it would have to pad the weight")
        elif obstacle := _obstacle(name, spec, device):
            reasons.append(f"not {name}: {obstacle}")
        else:
            return name
    raise ValueError(f"No backend works on {device}: {'; '.join(reasons)}. Check the driver, or use the CPU.")


def _obstacle(name: str, spec: ProductSpec, device: torch.device) -> str | None:
    refusal = BACKENDS[name].refusal(spec, hardware_of(device))
    order_matters = spec.batch_invariant and device.type == "cuda" and name != "triton"
    if order_matters and name != "scaled-mm":
        return "it cannot be made batch-invariant"
    if refusal or name == "reference":
        return refusal
    small = replace(spec, out_features=256, in_features=512, experts=0, batch_invariant=False)
    return _trial_failure(name, small, device) or (
        _order_trial_failure(InvariantScaledMm, spec, device) if order_matters else None
    )


def _order_trial_failure(kind: type[InvariantScaledMm], spec: ProductSpec, device: torch.device) -> str | None:
    try:
        return order_failure(kind, spec, device)
    except torch.OutOfMemoryError:  # The backend is not at fault, and another would change the bits of replies.
        raise
    except Exception as error:
        return _describe_crash(error)


def _describe_crash(error: Exception) -> str:
    return f"its trial product raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@functools.cache
def _trial_failure(name: str, spec: ProductSpec, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(16 + spec.out_features, spec.in_features, generator=generator)
    # Sizes that vary along both axes show a scale that is read from the wrong place.
    rows *= torch.linspace(0.25, 2, len(rows))[:, None] * torch.linspace(0.25, 2, spec.in_features)
    inputs, weights = rows.to(device, spec.dtype).split([16, spec.out_features])
    weight = fp8_quantize(weights, granularity=spec.weight_granularity, dtype=spec.weight_dtype)
    x = fp8_quantize(inputs, granularity=spec.activations, dtype=spec.activation_dtype) if spec.activations else inputs
    try:
        result = BACKENDS[name](spec, weight, None).multiply(x).finish(torch.float32)
    except Exception as error:  # A library that is absent or built for another torch can raise anything.
        return _describe_crash(error)
    wanted = ReferenceBackend(spec, weight, None).multiply(x).finish(torch.float32)
    difference = ((result - wanted).norm() / wanted.norm()).item()
    return None if difference < 0.01 else f"its trial product was off by {difference:.1%}"


def forget_choices() -> None:
    """Make the next choice look at the hardware and the libraries afresh."""
    for remembered in (hardware_of, choose_backend, _trial_failure):
        remembered.cache_clear()
