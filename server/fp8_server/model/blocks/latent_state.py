"""What latent attention remembers of each sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables
from fp8.ops.attention.parts import Readers
from fp8.ops.latent.cache import LatentCache, LatentSizes
from fp8.ops.latent.twin import read, slots_of
from fp8.ops.latent.weights import table_heads
from fp8_loaders.weights import KvScales
from fp8_server.model.blocks.state import KvState, Storage
from fp8_server.model.blocks.weights import Features


@dataclass(frozen=True, slots=True, eq=False)
class LatentBatch(AttentionBatch):
    selection: list[Tensor]  # The last indexer's, once one has run.


@dataclass(frozen=True, slots=True)
class LatentState(KvState):
    """To a checkpoint's scales it is one KV head, which every rank holds."""

    sizes: LatentSizes
    query_heads: Features

    @property
    def takes_fp8_operands(self) -> bool:
        return False

    def unit_bytes(self, storage: Storage, has_scales: bool) -> int:
        page = self.allocate(1, storage._replace(device=torch.device("meta")), None)
        return sum(tensor.nbytes for tensor in page.tensors())

    def allocate(self, units: int, storage: Storage, scales: KvScales | None) -> LatentCache:  # type: ignore[override]
        stored = scales.key if scales else None
        return LatentCache.allocate(
            units, self.sizes, storage.dtype, storage.device, fp8=storage.fp8, stored_scale=stored
        )

    def tables(self, spans: Sequence[Span], room: Room, storage: Storage, pages_from: int) -> dict[str, np.ndarray]:
        readers = Readers(table_heads(len(self.query_heads.units_of(storage.shard))))
        return attention_tables(spans, room, readers, None, pages_from)

    def batch(
        self, spans: Sequence[Span], tables: Mapping[str, Tensor], pages: Tensor, storage: Storage
    ) -> LatentBatch:
        return LatentBatch(spans, None, **tables, pages=pages, selection=[], batch_invariant=storage.batch_invariant)

    def read(self, cache: LatentCache, span: Span) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Keys include the rotated part, so that a scale calibrated on them also suits servers that round it."""
        slots = slots_of(span, cache.latents.data.device)
        latents = read(cache.latents, slots)[None]
        return torch.cat((latents, read(cache.rotated, slots)[None]), dim=2), latents
