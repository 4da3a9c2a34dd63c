"""Float64 arithmetic that shares no code with fp8, and other things that its tests have in common."""

import pytest
import torch

from fp8.numbers.hardware import Hardware

E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
GPUS = {
    "sm_80": Hardware("sm_80", 108, 166912),
    "sm_89": Hardware("sm_89", 128, 101376),
    "sm_90": Hardware("sm_90", 132, 232448),
    "gfx942": Hardware("gfx942", 304, 65536),
}
# Triton's interpreter has no bfloat16 arithmetic.
KERNEL_DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16
ON_GPU = pytest.mark.gpu
ON_HOPPER = pytest.mark.gpu("sm_90")  # Gluon has no interpreter.


def slow_except(values, *quick):
    """Parameters of a test, of which `make test` runs only the `quick` ones."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


# Each compiles to other machine code, and one of them has been miscompiled while the others were right.
INPUT_DTYPES = [torch.float16, *(pytest.param(dtype, marks=ON_GPU) for dtype in (torch.bfloat16, torch.float32))]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def finite_values(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()].unique()


def nearest(ratios, dtype):
    """The nearest value of the format, by search. Ties go to the even code, which has an even rank from zero."""
    values = finite_values(dtype)
    values = values[values >= 0].to(ratios.device)
    sizes = ratios.abs().clamp(max=values[-1]).contiguous()
    upper = torch.searchsorted(values, sizes).clamp(min=1)
    below, above = sizes - values[upper - 1], values[upper] - sizes
    return (
        ratios.sign() * values[torch.where((above < below) | ((above == below) & (upper % 2 == 0)), upper, upper - 1)]
    )


def real_values(scaled):
    """Code times scale, with each element's scale looked up by its index."""
    rows, cols = scaled.data.shape
    block_rows, block_cols = scaled.block_shape or (1 if len(scaled.scale) > 1 else rows, cols)
    row_blocks, col_blocks = torch.arange(rows) // block_rows, torch.arange(cols) // block_cols
    return scaled.data.double() * scaled.scale.double()[row_blocks][:, col_blocks]


def same_bytes(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8).cpu(), b.view(torch.uint8).cpu())
