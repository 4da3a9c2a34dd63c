"""Triton kernels and library products. As a whole this package stands in for `fp8.training.emulation`."""

from fp8.training.kernels.adamw import update
from fp8.training.kernels.casts import absmax, cast, transpose
from fp8.training.kernels.flash_backward import attend_backward
from fp8.training.kernels.flash_forward import attend
from fp8.training.kernels.matmul import matmul

__all__ = ["absmax", "attend", "attend_backward", "cast", "matmul", "transpose", "update"]
