"""FP8 numbers. Every scale is in checkpoint form: `real = code * scale`."""

from fp8.matmul.linear import Fp8Linear
from fp8.numbers.quantize import fp8_quantize
from fp8.numbers.scaled_tensor import ScaledTensor

__all__ = ["Fp8Linear", "ScaledTensor", "fp8_quantize"]
