"""Finds NaN in tensors where they lie, by reductions that need no temporary."""

import math

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3, E4M3_FNUZ, E5M2
from fp8_loaders.errors import CheckpointError

# Without the sign bit. All larger codes are not finite either.
_FIRST_BAD_CODE = {E4M3: 0x7F, E5M2: 0x7C}
_SIGN = 0x80


def holds_nan(tensor: Tensor) -> bool:
    """An infinite FP8 code counts too, since no quantizer writes one."""
    if not tensor.numel():
        return False
    if tensor.dtype == E4M3_FNUZ:
        return tensor.view(torch.int8).amin().item() == -_SIGN
    if bad := _FIRST_BAD_CODE.get(tensor.dtype):
        # As signed bytes the positive codes are the largest, and as unsigned bytes the negative ones.
        return tensor.view(torch.int8).amax().item() >= bad or tensor.view(torch.uint8).amax().item() >= _SIGN + bad
    return math.isnan(tensor.amax().item())


def nan_error(*names: str) -> CheckpointError:
    cure = "A weight that is not finite spoils every answer: download or export the model again."
    return CheckpointError(*(f"{name} holds NaN or infinity. {cure}" for name in names))
