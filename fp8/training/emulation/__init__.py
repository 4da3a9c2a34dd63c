"""Training's operations in plain torch. They serve CPUs, and are what the kernels are tested against."""

from fp8.training.emulation.adamw import update
from fp8.training.emulation.flash import attend, attend_backward
from fp8.training.emulation.products import absmax, cast, matmul, transpose

__all__ = ["absmax", "attend", "attend_backward", "cast", "matmul", "transpose", "update"]
