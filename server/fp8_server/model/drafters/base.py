"""What every drafter provides, and what it is given."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fp8_loaders.plan.load_plan import LoadPlan
from fp8_server.model.blocks.state import State, StepState
from fp8_server.model.decoder import Decoder
from fp8_server.model.planning import PlannedModel


class Pass(NamedTuple):
    """The rows that the target has just run: prompts, single tokens and drafts alike."""

    tokens: Tensor
    known_following: Tensor  # At the end of a prompt's chunk, the token after it. Otherwise -1.
    taps: list[Tensor]  # [rows, hidden] for each of the drafter's taps.

    @property
    def following(self) -> Tensor:
        """The token after each row. It is wrong for the row that a round starts from, which that round must redo."""
        return torch.where(self.known_following < 0, self.tokens.roll(-1), self.known_following)


class Round(Protocol):
    """For each sequence, the row that drew its newest token. Only the device knows which row that was."""

    tokens: Tensor  # What the rows drew.
    features: Tensor  # What `observe` returned for them.

    def step(self, offset: int, both_ways: bool = False) -> StepState:
        """For each sequence a row so many positions after that one, or a block of rows that may see `both_ways`."""

    def draw(self, logits: Tensor, index: int) -> Tensor:
        """The draft at `index`, with the temperature and the noise that the target will use there."""


class Drafter(Protocol):
    """Both methods are recorded in graphs, so neither may read a tensor on the host."""

    def observe(self, rows: Pass, step: StepState) -> Tensor | None:
        """Bring its state up to these rows. It may return features [rows, feature_size] for the next round."""

    def draft(self, start: Round, count: int) -> list[Tensor]:
        """int32 [sequences] for each draft."""


class Wanted(NamedTuple):
    target: PlannedModel
    drafts: int
    rounded: bool  # Whether the drafter's 16-bit weights become FP8. The target checks all that they say.


class DrafterPlan(ABC):
    """A drafter before its weights are read. Its state lies in pages, so prefixes and preemption need no more care."""

    kind: str
    weights: LoadPlan | None = None
    taps: tuple[int, ...] = ()  # The layers whose inputs it reads. One past the last means the final norm's output.
    feature_size = 0
    block = 1  # Rows for each sequence in a round's step.
    lookahead = 0  # The largest offset at which a round writes.
    redoes_last_row = False  # Whether `draft` must run even for no drafts.

    @abstractmethod
    def states(self) -> dict[str, State]: ...

    @abstractmethod
    def load(self, target: Decoder, positions: int) -> Drafter:
        """On the first rank, which alone drafts."""

    def summary(self, dtype: torch.dtype) -> dict[str, Any]:
        plan = self.weights
        parts = [part for product in plan.products() for part in product.parts] if plan else []
        return {
            "kind": self.kind,
            "model": plan.checkpoint.name if plan else None,
            "taps": list(self.taps),
            "fp8_layers": [part.module for part in parts if part.scheme],
            "unquantized_layers": [part.module for part in parts if not part.scheme],
            "weight_bytes": plan.nbytes(dtype) if plan else 0,
            "warnings": list(plan.warnings) if plan else [],
        }
