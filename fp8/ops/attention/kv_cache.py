"""One layer's paged keys and values."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3

PAGE_SIZE = 32
FP8_OPERAND_HEAD_SIZES = (64, 128)  # With larger heads, promoting the sums takes more registers than there are.


@dataclass(frozen=True, slots=True, eq=False)
class KvCache:
    """Keys and values are [pages, kv_heads, PAGE_SIZE, head_size], in the model's dtype or in e4m3fn.

    FP8 ones have float32 scales: stored ones [kv_heads], or else one for each token and head,
    [pages, kv_heads, PAGE_SIZE]. Unwritten places hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None
    dtype: torch.dtype  # Of the queries, and of what attention returns.
    fp8_operands: bool = False  # Whether a prompt attends to far keys in FP8. Never with a window.

    @classmethod
    def allocate(
        cls,
        pages: int,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        fp8: bool = False,
        stored_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Self:
        shape = (2, pages, kv_heads, PAGE_SIZE, head_size)
        keys, values = torch.empty(shape, dtype=E4M3 if fp8 else dtype, device=device)
        if not fp8:
            return cls(keys, values, None, None, dtype)
        key_scales, value_scales = stored_scales or torch.empty(shape[:-1], dtype=torch.float32, device=device)
        return cls(keys, values, key_scales, value_scales, dtype)

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    @property
    def head_page_bytes(self) -> int:
        """Of one head's keys and values in one page, without their scales."""
        return 2 * PAGE_SIZE * self.head_size * self.keys.itemsize

    @property
    def scales_per_token(self) -> bool:
        return self.key_scales is not None and self.key_scales.ndim == 3


def page_bytes(kv_heads: int, head_size: int, dtype: torch.dtype, *, fp8: bool, stored_scales: bool) -> int:
    """What `KvCache.allocate` takes for each page."""
    row = head_size + (0 if stored_scales else 4) if fp8 else head_size * dtype.itemsize
    return 2 * kv_heads * PAGE_SIZE * row
