"""Carries a plan's tensors from their files to a writer, one at a time, quantizing those that the plan marks."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8 import ScaledTensor
from fp8.numbers.scale_search import quantize_searching
from fp8_loaders.export.recipe import copied_parts
from fp8_loaders.export.staging import ExportError
from fp8_loaders.export.writer import CheckpointWriter
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.files.values import nan_error
from fp8_loaders.plan.linears import LinearPlan
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.progress import Track, untracked
from fp8_loaders.weights import KvScales, LinearWeights


class Calibrated(NamedTuple):
    """What calibration has settled for some of a model, by module."""

    weights: dict[str, ScaledTensor]
    input_scales: dict[str, Tensor]  # Modules that read the same input have the same one, and so can fuse.
    kv_scales: dict[str, KvScales]


def write_plan(
    plan: LoadPlan,
    writer: CheckpointWriter,
    device: torch.device,
    calibrated: Iterable[Calibrated] = (),
    track: Track = untracked,
) -> None:
    """Each of `calibrated` is written as it comes, and the rest afterwards. Its KV scales replace the stored ones."""

    def read(stored: StoredTensor) -> Tensor:
        return read_tensor(plan.checkpoint.files, stored)

    def add(part: LinearPlan, weight: ScaledTensor | Tensor) -> None:
        bias = read(part.bias) if part.bias else None
        writer.add_linear(part.module, _linear(part, weight, bias, input_scales.get(part.module)))

    input_scales: dict[str, Tensor] = {}
    writer.copy_companions(plan.checkpoint)
    for name, stored in plan.tensors.items():
        writer.add_tensor(name, read(stored))
    for stored in copied_parts(plan):
        writer.add_tensor(stored.name, read(stored))
    parts = {part.module: part for product in plan.products() for part in product.parts}
    kv_scales = _stored_kv_scales(plan)
    for found in calibrated:
        input_scales |= found.input_scales
        for attention, scales in found.kv_scales.items():
            kv_scales.clear()
            writer.add_kv_scales(attention, scales)
        while found.weights:
            module, weight = found.weights.popitem()
            add(parts.pop(module), weight)
    for attention, scales in kv_scales.items():
        writer.add_kv_scales(attention, scales)
    for part in track(list(parts.values()), "Writing") if parts else ():
        add(part, _weight(plan, part, device))
    plan.checkpoint.files.require_unchanged()
    writer.finish(plan.checkpoint.config)


def reused(draft: LoadPlan, kept: Collection[str], track: Track = untracked) -> Iterator[Calibrated]:
    """What a checkpoint that was written earlier holds, except for its `kept` groups."""
    yield Calibrated({}, {}, _stored_kv_scales(draft))
    products = (product for name, group in draft.linears.items() if name not in kept for product in group)
    for part in track([part for product in products for part in product.parts if part.scheme], "Copying"):
        weight = _weight(draft, part, torch.device("cpu"))
        assert isinstance(weight, ScaledTensor)
        input_scales = {} if part.input_scale is None else {part.module: torch.tensor(part.input_scale)}
        yield Calibrated({part.module: weight}, input_scales, {})


def read_finite_weight(plan: LoadPlan, part: LinearPlan, device: torch.device) -> Tensor:
    values = read_tensor(plan.checkpoint.files, part.weight).to(device)
    if not torch.stack(values.aminmax()).float().isfinite().all():
        raise nan_error(part.weight.name)
    return values


def least_bytes(plan: LoadPlan) -> int:
    """What the written weights take, without their scales."""
    parts = [part for product in plan.products() for part in product.parts]
    weights = sum(math.prod(part.weight.shape) if part.scheme else part.weight.nbytes for part in parts)
    return weights + sum(tensor.nbytes for tensor in (*plan.tensors.values(), *copied_parts(plan)))


def _stored_kv_scales(plan: LoadPlan) -> dict[str, KvScales]:
    heads = slice(None if any(scales.per_head for scales in plan.kv_scales.values()) else 1)
    return {name: KvScales(scales.key[heads], scales.value[heads]) for name, scales in plan.kv_scales.items()}


def _weight(plan: LoadPlan, part: LinearPlan, device: torch.device) -> ScaledTensor | Tensor:
    if part.scheme is None:
        return read_tensor(plan.checkpoint.files, part.weight)
    granularity = part.scheme.weights
    assert granularity is not None
    if part.weight_scale is None:
        return quantize_searching(read_finite_weight(plan, part, device), granularity)
    codes = read_tensor(plan.checkpoint.files, part.weight)
    return ScaledTensor(codes, part.weight_scale, granularity if isinstance(granularity, tuple) else None)


def _linear(
    part: LinearPlan, weight: ScaledTensor | Tensor, bias: Tensor | None, input_scale: Tensor | None
) -> LinearWeights:
    if (scheme := part.scheme) is None:
        return LinearWeights(weight, bias)
    if part.input_scale is not None:
        input_scale = torch.tensor(part.input_scale, dtype=torch.float32)
    if scheme.static and input_scale is None:
        raise ExportError(f"Calibration never reached {part.module}. Use --scheme dynamic, or --ignore that layer.")
    bounds = (scheme.upper_bound, scheme.power_of_two, scheme.activation_dtype)
    return LinearWeights(weight, bias, scheme.activations, input_scale, *bounds)
