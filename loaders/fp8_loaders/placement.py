"""Turns a user's choice of device and dtype into torch's."""

import re

import torch

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def resolve_device(name: str | torch.device) -> torch.device:
    """The device called `name`, where auto is a GPU if there is one. A GPU always comes with its index."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"The device is {name!r}. Use auto, cpu, cuda, or a numbered GPU such as cuda:0.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= count:
        raise ValueError(
            f"The device is {name}, but torch {torch.__version__} sees {count} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use the device cpu."
        )
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def choose_dtype(name: str | torch.dtype, stored: str | None) -> torch.dtype:
    """The dtype called `name`, where auto is the checkpoint's `stored` one if that has 16 bits, else bfloat16."""
    name = str(name).removeprefix("torch.")
    if name == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if name not in _DTYPES:
        raise ValueError(f"The dtype is {name!r}. Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[name]
