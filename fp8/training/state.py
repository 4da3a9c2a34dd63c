"""What keeps stored training state intact."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

STATE_VERSION = 1


def require_known_version(version: object, owner: str) -> None:
    if version != STATE_VERSION:
        raise ValueError(
            f"This {owner} state has version {version}, and only version {STATE_VERSION} can be read. "
            "Load it with the class and the release of fp8-server that saved it."
        )


def keep_dtype(change: Callable[[Tensor], Tensor], exact: Iterable[Tensor | None]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: the `exact` tensors follow a module to another device, but never to another dtype."""
    kept = {id(tensor) for tensor in exact}
    return lambda tensor: change(tensor.view(torch.uint8)).view(tensor.dtype) if id(tensor) in kept else change(tensor)
