"""cuBLAS or hipBLASLt, through `torch._scaled_mm`."""

import torch
from torch import Tensor

from fp8.matmul.backends.base import Backend, ProductSpec, padded
from fp8.numbers.formats import E5M2
from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.scaled_tensor import ScaledTensor

BLOCK_SCALED_ROW_MULTIPLE = 4


class ScaledMmBackend(Backend[ScaledTensor]):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        self._one = weight.scale.new_ones(1, 1)
        # The row-wise kernel is slower than the tensor-wise one, so vector scales are left to the result's reader.
        self._column_scale = weight.scale if spec.weight_granularity == "row" else None
        self._operand = weight if self._column_scale is None else ScaledTensor(weight.data, self._one)
        # Sums that still lack a scale overflow float16.
        self._sum_dtype = torch.bfloat16 if spec.dtype == torch.bfloat16 else torch.float32

    @staticmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        if spec.activations is None:
            return "it needs quantized activations"
        if spec.experts:
            return "it has no product for a stack of experts"
        if not {spec.weight_dtype, spec.activation_dtype} <= set(hardware.native_formats):
            return f"{hardware.arch} has no units for {spec.weight_dtype} x {spec.activation_dtype}"
        if spec.weight_dtype == spec.activation_dtype == E5M2:
            return "it cannot multiply two e5m2 operands"
        if not spec.vector_scaled and not (spec.block_scaled and hardware.arch == "sm_90"):
            return "of block scales it takes only 128x128 weights with 1x128 activations, on sm_90"
        return None

    @staticmethod
    def multiples(spec: ProductSpec) -> tuple[int, int]:
        # cuBLAS reads a weight's block scales four at a time.
        return (128, 512) if spec.block_scaled else (16, 16)

    def multiply(self, x: ScaledTensor) -> Product:
        row_scale = x.scale if self.spec.activations == "row" else None
        sums = self._sums(x if row_scale is None else ScaledTensor._unchecked(x.data, self._one, None))
        return Product(sums[None], row_scale, self._column_scale, self.bias)

    def _sums(self, x: ScaledTensor) -> Tensor:
        return self._scaled_mm(x, BLOCK_SCALED_ROW_MULTIPLE if self.spec.block_scaled else 1)

    def _scaled_mm(self, x: ScaledTensor, row_multiple: int) -> Tensor:
        output_multiple, col_multiple = self.multiples(self.spec)
        inputs = padded(x, row_multiple, col_multiple)
        weight = padded(self._operand, output_multiple, col_multiple)
        sums = torch._scaled_mm(
            inputs.data,
            weight.data.T,
            inputs.scale.T.contiguous().T,
            weight.scale.T,
            out_dtype=self._sum_dtype,
            use_fast_accum=False,
        )
        return sums[: len(x.data), : self.spec.out_features].contiguous()
