"""Finds NaN in tensors where they lie, by reductions that need no temporary."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3, E4M3_FNUZ, E5M2
from fp8_loaders.errors import CheckpointError

# Without the sign bit. All larger codes are not finite either.
_FIRST_BAD_CODE = {E4M3: 0x7F, E5M2: 0x7C}
_SIGN = 0x80


def holds_nan(*tensors: Tensor) -> bool:
    """An infinite FP8 code counts too, since no quantizer writes one."""
    checks = [check for tensor in tensors if tensor.numel() for check in _checks(tensor)]
    # Each wait for a GPU costs more than a reduction, so all are launched before the first is read.
    return any(is_bad(extreme.item()) for extreme, is_bad in checks)


def _checks(tensor: Tensor) -> Iterator[tuple[Tensor, Callable[[float], bool]]]:
    if tensor.dtype == E4M3_FNUZ:
        yield tensor.view(torch.int8).amin(), lambda least: least == -_SIGN
    elif bad := _FIRST_BAD_CODE.get(tensor.dtype):
        # As signed bytes the positive codes are the largest, and as unsigned bytes the negative ones.
        yield tensor.view(torch.int8).amax(), lambda most: most >= bad
        yield tensor.view(torch.uint8).amax(), lambda most: most >= _SIGN + bad
    else:
        yield tensor.amax(), math.isnan


def load_reductions(device: torch.device) -> None:
    """CUDA loads a kernel on its first use, which takes these and the fingerprint's longer than they run."""
    zeros = torch.zeros(1 << 10, dtype=torch.int64, device=device)
    holds_nan(zeros.view(E4M3), zeros.view(torch.bfloat16))
    zeros.view(2, -1).sum(1)


def nan_error(*names: str) -> CheckpointError:
    cure = "A weight that is not finite spoils every answer: download or export the model again."
    return CheckpointError(*(f"{name} holds NaN or infinity. {cure}" for name in names))
