"""Plain torch: it serves CPUs, and takes every layout on every device."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8.matmul.backends.base import Backend, ProductSpec
from fp8.numbers.formats import widen
from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor


def cpu_weight_dtype(granularity: Granularity) -> torch.dtype:
    """A CPU is slow at converting codes, so it widens them once, exactly, to this."""
    # torch's x86 builds multiply float32 inputs by float16 weights, with float32 sums, as fast as memory is read.
    packs = torch.backends.quantized.engine in ("x86", "fbgemm")
    return torch.float16 if packs and not isinstance(granularity, tuple) else torch.float32


class ReferenceBackend(Backend[Activations]):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        self._packed_codes: object | None = None
        self._values: Tensor | None = None
        if weight.data.is_cpu and cpu_weight_dtype(spec.weight_granularity) == torch.float16:
            self._packed_codes = torch.ops.quantized.linear_prepack_fp16(widen(weight.data, torch.float32), None)
            self._output_scale = weight.scale.T
        elif weight.data.is_cpu:
            self._values = weight.dequantize()

    @staticmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        return None

    def multiply(self, x: Activations) -> Product:
        inputs = x.dequantize() if isinstance(x, ScaledTensor) else x.float()
        if self._packed_codes is None:
            sums = linear(inputs, self.weight.dequantize() if self._values is None else self._values)
        else:
            # torch would search the packed object for overrides, which takes longer than a small product.
            with torch._C.DisableTorchFunction():
                sums = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed_codes).mul_(self._output_scale)
        return Product(sums[None], bias=self.bias)
