"""Weights over torch.distributed. The trainer is rank 0 of a group of its own, and broadcasts raw bytes."""

import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8 import ScaledTensor
from fp8.numbers.formats import FP8_DTYPES
from fp8_loaders.updates.tensors import Weight
from fp8_server.engine.orders import JoinTrainer, ReceiveWeights

PATIENCE = timedelta(seconds=60)
SCALE_SUFFIX = "_scale"  # FP8 codes are followed by their float32 scales, under their name and this.

_DTYPES = {dtype: str(dtype).removeprefix("torch.") for dtype in (torch.bfloat16, torch.half, torch.float, *FP8_DTYPES)}


class Link:
    """It is apart from the default process group, which a trainer and an engine's ranks each have for themselves."""

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str, device: torch.device) -> None:
        if backend == "nccl" and (device.type != "cuda" or not dist.is_nccl_available()):
            raise ValueError("nccl needs a GPU at both ends. Use the backend gloo.")
        self.device = device if backend == "nccl" else torch.device("cpu")
        kind: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        self._group = kind(store, rank, size, PATIENCE)

    @classmethod
    def join(cls, order: JoinTrainer, rank: int, device: torch.device) -> "Link":
        try:
            store = dist.TCPStore(order.host, order.port, timeout=PATIENCE / 6, wait_for_workers=False)
            store.set_timeout(PATIENCE)
            return cls(store, order.first_rank + rank, order.size, order.backend, device)
        except RuntimeError as error:
            raise ValueError(f"The trainer at {order.host}:{order.port} cannot be joined: {error}") from None

    def broadcast(self, tensor: Tensor) -> None:
        self._group.broadcast([tensor.view(-1).view(torch.uint8)]).wait()

    def receive(self, order: ReceiveWeights) -> Iterator[tuple[str, Tensor]]:
        for name, dtype, shape in zip(order.names, map(dtype_named, order.dtypes), order.shapes, strict=True):
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
            self.broadcast(tensor)
            yield name, tensor


def dtype_named(name: str) -> torch.dtype:
    for dtype, known in _DTYPES.items():
        if name.removeprefix("torch.") == known:
            return dtype
    raise ValueError(f"{name!r} is not a type that weights can have. Use one of {', '.join(_DTYPES.values())}.")


def check_announcement(order: ReceiveWeights, most_bytes: int) -> None:
    for name, dtype, shape in zip(order.names, map(dtype_named, order.dtypes), order.shapes, strict=True):
        if math.prod(shape) * dtype.itemsize > most_bytes:
            raise ValueError(f"{name!r} has shape {shape}, which is larger than the whole model.")


def with_scales(
    tensors: Iterator[tuple[str, Tensor]], block_shape: Callable[[str], tuple[int, int] | None]
) -> Iterator[tuple[str, Weight]]:
    for name, tensor in tensors:
        if tensor.dtype not in FP8_DTYPES:
            yield name, tensor
            continue
        scale_name, scale = next(tensors, ("", tensor))
        if scale_name != name + SCALE_SUFFIX:
            raise ValueError(f"{name!r} is FP8, so its scales must come next, as {name + SCALE_SUFFIX!r}.")
        is_vector = scale.numel() == 1 or scale.shape == (*tensor.shape[:1], 1)
        yield name, ScaledTensor(tensor, scale, None if is_vector else block_shape(name))
