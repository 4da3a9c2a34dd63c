"""CUTLASS, through the fbgemm-gpu-genai package. Only its products are used: its quantizer takes no stored scale."""

import importlib

import torch
from torch import Tensor

from fp8.matmul.backends.base import Backend, ProductSpec, padded
from fp8.numbers.formats import E4M3
from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.scaled_tensor import ScaledTensor


class FbgemmBackend(Backend[ScaledTensor]):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        importlib.import_module("fbgemm_gpu.experimental.gen_ai")  # Registers the operators.
        whole = padded(weight, *self.multiples(spec))
        self._weight_scale = self._laid_out(whole)

    @staticmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        if spec.activations is None:
            return "it needs quantized activations"
        if spec.experts:
            return "it has no product for a stack of experts"
        if hardware.capability < 90:
            return f"it has no kernels for {hardware.arch}"
        if not spec.weight_dtype == spec.activation_dtype == E4M3:
            return "it multiplies only e4m3fn"
        if not spec.vector_scaled and not spec.block_scaled:
            return "of block scales it takes only 128x128 weights with 1x128 activations"
        if spec.dtype == torch.float32:
            return "its results are bfloat16, too coarse for a float32 layer"
        return None

    @staticmethod
    def multiples(spec: ProductSpec) -> tuple[int, int]:
        return (128, 128) if spec.block_scaled else (16, 16)

    def multiply(self, x: ScaledTensor) -> Product:
        row_multiple, col_multiple = self.multiples(self.spec)
        inputs = padded(x, 4 if self.spec.block_scaled else 1, col_multiple)
        weight = padded(self.weight, row_multiple, col_multiple)
        operands = (inputs.data, weight.data, self._laid_out(inputs), self._weight_scale)
        if self.spec.block_scaled:
            sums = torch.ops.fbgemm.f8f8bf16_groupwise(*operands)
        else:
            sums = torch.ops.fbgemm.f8f8bf16_rowwise(*operands, use_fast_accum=False)
        return Product(sums[: len(x.data), : self.spec.out_features].contiguous()[None], bias=self.bias)

    def _laid_out(self, operand: ScaledTensor) -> Tensor:
        # The operators check neither the length nor the strides of a scale.
        if self.spec.block_scaled:
            return operand.scale.T.contiguous()
        return operand.scale.expand(len(operand.data), 1).contiguous().flatten()
