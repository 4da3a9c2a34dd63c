"""The three FP8 formats, and exact conversions of their codes."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_FNUZ = torch.float8_e4m3fnuz
E5M2 = torch.float8_e5m2
FP8_DTYPES = (E4M3, E4M3_FNUZ, E5M2)


def largest(dtype: torch.dtype) -> float:
    """The largest finite value of an FP8 format."""
    if dtype not in FP8_DTYPES:
        raise ValueError(f"{dtype} is not a supported FP8 format. Use one of {', '.join(map(str, FP8_DTYPES))}.")
    return torch.finfo(dtype).max


def widen(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of `codes` in a wider float type, which holds every one of them exactly."""
    if codes.numel() < 4096 or not codes.is_cpu:
        return codes.to(dtype)
    # On a CPU, torch converts FP8 one element at a time; a table is several times faster.
    table = torch.arange(256, dtype=torch.uint8).view(codes.dtype).to(dtype)
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def clear_minus_zero(codes: Tensor) -> None:
    """Turns byte 0x80 of contiguous e4m3fn codes, which e4m3fnuz would read as NaN, into the other zero, in place."""
    with torch.inference_mode():  # The codes may have been made in it.
        for piece in codes.view(torch.uint8).view(-1).split(1 << 26):
            piece.masked_fill_(piece == 0x80, 0)
