"""Adapters' weights in fixed slots, and the table by which a step's rows find theirs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

RANK_BLOCK = 16  # Ranks are padded to a multiple of the least depth of a GPU's matrix instruction.
NO_ADAPTER = -1


@dataclass(frozen=True, slots=True, eq=False)
class LoraStack:
    """For one product, whose outputs are those of several modules side by side: every slot's A and B.

    A module's update is `x @ a.T @ b * gain`. Both matrices are zero from its rank up to the slot's `ranks`.
    """

    a: Tensor  # [slots, modules, most rank, inputs]
    b: Tensor  # [slots, most rank, outputs]
    gains: Tensor  # float32 [slots, modules]
    ranks: Tensor  # int32 [slots]: the largest of the modules' padded ranks, or 0 to leave this product alone.
    widths: tuple[int, ...]  # Each module's outputs.

    @classmethod
    def allocate(
        cls, slots: int, most_rank: int, inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        rank = padded_rank(most_rank)
        return cls(
            torch.empty((slots, len(widths), rank, inputs), dtype=dtype, device=device),
            torch.empty((slots, rank, sum(widths)), dtype=dtype, device=device),
            torch.zeros((slots, len(widths)), dtype=torch.float32, device=device),
            torch.zeros(slots, dtype=torch.int32, device=device),
            tuple(widths),
        )

    def columns(self) -> list[slice]:
        return [slice(stop - width, stop) for width, stop in zip(self.widths, accumulate(self.widths), strict=True)]

    def fill(self, slot: int, updates: Sequence[tuple[Tensor, Tensor, float] | None]) -> None:
        """From each module's A [rank, inputs], B [outputs, rank] and gain, as PEFT has them."""
        rank = max((padded_rank(len(update[0])) for update in updates if update), default=0)
        self.ranks[slot] = rank
        self.a[slot, :, :rank] = 0
        self.b[slot, :rank] = 0
        for module, (update, columns) in enumerate(zip(updates, self.columns(), strict=True)):
            if update:
                a, b, self.gains[slot, module] = update
                self.a[slot, module, : len(a)] = a
                self.b[slot, : len(a), columns] = b.T.to(self.b.device)


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_BLOCK


def tile_height(rows: int) -> int:
    """In decoding, few rows share an adapter."""
    return 16 if rows <= 256 else 64


def lora_tiles(slots_of_rows: np.ndarray, slots: int) -> np.ndarray:
    """[tiles, 1 + height]: a slot, and rows that use it, padded with -1. Every row is in one tile.

    The shape depends only on the counts of rows and slots, so that a CUDA graph can record it.
    """
    rows = len(slots_of_rows)
    height = tile_height(rows)
    tiles = np.full((min(rows, -(-rows // height) + slots), 1 + height), -1, np.int32)
    order = np.argsort(slots_of_rows, kind="stable")
    used, firsts, counts = np.unique(slots_of_rows[order], return_index=True, return_counts=True)
    tile_counts = -(-counts // height)
    places = np.arange(rows) + np.repeat((np.cumsum(tile_counts) - tile_counts) * height - firsts, counts)
    tiles[: tile_counts.sum(), 0] = np.repeat(used, tile_counts)
    tiles[places // height, 1 + places % height] = order
    return tiles
