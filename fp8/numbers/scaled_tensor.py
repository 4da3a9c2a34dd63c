"""FP8 codes together with their scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from fp8.numbers.formats import largest, widen

BlockShape = tuple[int, int]
Granularity = Literal["tensor", "row"] | BlockShape


@dataclass(frozen=True, slots=True, eq=False, init=False)
class ScaledTensor:
    """FP8 values whose real value is `data * scale`, as in checkpoints.

    `data` is [..., cols], and its leading axes count together as rows. `scale` is float32: [1, 1] for the whole
    tensor, [..., 1] per row, or [ceil(rows / block rows), ceil(cols / block cols)] when `block_shape` is given.
    """

    data: Tensor
    scale: Tensor
    block_shape: BlockShape | None

    def __init__(self, data: Tensor, scale: Tensor, block_shape: BlockShape | None = None) -> None:
        largest(data.dtype)
        granularity: Granularity = "tensor" if scale.numel() == 1 else "row"
        if block_shape is not None:
            granularity = block_shape = checked_block_shape(block_shape)
        self._fill(data, fit_scale(scale, data, granularity), block_shape)

    @classmethod
    def _unchecked(cls, data: Tensor, scale: Tensor, block_shape: BlockShape | None) -> Self:
        """For scales that were made to fit. A decoding step builds hundreds of these."""
        return object.__new__(cls)._fill(data, scale, block_shape)

    def _fill(self, data: Tensor, scale: Tensor, block_shape: BlockShape | None) -> Self:
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "block_shape", block_shape)
        return self

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.scale))

    @property
    def granularity(self) -> Granularity:
        return self.block_shape or ("tensor" if self.scale.numel() == 1 else "row")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values, multiplied out in float32 (or float64) and then cast to `dtype`."""
        values = widen(self.data, dtype if dtype == torch.float64 else torch.float32)
        values *= spread_scale(self.scale, self.data.shape, self.block_shape)
        return values if values.dtype == dtype else values.to(dtype)


def checked_block_shape(block_shape: object) -> BlockShape:
    match block_shape:
        case (int(rows), int(cols)) if rows > 0 and cols > 0:
            return rows, cols
    raise ValueError(
        f"{block_shape!r} is not a granularity. Use 'tensor', 'row', or two positive block sizes such as (128, 128)."
    )


def scale_shape(shape: torch.Size, granularity: Granularity) -> tuple[int, ...]:
    """The shape of the scales of a tensor of `shape`."""
    if not shape:
        raise ValueError("An FP8 tensor needs at least one axis. Pass x.reshape(1).")
    if granularity == "tensor":
        return (1, 1) if len(shape) > 1 else (1,)
    if granularity == "row":
        return (*shape[:-1], 1)
    block_rows, block_cols = checked_block_shape(granularity)
    return (-(-shape[:-1].numel() // block_rows), -(-shape[-1] // block_cols))


def fit_scale(scale: Tensor, data: Tensor, granularity: Granularity) -> Tensor:
    """`scale` as float32, on the device of `data` and in the shape that `granularity` gives it."""
    wanted = scale_shape(data.shape, granularity)
    if not scale.is_floating_point():
        raise ValueError(f"Scales are floating-point multipliers, but this one is {scale.dtype}. Decode it first.")
    if scale.shape != wanted:
        # A row scale stored as [1, N] is really a column scale, so only these spellings may be reshaped.
        single = scale.numel() == 1 == torch.Size(wanted).numel()
        if not single and not (granularity == "row" and scale.shape == wanted[:-1]):
            raise ValueError(
                f"A scale of shape {list(scale.shape)} does not fit values of shape {list(data.shape)} at granularity "
                f"{granularity!r}, which takes {list(wanted)}. Pass the granularity or block shape it was made for."
            )
        scale = scale.reshape(wanted)
    return scale.to(data.device, torch.float32)


def spread_scale(scale: Tensor, shape: torch.Size, block_shape: BlockShape | None) -> Tensor:
    """`scale` in a shape that broadcasts against values of `shape`."""
    if block_shape is None:
        return scale
    rows, cols = shape[:-1].numel(), shape[-1]
    block_rows, block_cols = min(block_shape[0], rows), min(block_shape[1], cols)
    grid_rows, grid_cols = scale.shape
    tiles = scale[:, None, :, None].expand(grid_rows, block_rows, grid_cols, block_cols)
    return tiles.reshape(grid_rows * block_rows, grid_cols * block_cols)[:rows, :cols].reshape(shape)
