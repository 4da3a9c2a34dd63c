"""What training asks of a device: kernels on a GPU, their emulation in torch elsewhere."""

from typing import Protocol

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3, E4M3_FNUZ
from fp8.numbers.hardware import hardware_of
from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.training import emulation
from fp8.training.problem import HeadScales, Problem
from fp8.training.update import Step, UpdateTensors


class Ops(Protocol):
    """`fp8.training.emulation` documents each."""

    def absmax(self, x: Tensor, per_axis: bool, factors: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    def cast(
        self,
        x: Tensor,
        dtype: torch.dtype,
        row_absmax: Tensor | None,
        column_absmax: Tensor | None,
        factors: Tensor | None = None,
        seen: Tensor | None = None,
    ) -> tuple[ScaledTensor | None, ScaledTensor | None]: ...

    def transpose(self, codes: Tensor) -> Tensor: ...

    def matmul(self, a: ScaledTensor, b: ScaledTensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor: ...

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scales: HeadScales, problem: Problem
    ) -> tuple[Tensor, tuple[Tensor, ...]]: ...

    def attend_backward(
        self, grad: Tensor, out: Tensor, saved: tuple[Tensor, ...], problem: Problem
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def update(self, tensors: UpdateTensors, step: Step) -> None: ...


def ops_for(device: torch.device) -> Ops:
    if device.type != "cuda":
        return emulation
    if device.index != torch.cuda.current_device():
        raise ValueError(f"Kernels run on the current GPU, which is not {device}. Call torch.cuda.set_device first.")
    from fp8.training import kernels  # A CPU build of torch brings no Triton.

    return kernels


def format_on(device: torch.device, wanted: torch.dtype = E4M3) -> torch.dtype:
    """`wanted`, or the variant of it that the GPU multiplies."""
    hardware = hardware_of(device)
    if not hardware.is_gpu or wanted in hardware.native_formats:
        return wanted
    if not hardware.native_formats:
        raise ValueError(f"{hardware.arch} has no FP8 units. Train on sm_89, gfx942 or newer, or on the CPU.")
    if wanted != E4M3:
        raise ValueError(f"{hardware.arch} has no units for {wanted} gradients. Use the rowwise recipe.")
    return E4M3_FNUZ


def autocast(x: Tensor) -> Tensor:
    """`x` in the type that `torch.autocast` would give to a matrix product's input."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def require_trainable_dtype(x: Tensor, name: str) -> None:
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"{name} is {x.dtype}. Convert it to bfloat16, float16 or float32.")
