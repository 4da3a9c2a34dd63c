"""The result of a matrix product, with its cheap last steps left to whichever operation reads it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Product:
    """Stands for `parts.sum(0) * row_scale * column_scale + bias`. Finishing it apart would cost a pass over memory."""

    parts: Tensor  # [parts, rows, cols], contiguous
    row_scale: Tensor | None = None  # float32 [rows, 1]
    column_scale: Tensor | None = None  # float32 [cols, 1]
    bias: Tensor | None = None  # [cols]
    # Its kernel was launched last, and lets the next one start only once all earlier ones have finished.
    starts_next_safely: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.parts.shape[1:]

    def rows(self, indices: Tensor) -> "Product":
        row_scale = None if self.row_scale is None else self.row_scale.index_select(0, indices)
        return Product(self.parts.index_select(1, indices), row_scale, self.column_scale, self.bias)

    def finish(self, dtype: torch.dtype) -> Tensor:
        values = self.parts[0] if self.parts.shape[0] == 1 else self.parts.sum(0, dtype=torch.float32)
        if self.row_scale is not None:
            values = values * self.row_scale
        if self.column_scale is not None:
            values = values * self.column_scale.T
        if self.bias is not None:
            values = values + self.bias
        return values if values.dtype == dtype else values.to(dtype)
