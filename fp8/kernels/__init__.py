"""Triton kernels. As a whole this package stands in for `fp8.reference`."""

from fp8.kernels.attention import attend
from fp8.kernels.rope import rope_append
from fp8.kernels.routing import route
from fp8.kernels.rows import add_norm, finish, quantize, swiglu

__all__ = ["add_norm", "attend", "finish", "quantize", "rope_append", "route", "swiglu"]
