"""Programmatic dependent launch: a kernel starts while earlier ones run, and waits only before it touches data."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp8.numbers.hardware import hardware_of


def launch_options(device: torch.device) -> dict[str, Any]:
    """Keyword arguments for a kernel that calls `await_inputs(EARLY)`."""
    return {"EARLY": True, "launch_pdl": True} if hardware_of(device).dependent_launch else {"EARLY": False}


def power_of_two_above(size: int) -> int:
    """The least power of two that is at least `size`. Triton's own helper costs microseconds per call."""
    return 1 << max(size - 1, 0).bit_length()


def power_of_two_below(size: int) -> int:
    """The greatest power of two that is at most `size`, or 0 for 0."""
    return power_of_two_above(size + 1) // 2


def most_warps(device: torch.device) -> int:
    """A program has at most 1024 threads, and AMD's warps have 64."""
    return 32 if hardware_of(device).capability else 16


def warps_for(elements: int, per_thread: int) -> int:
    """At most 16, which every GPU allows."""
    return min(max(power_of_two_above(elements // (32 * per_thread)), 1), 16)


@triton.jit
def await_inputs(EARLY: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    # Only weights and the step's tables may be read before this. No kernel may skip it: later ones rely on the chain.
    if RELEASE:
        release_next_kernel(EARLY)
    if EARLY:
        gdc_wait()


@triton.jit
def release_next_kernel(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def prefetch_lines(places: tl.tensor) -> None:
    """Ask an NVIDIA GPU's L2 cache for the lines that hold `places`. A later write to them is still seen."""
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l", [places.to(tl.int64)], tl.int32, is_pure=False, pack=1)
