"""Programmatic dependent launch: a kernel starts while earlier ones run, and waits only before it touches data."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp8.hardware import hardware_of


def launch_options(device: torch.device) -> dict[str, Any]:
    """Keyword arguments for a kernel that calls `await_inputs(EARLY)`."""
    return {"EARLY": True, "launch_pdl": True} if hardware_of(device).dependent_launch else {"EARLY": False}


def power_of_two_above(size: int) -> int:
    """The least power of two that is at least `size`. Triton's own helper costs microseconds per call."""
    return 1 << max(size - 1, 0).bit_length()


def warps_for(elements: int, per_thread: int) -> int:
    """16 warps is the most that AMD's 64 lanes allow."""
    return min(max(power_of_two_above(elements // (32 * per_thread)), 1), 16)


@triton.jit
def await_inputs(EARLY: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    # Every program must call this before its first load or store: later kernels rely on the chain of waits.
    if RELEASE:
        release_next_kernel(EARLY)
    if EARLY:
        gdc_wait()


@triton.jit
def release_next_kernel(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
