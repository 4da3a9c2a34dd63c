"""One layer's paged latents. Its pages are numbered, and found, as those of a `KvCache` are."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3
from fp8.ops.attention.kv_cache import PAGE_SIZE


class Vectors(NamedTuple):
    """One for each slot, in the model's dtype or in e4m3fn. Unwritten places hold anything, NaN included."""

    data: Tensor  # [slots, size]
    scales: Tensor | None  # float32 [slots], for codes.

    @classmethod
    def allocate(cls, slots: int, size: int, dtype: torch.dtype, device: torch.device) -> Self:
        scales = torch.empty(slots, dtype=torch.float32, device=device) if dtype == E4M3 else None
        return cls(torch.empty((slots, size), dtype=dtype, device=device), scales)

    @property
    def size(self) -> int:
        return self.data.shape[1]


class LatentSizes(NamedTuple):
    """Each is a power of two."""

    latent: int
    rotated: int
    index_key: int = 0  # 0 without an indexer.


@dataclass(frozen=True, slots=True, eq=False)
class LatentCache:
    latents: Vectors  # Every head's key and value are linear in this.
    rotated: Vectors  # The part of the key that RoPE turns, which all heads share. Never FP8: it has large outliers.
    index_keys: Vectors | None
    stored_scale: Tensor | None  # [1]. Every latent gets it, and not a scale computed from its own values.

    @classmethod
    def allocate(
        cls,
        pages: int,
        sizes: LatentSizes,
        dtype: torch.dtype,
        device: torch.device,
        *,
        fp8: bool = False,
        stored_scale: Tensor | None = None,
    ) -> Self:
        slots = pages * PAGE_SIZE
        held_as = E4M3 if fp8 else dtype
        return cls(
            Vectors.allocate(slots, sizes.latent, held_as, device),
            Vectors.allocate(slots, sizes.rotated, dtype, device),
            Vectors.allocate(slots, sizes.index_key, held_as, device) if sizes.index_key else None,
            stored_scale if fp8 else None,
        )

    @property
    def dtype(self) -> torch.dtype:
        """The model's."""
        return self.rotated.data.dtype

    def tensors(self) -> list[Tensor]:
        stores = (self.latents, self.rotated, self.index_keys or ())
        return [tensor for store in stores for tensor in store if tensor is not None]
