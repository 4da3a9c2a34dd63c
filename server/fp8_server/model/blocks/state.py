"""How a block declares what it remembers of each sequence."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables
from fp8.ops.attention.kv_cache import FP8_OPERAND_HEAD_SIZES, PAGE_SIZE, KvCache, page_bytes
from fp8.ops.attention.parts import Readers
from fp8.ops.attention.twin import read_context
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache, recurrent_tables
from fp8_loaders.weights import KvScales
from fp8_server.model.blocks.weights import Features, Shard


class Storage(NamedTuple):
    """How and where state is kept."""

    device: torch.device
    dtype: torch.dtype
    fp8: bool = False
    shard: Shard = Shard()
    fp8_attention: bool = False
    batch_invariant: bool = False
    drafts: int = 0  # The most that a step verifies for one sequence.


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

    def tables(self, spans: Sequence[Span], room: Room, storage: Storage, pages_from: int) -> dict[str, np.ndarray]:
        """What this kind's kernels must know of a step. Any `pages` join other kinds', at `pages_from`."""

    def batch(self, spans: Sequence[Span], tables: Mapping[str, Tensor], pages: Tensor, storage: Storage) -> Any:
        """The same, once `tables` are on the device."""


class Zeros:
    """int32 zeros for a step's kernels to count in. Clearing them for each layer would hold up the next launch."""

    AT_ONCE = 1 << 15

    def __init__(self, device: torch.device) -> None:
        self._left = torch.empty(0, dtype=torch.int32, device=device)

    def take(self, count: int) -> Tensor:
        if count > self._left.shape[0]:
            self._left = self._left.new_zeros(self.AT_ONCE)
        taken = self._left[:count]
        self._left = self._left[-(-count // 4) * 4 :]  # Triton compiles another kernel for an unaligned pointer.
        return taken


class StepState(NamedTuple):
    """What a forward pass reads and writes besides its tokens."""

    batches: Mapping[Hashable, Any]  # By kind.
    caches: Mapping[str, Any]  # By module, with its layer's name.
    zeros: Zeros
    layer_inputs: Tensor | None = None  # [layers, rows, size], in families with embeddings for each layer.
    wanted: Tensor | None = None  # In the last block that mixes tokens: the only rows whose results are read.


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
        cache = KvCache.allocate(*shape, storage.dtype, storage.device, fp8=storage.fp8, stored_scales=stored)
        return replace(cache, fp8_operands=storage.fp8_attention and self.takes_fp8_operands)

    @property
    def takes_fp8_operands(self) -> bool:
        return self.heads.width in FP8_OPERAND_HEAD_SIZES and not self.kind.window

    def tables(self, spans: Sequence[Span], room: Room, storage: Storage, pages_from: int) -> dict[str, np.ndarray]:
        readers = Readers.of(len(self.heads.units_of(storage.shard)), self.heads.width, hardware_of(storage.device))
        return attention_tables(spans, room, readers, self.kind.window, pages_from)

    def batch(
        self, spans: Sequence[Span], tables: Mapping[str, Tensor], pages: Tensor, storage: Storage
    ) -> AttentionBatch:
        return AttentionBatch(spans, self.kind.window, **tables, pages=pages, batch_invariant=storage.batch_invariant)

    def read(self, cache: KvCache, span: Span) -> tuple[Tensor, Tensor]:
        """The keys and the values up to the end of `span`, each [heads, tokens, size]."""
        return read_context(cache, span)


@dataclass(frozen=True, slots=True)
class SlotKind:
    """State of one size, whatever a sequence's length."""


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """A matrix for each head, and the last inputs of the convolution before it."""

    module: str
    heads: Features  # As wide as a value.
    key_size: int
    channels: tuple[Features, ...]
    convolution_width: int
    dtype: torch.dtype = torch.float32
    kind: SlotKind = SlotKind()

    def units_for(self, tokens: int) -> int:
        return 2  # A span names two slots.

    def unit_bytes(self, storage: Storage, has_scales: bool) -> int:
        slot = self.allocate(1, storage._replace(device=torch.device("meta")), None)
        return sum(tensor.nbytes for tensor in slot if tensor is not None)

    def allocate(self, units: int, storage: Storage, scales: KvScales | None) -> RecurrentCache:
        heads = len(self.heads.units_of(storage.shard))
        channels = sum(len(each.features_of(storage.shard)) for each in self.channels)
        device, drafts = storage.device, storage.drafts
        journal_shape = (units, 2 * drafts + 1, channels + 2 * heads)
        return RecurrentCache(
            torch.empty((units, heads, self.key_size, self.heads.width), dtype=self.dtype, device=device),
            torch.empty((units, self.convolution_width + drafts, channels), dtype=storage.dtype, device=device),
            torch.empty(journal_shape, dtype=torch.float32, device=device) if drafts else None,
        )

    def tables(self, spans: Sequence[Span], room: Room, storage: Storage, pages_from: int) -> dict[str, np.ndarray]:
        return recurrent_tables(spans, room)

    def batch(
        self, spans: Sequence[Span], tables: Mapping[str, Tensor], pages: Tensor, storage: Storage
    ) -> RecurrentBatch:
        return RecurrentBatch(spans, **tables, shift=None)
