"""The operations between a decoder's matrix products: fused kernels on a GPU, their torch references elsewhere."""

from typing import Protocol

import torch
from torch import Tensor

from fp8 import reference
from fp8.batch import AttentionBatch
from fp8.kv_cache import KvCache
from fp8.product import Product
from fp8.reference import Norm
from fp8.rounding import Activations, Rounding
from fp8.routing import Routing


class Ops(Protocol):
    """`fp8.reference` documents each. Those that take a `rounding` return the next layer's input in that form."""

    def quantize(self, x: Tensor, rounding: Rounding | None) -> Activations: ...

    def finish(self, product: Product, dtype: torch.dtype) -> Tensor: ...

    def add_norm(
        self, residual: Tensor, update: Product | None, norm: Norm, rounding: Rounding | None
    ) -> Activations: ...

    def swiglu(self, gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations: ...

    def route(self, logits: Product, choices: int, renormalize: bool) -> Routing: ...

    def rope_append(
        self, qkv: Product, rotary: Tensor, norms: tuple[Norm, Norm] | None, cache: KvCache, batch: AttentionBatch
    ) -> Tensor: ...

    def attend(
        self, queries: Tensor, cache: KvCache, batch: AttentionBatch, window: int | None, rounding: Rounding | None
    ) -> Activations: ...


def ops_for(device: torch.device) -> Ops:
    if device.type != "cuda":
        return reference
    from fp8 import kernels  # A CPU build of torch brings no Triton.

    return kernels
