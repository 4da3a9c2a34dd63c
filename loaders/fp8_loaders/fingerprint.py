"""A name for loaded weights that follows their every byte, and takes milliseconds on a GPU."""

import hashlib
import json
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8 import ScaledTensor
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.weights import LoadedWeights

_RUN_BYTES = 1 << 16


def fingerprint(plan: LoadPlan, weights: LoadedWeights) -> str:
    """It tells accidents apart, and is no defence against forgery: the device adds up runs of bytes for the hash."""
    digest = hashlib.sha256(json.dumps(plan.checkpoint.config, sort_keys=True).encode())
    digest.update(repr([product.scheme for product in plan.products()]).encode())
    # All sums are launched before the first is waited for.
    for piece in [piece for tensor in _tensors(weights) for piece in _digested(tensor) if len(piece)]:
        digest.update(piece.cpu().numpy().data)
    return digest.hexdigest()


def _digested(tensor: Tensor) -> Iterator[Tensor]:
    raw = tensor.reshape(-1).view(torch.uint8)
    whole = len(raw) - len(raw) % _RUN_BYTES
    if whole:
        yield raw[:whole].view(torch.int64).view(-1, _RUN_BYTES // 8).sum(1)
    yield raw[whole:]


def _tensors(weights: LoadedWeights) -> Iterator[Tensor]:
    yield from weights.tensors.values()
    for linear in (linear for group in weights.linears.values() for linear in group):
        yield from linear.weight if isinstance(linear.weight, ScaledTensor) else [linear.weight]
        yield from (tensor for tensor in (linear.bias, linear.input_scale) if tensor is not None)
    for scales in weights.kv_scales.values():
        yield from (scales.key, scales.value)
