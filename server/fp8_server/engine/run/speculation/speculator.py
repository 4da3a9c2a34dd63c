"""What follows a step's draws on the device: accepting drafts, and making the next ones. The host reads nothing."""

from collections.abc import Callable
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import Room, padded_table, upload
from fp8.ops.attention.shift import Shift
from fp8_server.engine.messages import Sampling
from fp8_server.engine.run.graphs import Graphs, Tables
from fp8_server.engine.run.sampling.rules import Column, Row, Rules, table_of
from fp8_server.engine.run.sampling.sampler import ops_for
from fp8_server.engine.run.speculation.pacing import Pacing
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.plan import Chunk
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.state import StepState
from fp8_server.model.caches import Caches, shifted
from fp8_server.model.drafters.base import Drafter, DrafterPlan, Pass

NO_DRAFT = -100  # Equals no draw, not even a failed one.


class Speculator:
    def __init__(
        self, plan: DrafterPlan, drafter: Drafter, caches: Caches, limits: StepLimits, execution: Execution, fixed: bool
    ) -> None:
        """`caches` are the drafter's own."""
        self.pacing = Pacing(limits.drafts, fixed)
        self._plan = plan
        self._drafter = drafter
        self.caches = caches
        self._limits = limits
        self._device = execution.device
        zeros = partial(torch.zeros, dtype=torch.int32, device=self._device)
        self.draws = zeros(limits.decode_rows)  # The target's, for each row.
        # For each sequence: its newest token, the drafts for what follows, and how many drafts the step accepted.
        self.drawn = zeros(limits.sequences + 1, limits.drafts + 2)
        self._features = zeros(limits.decode_rows, plan.feature_size, dtype=execution.dtype)
        self._sizes = [*(1 << power for power in range((limits.sequences - 1).bit_length())), limits.sequences]
        self._graphs: Graphs | None = None

    def capture_graphs(self, most_pages: int) -> None:
        rows = self._limits.sequences * self._plan.block
        self._graphs = Graphs(self._device, self._empty_rounds(), rows * most_pages * len(self.caches.kinds))

    def rehearse(self) -> None:
        """Run on padding every round that has a graph, so that their memory can be measured."""
        for tables, run in self._empty_rounds().values():
            run(upload(tables, self._device))

    def drop_graphs(self) -> None:
        self._graphs = None

    def observe(self, rows: Pass, step: StepState) -> Tensor | None:
        return self._drafter.observe(rows, step._replace(caches=self.caches.by_module))

    def keep(self, features: Tensor | None) -> None:
        """Those of the rows that are about to draw."""
        if features is not None:
            self._features[: len(features)] = features

    def launch(self, drawing: Listed[tuple[Sequence, Chunk]]) -> int:
        """Call when the step before was read and `draws` is launched. Returns how many drafts each sequence gets."""
        count = self.pacing.choose(len(drawing), self._limits.drafts_for(len(drawing)))
        firsts = []
        if self._runs_drafter(count):
            firsts = [_first_draw(sequence, chunk) for sequence, chunk in drawing]
        if self._graphs:
            size = next(size for size in self._sizes if size >= len(drawing))
            self._graphs.replay((size, count), self._tables(drawing, firsts, size, count))
        else:
            self._round(firsts, count, upload(self._tables(drawing, firsts, len(drawing), count), self._device))
        return count

    def _empty_rounds(self) -> dict[tuple[int, int], tuple[Tables, Callable[[dict[str, Tensor]], None]]]:
        """By sequences and drafts, the largest first."""
        return {
            (size, count): (self._tables([], [], size, count), partial(self._round, [], count))
            for smaller, size in reversed(list(zip([0, *self._sizes], self._sizes, strict=False)))
            for count in reversed(range(self._limits.drafts_for(smaller + 1) + 1))
        }

    def _runs_drafter(self, count: int) -> bool:
        return count > 0 or self._plan.redoes_last_row

    def _tables(
        self, drawing: Listed[tuple[Sequence, Chunk]], firsts: list[Chunk], size: int, count: int
    ) -> dict[str, np.ndarray]:
        most = self._limits.drafts
        drafts = np.full((size, most), NO_DRAFT, np.int32)
        first_rows = np.zeros(size, np.int32)
        row = 0
        for index, (sequence, chunk) in enumerate(drawing):
            if chunk.drafts:
                drafts[index, : chunk.drafts] = sequence.drafts[: chunk.drafts]
            first_rows[index] = row
            row += 1 + chunk.drafts
        rows = np.minimum(first_rows[:, None] + np.arange(most), len(self.draws) - 1)
        tables = {"drafts": drafts, "rows": rows, "first_rows": first_rows}
        if not self._runs_drafter(count):
            return tables
        pairs = [(sequence, first.start) for (sequence, _), first in zip(drawing, firsts, strict=True)]
        tables["room"] = padded_table(np.array([each.limit - 1 - start for each, start in pairs], np.int32), size, 0)
        if count:
            draws = [Row(each.request.sampling, max(start + 2 - each.prompt_length, 0)) for each, start in pairs]
            tables["rules"] = table_of(draws + [Row(Sampling())] * (size - len(draws)), vocab_size=0)
        block = self._plan.block
        return tables | self.caches.tables(_repeated(firsts, block), Room(size * block, size * block))

    def _round(self, firsts: list[Chunk], count: int, inputs: dict[str, Tensor]) -> None:
        size = len(inputs["first_rows"])
        right = self.draws[inputs["rows"]] == inputs["drafts"]
        accepted = right.cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        rows = inputs["first_rows"] + accepted
        tokens = self.draws.index_select(0, rows)
        self.drawn[:size, 0] = tokens
        self.drawn[:size, -1] = accepted
        if self._runs_drafter(count):
            block = self._plan.block
            step = self.caches.step(_repeated(firsts, block), inputs)
            start = _Round(tokens.clamp(min=0), self._features.index_select(0, rows), accepted, step, inputs, block)
            if drafts := self._drafter.draft(start, count):
                self.drawn[:size, 1 : 1 + count] = torch.stack(drafts, 1)


@dataclass(slots=True)
class _Round:
    tokens: Tensor
    features: Tensor
    accepted: Tensor
    unshifted: StepState  # At each sequence's first drawing row.
    inputs: dict[str, Tensor]
    block: int

    def step(self, offset: int, both_ways: bool = False) -> StepState:
        # Rows past a sequence's end all go to its last position. Their drafts are never verified.
        room = self.inputs["room"]
        if self.block == 1:
            return shifted(self.unshifted, Shift(torch.minimum(self.accepted + offset, room)))
        offsets = torch.arange(offset, offset + self.block, dtype=torch.int32, device=room.device)
        ahead = torch.minimum(self.accepted[:, None] + offsets, room[:, None])
        beyond = (ahead[:, -1:] - ahead).flatten() if both_ways else None
        return shifted(self.unshifted, Shift(ahead.flatten(), beyond=beyond))

    def draw(self, logits: Tensor, index: int) -> Tensor:
        table = self.inputs["rules"].clone()
        table[:, Column.DRAW] += self.accepted + index
        out = torch.empty_like(self.tokens)
        ops_for(logits).draw(logits, Rules(table, table), out)
        return out.clamp_(min=0)


def _first_draw(sequence: Sequence, chunk: Chunk) -> Chunk:
    """The chunk's first row that draws, at its true position."""
    position = chunk.start + (chunk.length - 1 if chunk.awaited_row is None else sequence.accepted)
    return Chunk(position, 1, chunk.places)


def _repeated(chunks: list[Chunk], times: int) -> list[Chunk]:
    return chunks if times == 1 else [chunk for chunk in chunks for _ in range(times)]
