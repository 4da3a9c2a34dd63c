"""Carries out a load plan: allocates every tensor in its final form, then streams the files into them."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from fp8 import ScaledTensor
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.reader import Transfer, read_into
from fp8_loaders.files.values import holds_nan, load_reductions, nan_error
from fp8_loaders.memory import format_bytes, free_bytes
from fp8_loaders.plan.fusion import ProductPlan
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.weights import KvScales, LinearWeights, LoadedWeights

_SCALE_ALIGNMENT = 64  # In floats. 256 bytes, as a tensor of its own would have.


def load_weights(plan: LoadPlan, device: torch.device, dtype: torch.dtype) -> LoadedWeights:
    """FP8 codes keep their stored format, scales are float32, and everything else is cast to `dtype`."""
    if plan.least_memory(device, dtype) > free_bytes(device):
        raise _too_little_memory(plan, device, dtype, free_bytes(device))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())  # Other threads have another current device.
    plan.fetch_weights()
    free = free_bytes(device)
    try:
        return _load(plan, device, dtype)
    except torch.OutOfMemoryError:
        pass  # Raised outside the handler, whose traceback would keep the tensors alive.
    raise _too_little_memory(plan, device, dtype, free)


def _load(plan: LoadPlan, device: torch.device, dtype: torch.dtype) -> LoadedWeights:
    quantized = [product for product in plan.products() if product.scheme]
    static = [product for product in quantized if product.parts[0].input_scale is not None]
    weight_scales = _upload([product.stacked_scale() for product in quantized], device)
    input_scales = _upload([product.input_scales() for product in static], device)
    weight_scale_of = dict(zip(quantized, weight_scales, strict=True))
    input_scale_of = dict(zip(static, input_scales, strict=True))
    keys = _upload([scales.key for scales in plan.kv_scales.values()], device)
    values = _upload([scales.value for scales in plan.kv_scales.values()], device)

    tensors = {
        name: torch.empty(stored.shape, dtype=plan.dtype_of(name, dtype), device=device)
        for name, stored in plan.tensors.items()
    }
    allocated = {
        product: _allocate(product, weight_scale_of.get(product), input_scale_of.get(product), device, dtype)
        for product in plan.products()
    }
    _stream(plan, tensors, allocated, device)
    linears = {name: tuple(allocated[product] for product in group) for name, group in plan.linears.items()}
    return LoadedWeights(linears, tensors, dict(zip(plan.kv_scales, map(KvScales, keys, values), strict=True)))


def reload_weights(plan: LoadPlan, weights: LoadedWeights, device: torch.device) -> None:
    """Over weights that a plan of the same form has loaded. If it fails, they are a mix of the two."""
    allocated = dict(zip(plan.products(), chain(*weights.linears.values()), strict=True))
    for product, linear in allocated.items():
        if isinstance(linear.weight, ScaledTensor):
            linear.weight.scale.copy_(product.stacked_scale())
        if linear.input_scale is not None:
            linear.input_scale.copy_(product.input_scales())
    for name, scales in plan.kv_scales.items():
        weights.kv_scales[name].key.copy_(scales.key)
        weights.kv_scales[name].value.copy_(scales.value)
    _stream(plan, weights.tensors, allocated, device)


def _stream(
    plan: LoadPlan, tensors: dict[str, Tensor], allocated: dict[ProductPlan, LinearWeights], device: torch.device
) -> None:
    transfers = [Transfer(plan.tensors[name], tensor) for name, tensor in tensors.items()]
    for product, linear in allocated.items():
        transfers += _transfers(product, linear)
    read_into(plan.checkpoint.files, transfers, device, meanwhile=lambda: load_reductions(device))
    plan.checkpoint.files.require_unchanged()
    # Whole products first, since there are a hundred times fewer of those than of experts. Embeddings are left out:
    # a bad row that training never touched harms only the requests that hold its token.
    vectors = [tensor for tensor in tensors.values() if tensor.ndim != 2]
    if holds_nan(*vectors, *chain(*map(_values, allocated.values()))):
        raise nan_error(*(transfer.stored.name for transfer in transfers if holds_nan(transfer.target)))


def _upload(scales: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Many small float32 tensors, in one copy to the device."""
    *starts, total = accumulate((scale.numel() + -scale.numel() % _SCALE_ALIGNMENT for scale in scales), initial=0)
    packed = torch.empty(total, dtype=torch.float32, device="cpu")
    for start, scale in zip(starts, scales, strict=True):
        packed.numpy()[start : start + scale.numel()] = scale.numpy().ravel()
    packed = packed.to(device)
    return [packed[start : start + s.numel()].view(s.shape) for start, s in zip(starts, scales, strict=True)]


def _allocate(
    product: ProductPlan, scale: Tensor | None, input_scale: Tensor | None, device: torch.device, dtype: torch.dtype
) -> LinearWeights:
    bias = torch.empty(product.shape[0], dtype=dtype, device=device) if product.parts[0].bias else None
    scheme = product.scheme
    if scheme is None or scale is None:
        values = torch.empty(product.shape, dtype=product.float_dtype(dtype), device=device)
        return LinearWeights(values, bias, experts=product.experts)
    codes = torch.empty(product.shape, dtype=product.code_dtype, device=device)
    weight = ScaledTensor(codes, scale, scheme.weights if isinstance(scheme.weights, tuple) else None)
    rounding = (scheme.activations, input_scale, scheme.upper_bound, scheme.power_of_two, scheme.activation_dtype)
    return LinearWeights(weight, bias, *rounding, product.experts, product.parts[0].shared_input)


def _values(linear: LinearWeights) -> list[Tensor]:
    weight = linear.weight.data if isinstance(linear.weight, ScaledTensor) else linear.weight
    return [weight] if linear.bias is None else [weight, linear.bias]


def _transfers(product: ProductPlan, linear: LinearWeights) -> list[Transfer]:
    transfers = []
    starts = accumulate((part.weight.shape[0] for part in product.parts), initial=0)
    for part, (start, stop) in zip(product.parts, pairwise(starts), strict=True):
        rows = slice(start, stop)
        if isinstance(linear.weight, ScaledTensor):
            computed_scales = linear.weight.scale[rows] if part.weight_scale is None else None
            transfers.append(Transfer(part.weight, linear.weight.data[rows], computed_scales, part.columns))
        else:
            transfers.append(Transfer(part.weight, linear.weight[rows], None, part.columns))
        if part.bias and linear.bias is not None:
            transfers.append(Transfer(part.bias, linear.bias[rows]))
    return transfers


def _too_little_memory(plan: LoadPlan, device: torch.device, dtype: torch.dtype, free: int) -> CheckpointError:
    can_shrink = device.type != "cpu" and not any(product.scheme for product in plan.products())
    return CheckpointError(
        f"The weights of {plan.checkpoint.name} need at least {format_bytes(plan.least_memory(device, dtype))}, "
        f"but {device} has {format_bytes(free)} of memory free. Free some, "
        f"{'pass --quantize fp8, ' if can_shrink else ''}split it among more GPUs with --num-shard, "
        "or choose a smaller model."
    )
