"""FP8 rounding and widening inside kernels, shared by all of them.

A format that the GPU lacks is passed as bytes and converted with integer arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.formats import FP8_DTYPES
from fp8.numbers.hardware import hardware_of
from fp8.numbers.quantize import SMALLEST_ABSMAX

_SMALLEST_ABSMAX = tl.constexpr(SMALLEST_ABSMAX)


def as_argument(tensor: Tensor) -> Tensor:
    if tensor.dtype in FP8_DTYPES and tensor.dtype not in hardware_of(tensor.device).native_formats:
        return tensor.view(torch.uint8)
    return tensor


def format_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.float8_")


@triton.jit
def scale_for(absmax: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(tl.maximum(absmax, _SMALLEST_ABSMAX), LIMIT)


@triton.jit
def round_up_to_power_of_two(scale: tl.tensor) -> tl.tensor:
    return ((scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, LIMIT: tl.constexpr, FORMAT: tl.constexpr, AS: tl.constexpr) -> tl.tensor:
    """The codes nearest to float32 `x / scale`, as elements of type `AS`."""
    if AS.is_int():
        ratio = tl.clamp(tl.div_rn(x, tl.broadcast_to(scale, x.shape)), -LIMIT, LIMIT, tl.PropagateNan.ALL)
        codes = _round_to_bytes(ratio, FORMAT)
    else:
        # One correction step turns a product with the reciprocal into the rounded quotient, at a third of the cost.
        reciprocal = tl.div_rn(1.0, scale)
        x = tl.minimum(tl.maximum(x, scale * -LIMIT, tl.PropagateNan.ALL), scale * LIMIT, tl.PropagateNan.ALL)
        rough = x * reciprocal
        codes = tl.fma(tl.fma(rough, scale, x * -1.0), reciprocal * -1.0, rough).to(AS)
    return codes


@triton.jit
def widen(codes: tl.tensor, FORMAT: tl.constexpr, AS: tl.constexpr) -> tl.tensor:
    if codes.dtype.is_int():
        bits = codes.to(tl.uint16)
        if FORMAT == "e5m2":
            values = (bits << 8).to(tl.float16, bitcast=True)
        else:
            # Placed in a float16, the bits give the value but for the difference between the exponent biases.
            placed = ((bits & 0x7F) << 7) | ((bits & 0x80) << 8)
            is_nan = bits == 0x80 if FORMAT == "e4m3fnuz" else (bits & 0x7F) == 0x7F
            values = tl.where(is_nan, 0x7E00, placed).to(tl.uint16).to(tl.float16, bitcast=True)
            values *= 128 if FORMAT == "e4m3fnuz" else 256
        wide = values.to(AS)
    else:
        wide = codes.to(AS)
    return wide


@triton.jit
def widen_pairs(pairs: tl.tensor, CODE: tl.constexpr, ON_NVIDIA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second e4m3fn code in each uint16, as float16. Apart, codes would be of type `CODE`."""
    if ON_NVIDIA and CODE.is_fp8():
        unpack: tl.constexpr = """{
            .reg .b32 sorted; .reg .b16 even, odd;
            prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
        }"""
        even, odd = tl.inline_asm_elementwise(unpack, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, pack=2)
    else:
        even = widen(pairs.to(tl.uint8).to(CODE, bitcast=True), "e4m3fn", tl.float16)
        odd = widen((pairs >> 8).to(tl.uint8).to(CODE, bitcast=True), "e4m3fn", tl.float16)
    return even, odd


@triton.jit
def _round_to_bytes(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    MANTISSA: tl.constexpr = 2 if FORMAT == "e5m2" else 3
    BIAS: tl.constexpr = 15 if FORMAT == "e5m2" else 8 if FORMAT == "e4m3fnuz" else 7
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + ((1 << (DROPPED - 1)) - 1) + ((size >> DROPPED) & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Adding a number whose last bit is worth one subnormal step makes the adder do the rounding.
    CARRIER: tl.constexpr = 24 - BIAS - MANTISSA
    subnormal = (tl.abs(x) + (1 << CARRIER)).to(tl.int32, bitcast=True) - ((127 + CARRIER) << 23)
    code = tl.where(size < ((128 - BIAS) << 23), subnormal, normal)
    signed = code | ((bits >> 24) & 0x80)
    if FORMAT == "e4m3fnuz":
        signed = tl.where(size > 0x7F800000, 0x80, tl.where(code == 0, 0, signed))
    else:
        signed = tl.where(size > 0x7F800000, 0x7F, signed)
    return signed.to(tl.uint8)
