"""N-gram lookup: the text is guessed to go on as it did the last time that it ended like this."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch, Room, Span, attention_tables
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.attention.parts import DECODE_WAVE, Readers
from fp8.ops.lookup import look_up
from fp8_loaders.weights import KvScales
from fp8_server.model.blocks.state import PageKind, State, StepState, Storage
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import DrafterPlan, Pass, Round


class History:
    """Each position's token, on the device."""

    module = "history"
    kind = PageKind(None)

    def units_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_SIZE)

    def unit_bytes(self, storage: Storage, has_scales: bool) -> int:
        return 4 * PAGE_SIZE

    def allocate(self, units: int, storage: Storage, scales: KvScales | None) -> Tensor:
        """Padding, whose slot is -1, goes to the extra last entry."""
        return torch.zeros(units * PAGE_SIZE + 1, dtype=torch.int32, device=storage.device)

    def tables(self, spans: Sequence[Span], room: Room, storage: Storage, pages_from: int) -> dict[str, np.ndarray]:
        return attention_tables(spans, room, Readers(DECODE_WAVE), None, pages_from)

    def batch(
        self, spans: Sequence[Span], tables: Mapping[str, Tensor], pages: Tensor, storage: Storage
    ) -> AttentionBatch:
        return AttentionBatch(spans, None, **tables, pages=pages, batch_invariant=storage.batch_invariant)


class Lookup(DrafterPlan):
    """It has no weights, so the plan is the drafter."""

    kind = "ngram"

    def states(self) -> dict[str, State]:
        return {History.module: History()}

    def load(self, target: Decoder, positions: int) -> "Lookup":
        return self

    def observe(self, rows: Pass, step: StepState) -> None:
        step.caches[History.module][step.batches[History.kind].slots] = rows.tokens

    def draft(self, start: Round, count: int) -> list[Tensor]:
        step = start.step(0)
        return list(look_up(step.caches[History.module], step.batches[History.kind], start.tokens, count).T)
