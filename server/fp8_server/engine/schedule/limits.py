"""What one step may hold."""

from dataclasses import dataclass

from fp8.matmul.backends.invariant import tried_rows_for
from fp8.matmul.backends.scaled_mm import BLOCK_SCALED_ROW_MULTIPLE
from fp8_server.engine.schedule.cuts import Cuts

# Beyond a few hundred rows a product's time grows with them, and a draft costs as much as the token that it may save.
MOST_DRAFT_ROWS = 384


@dataclass(frozen=True, slots=True)
class StepLimits:
    sequences: int
    prefill_tokens: int
    context_tokens: int  # Summed over a step's prompt chunks, whose contexts are copied out of the cache.
    drafts: int = 0  # For one sequence.
    lookahead: int = 0  # The positions after a step's last one in which the drafter keeps state of its own.
    cuts: Cuts | None = None  # For batch invariance.

    @property
    def decode_rows(self) -> int:
        return self.sequences + min(self.sequences * self.drafts, MOST_DRAFT_ROWS)

    def padded_rows(self, rows: int) -> int:
        """What products would otherwise pad their input to, with a copy in every layer."""
        return tried_rows_for(rows) if self.cuts else rows + -rows % BLOCK_SCALED_ROW_MULTIPLE

    def drafts_for(self, sequences: int) -> int:
        """The most that each may have."""
        return min(self.drafts, MOST_DRAFT_ROWS // sequences)
