"""cuBLAS or hipBLASLt, through `torch._scaled_mm`."""

from bisect import bisect_left

import torch
from torch import Tensor

from fp8.matmul.backends.base import Backend, ProductSpec, padded
from fp8.numbers.formats import E5M2
from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.scaled_tensor import ScaledTensor

# cuBLAS promises no order of summing. For batch invariance it sees only these numbers of rows, and all are tried first.
TRIED_ROWS = (*range(32, 512, 32), *range(512, 2048, 128), *range(2048, 10241, 256))


def tried_rows_for(rows: int) -> int:
    """The fewest that hold `rows`. More than the most are multiplied in pieces."""
    return TRIED_ROWS[bisect_left(TRIED_ROWS, rows)] if rows <= TRIED_ROWS[-1] else rows


class ScaledMmBackend(Backend[ScaledTensor]):
    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        super().__init__(spec, weight, bias)
        self._one = weight.scale.new_ones(1, 1)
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
        # The row-wise kernel is slower than the tensor-wise one, so vector scales are left to the result's reader.
        row_scale = x.scale if self.spec.activations == "row" else None
        column_scale = self.weight.scale if self.spec.weight_granularity == "row" else None
        if not self.spec.batch_invariant:
            sums = self._sums(x, 4 if self.spec.block_scaled else 1)
        elif len(x.data) <= TRIED_ROWS[-1]:
            sums = self._sums(x, tried_rows_for(len(x.data)))
        else:
            sums = torch.cat([self._sums(piece, TRIED_ROWS[-1]) for piece in _split(x, TRIED_ROWS[-1])])
        return Product(sums[None], row_scale, column_scale, self.bias)

    def _sums(self, x: ScaledTensor, row_multiple: int) -> Tensor:
        output_multiple, col_multiple = self.multiples(self.spec)
        inputs = padded(x, row_multiple, col_multiple)
        weight = padded(self.weight, output_multiple, col_multiple)
        sums = torch._scaled_mm(
            inputs.data,
            weight.data.T,
            self._one if self.spec.activations == "row" else inputs.scale.T.contiguous().T,
            self._one if self.spec.weight_granularity == "row" else weight.scale.T,
            out_dtype=self._sum_dtype,
            use_fast_accum=False,
        )
        return sums[: len(x.data), : self.spec.out_features].contiguous()


def _split(x: ScaledTensor, rows: int) -> list[ScaledTensor]:
    pieces = x.data.split(rows)
    scales = [x.scale] * len(pieces) if x.granularity == "tensor" else x.scale.split(rows)
    return [ScaledTensor._unchecked(data, scale, x.block_shape) for data, scale in zip(pieces, scales, strict=True)]
