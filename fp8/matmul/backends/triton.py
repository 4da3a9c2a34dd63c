"""Our own kernel: every layout and size, and GPUs without FP8 units."""

import os

from torch import Tensor

from fp8.matmul.backends.base import Backend, ProductSpec
from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.numbers.scaled_tensor import ScaledTensor


class TritonBackend(Backend[Activations]):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        from fp8.matmul.kernel import Matmul  # A CPU build of torch brings no Triton.

        self._matmul = Matmul(spec, weight, bias)

    @staticmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        if not hardware.is_gpu and os.environ.get("TRITON_INTERPRET") != "1":
            return "it needs a GPU"
        if 0 < hardware.capability < 80:
            return f"it needs sm_80 or newer, not {hardware.arch}"
        return None

    def multiply(self, x: Activations) -> Product:
        return self._matmul(x)

    def precede(self, weight: Tensor) -> None:
        self._matmul.precede(weight)
