"""Where and in which dtype the decoder runs."""

import torch

from fp8_loaders.placement import choose_dtype, resolve_device
from fp8_server.model.architecture import Architecture

__all__ = ["resolve_device", "resolve_dtype"]


def resolve_dtype(name: str, architecture: Architecture, device: torch.device | None = None) -> torch.dtype:
    """The dtype called `name`, where auto is the config's if that has 16 bits. Given a device, it must run there."""
    dtype = choose_dtype(name, architecture.dtype)
    if dtype == torch.float32 and device is not None and device.type != "cpu":
        raise ValueError("dtype float32 is for exact checks on a CPU. On a GPU, use bfloat16 or float16.")
    return dtype
