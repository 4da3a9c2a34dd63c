"""What one step may hold."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepLimits:
    sequences: int
    prefill_tokens: int
    context_tokens: int  # Summed over a step's prompt chunks, whose contexts are copied out of the cache.
