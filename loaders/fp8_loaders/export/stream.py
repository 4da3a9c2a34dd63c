"""Carries a plan's tensors from their files to a writer, one at a time, quantizing those that the plan marks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8 import ScaledTensor
from fp8.numbers.scale_search import quantize_searching
from fp8_loaders.export.recipe import copied_parts
from fp8_loaders.export.writer import CheckpointWriter
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.files.reader import read_tensor
from fp8_loaders.files.values import nan_error
from fp8_loaders.plan.linears import LinearPlan
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.progress import Track, untracked
from fp8_loaders.weights import KvScales, LinearWeights


def write_plan(
    plan: LoadPlan,
    writer: CheckpointWriter,
    device: torch.device,
    input_scales: Mapping[str, Tensor],
    kv_scales: Mapping[str, KvScales],
    track: Track = untracked,
) -> None:
    """`input_scales` has the static modules that are quantized here. Any `kv_scales` replace the stored ones."""

    def read(stored: StoredTensor) -> Tensor:
        return read_tensor(plan.checkpoint.files, stored)

    writer.copy_companions(plan.checkpoint)
    for name, stored in plan.tensors.items():
        writer.add_tensor(name, read(stored))
    for stored in copied_parts(plan):
        writer.add_tensor(stored.name, read(stored))
    for attention, scales in (kv_scales or _stored_kv_scales(plan)).items():
        writer.add_kv_scales(attention, scales)
    for part in track([part for product in plan.products() for part in product.parts], "Writing"):
        bias = read(part.bias) if part.bias else None
        writer.add_linear(part.module, _linear(part, read(part.weight), bias, device, input_scales))
    plan.checkpoint.files.require_unchanged()
    writer.finish(plan.checkpoint.config)


def least_bytes(plan: LoadPlan) -> int:
    """What the written weights take, without their scales."""
    parts = [part for product in plan.products() for part in product.parts]
    weights = sum(math.prod(part.weight.shape) if part.scheme else part.weight.nbytes for part in parts)
    return weights + sum(tensor.nbytes for tensor in (*plan.tensors.values(), *copied_parts(plan)))


def _stored_kv_scales(plan: LoadPlan) -> dict[str, KvScales]:
    heads = slice(None if any(scales.per_head for scales in plan.kv_scales.values()) else 1)
    return {name: KvScales(scales.key[heads], scales.value[heads]) for name, scales in plan.kv_scales.items()}


def _linear(
    part: LinearPlan, values: Tensor, bias: Tensor | None, device: torch.device, input_scales: Mapping[str, Tensor]
) -> LinearWeights:
    scheme = part.scheme
    if scheme is None:
        return LinearWeights(values, bias)
    assert scheme.weights is not None
    if part.weight_scale is not None:
        weight = ScaledTensor(values, part.weight_scale, scheme.weights if isinstance(scheme.weights, tuple) else None)
        input_scale = None if part.input_scale is None else torch.tensor(part.input_scale, dtype=torch.float32)
    else:
        values = values.to(device)
        if not torch.stack(values.aminmax()).float().isfinite().all():
            raise nan_error(part.weight.name)
        weight = quantize_searching(values, scheme.weights)
        input_scale = input_scales[part.module] if scheme.static else None
    bounds = (scheme.upper_bound, scheme.power_of_two, scheme.activation_dtype)
    return LinearWeights(weight, bias, scheme.activations, input_scale, *bounds)
