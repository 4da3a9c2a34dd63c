"""Turns a user's choice of device and dtype into torch's."""

import logging
import os
import re
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def resolve_device(name: str | torch.device) -> torch.device:
    """The device called `name`, where auto is a GPU if there is one. A GPU always comes with its index."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        for warning in device_warnings("auto"):
            logger.warning("%s", warning)
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"The device is {name!r}. Use auto, cpu, cuda, or a numbered GPU such as cuda:0.")
    if problem := _unusable_gpu():
        raise ValueError(f"The device is {name}. {problem}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= count:
        raise ValueError(
            f"The device is {name}, but torch {torch.__version__} sees {count} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def device_warnings(name: str) -> list[str]:
    """What a user who asked for this device should know about the one that they get."""
    problem = _unusable_gpu() if name == "auto" else None
    return [f"The model runs on the CPU, which is far slower. {problem}"] if problem else []


def _unusable_gpu() -> str | None:
    """The cause and the cure, if this machine has a GPU that torch cannot use and that the user has not hidden."""
    hidden = any(os.environ.get(f"{make}_VISIBLE_DEVICES") in ("", "-1") for make in ("CUDA", "HIP", "ROCR"))
    if hidden or torch.cuda.is_available():
        return None
    # torch counts GPUs through the driver's management library, which works even with a driver that is too old.
    if not (torch.cuda.device_count() or any(_DEVICE_FILES.glob("nvidia[0-9]*")) or any(_DEVICE_FILES.glob("kfd"))):
        return None
    problem = f"This machine has a GPU, but torch {torch.__version__} cannot use it"
    if not (torch.version.cuda or torch.version.hip):
        return f"{problem}: it was built for CPUs only. Install a build of torch for CUDA or ROCm."
    cause = "it finds no working driver"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # `is_available` keeps the reason to itself.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
    toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    return f"{problem}: {cause}. Install a driver that supports {toolkit}, or a build of torch for the driver."


def choose_dtype(name: str | torch.dtype, stored: str | None) -> torch.dtype:
    """The dtype called `name`, where auto is the checkpoint's `stored` one if that has 16 bits, else bfloat16."""
    name = str(name).removeprefix("torch.")
    if name == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if name not in _DTYPES:
        raise ValueError(f"The dtype is {name!r}. Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[name]
