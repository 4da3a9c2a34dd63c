"""How a block declares what it remembers of each sequence."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch, Span, attention_tables
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache, page_bytes
from fp8_loaders.weights import KvScales
from fp8_server.model.blocks.weights import Features, Shard


class Storage(NamedTuple):
    """How and where state is kept."""

    device: torch.device
    dtype: torch.dtype
    fp8: bool = False
    shard: Shard = Shard()


class State(Protocol):
    """It is allocated in units, such as pages. All states of one `kind` use the same units for a sequence."""

    @property
    def module(self) -> str: ...

    @property
    def kind(self) -> Hashable: ...

    def units_for(self, tokens: int) -> int:
        """For one sequence, run in one piece."""

    def unit_bytes(self, storage: Storage, has_scales: bool) -> int: ...

    def allocate(self, units: int, storage: Storage, scales: KvScales | None) -> Any: ...

    def tables(self, spans: Sequence[Span], decode_rows: int, shard: Shard, pages_from: int) -> dict[str, np.ndarray]:
        """What this kind's kernels must know of a step. All kinds' `pages` are joined, its own at `pages_from`."""

    def batch(self, spans: Sequence[Span], tables: Mapping[str, Tensor]) -> Any:
        """The same, once `tables` are on the device."""


class StepState(NamedTuple):
    """What a forward pass reads and writes besides its tokens."""

    batches: Mapping[Hashable, Any]  # By kind.
    caches: Mapping[str, Any]  # By module, with its layer's name.


@dataclass(frozen=True, slots=True)
class PageKind:
    window: int | None  # How many positions a token attends to, itself included. None is all.


@dataclass(frozen=True, slots=True)
class KvState:
    """An attention module's keys and values."""

    module: str
    heads: Features
    kind: PageKind

    def units_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_SIZE)

    def unit_bytes(self, storage: Storage, has_scales: bool) -> int:
        heads = len(self.heads.units_of(storage.shard))
        return page_bytes(heads, self.heads.width, storage.dtype, fp8=storage.fp8, stored_scales=has_scales)

    def allocate(self, units: int, storage: Storage, scales: KvScales | None) -> KvCache:
        shape = (units, len(self.heads.units_of(storage.shard)), self.heads.width)
        stored = (scales.key, scales.value) if scales else None
        return KvCache.allocate(*shape, storage.dtype, storage.device, fp8=storage.fp8, stored_scales=stored)

    def tables(self, spans: Sequence[Span], decode_rows: int, shard: Shard, pages_from: int) -> dict[str, np.ndarray]:
        return attention_tables(spans, decode_rows, len(self.heads.units_of(shard)), self.kind.window, pages_from)

    def batch(self, spans: Sequence[Span], tables: Mapping[str, Tensor]) -> AttentionBatch:
        return AttentionBatch(spans, self.kind.window, **tables)
