"""Plain torch: it serves CPUs, and takes every layout on every device."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8.backends.base import Backend, ProductSpec
from fp8.formats import widen
from fp8.hardware import Hardware
from fp8.product import Product
from fp8.rounding import Activations
from fp8.scaled_tensor import ScaledTensor


class ReferenceBackend(Backend):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        # A CPU is slow at converting codes, so it does that once. bfloat16 holds them exactly in half the bytes.
        self._codes: Tensor | None = None
        self._values: Tensor | None = None
        if weight.data.device.type == "cpu":
            if spec.dtype == torch.bfloat16 and weight.block_shape is None and not isinstance(spec.activations, tuple):
                self._codes = widen(weight.data, torch.bfloat16)
            else:
                self._values = weight.dequantize()

    @staticmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        return None

    def multiply(self, x: Activations) -> Product:
        if self._codes is None:
            values = self.weight.dequantize() if self._values is None else self._values
            inputs = x.dequantize() if isinstance(x, ScaledTensor) else x.float()
            return Product(linear(inputs, values)[None], bias=self.bias)
        inputs = widen(x.data, torch.bfloat16) if isinstance(x, ScaledTensor) else x
        # torch's matrix-vector kernel is about twice as fast as its matrix product of one row.
        sums = torch.mv(self._codes, inputs[0])[None] if len(inputs) == 1 else linear(inputs, self._codes)
        row_scale = x.scale.expand(len(inputs), 1) if isinstance(x, ScaledTensor) else None
        return Product(sums[None], row_scale, self.weight.scale.expand(len(self._codes), 1), self.bias)
