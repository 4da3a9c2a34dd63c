"""What the scheduler tells the runner, and the first rank the others."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self


class Chunk(NamedTuple):
    """The tokens of one sequence that a step runs.

    The step before may still be verifying drafts. `start` assumes that it accepts none, and the device adds the rest.
    """

    start: int
    length: int
    places: tuple["array[int]", ...]  # For each kind of state, where this sequence's lies.
    draws: bool = False  # Whether it reaches the sequence's end, and so yields a token.
    scored: range = range(0)  # Its positions that score the prompt.
    tokens: "array[int] | None" = None  # Only the first rank knows them,
    awaited_row: int | None = None  # and it may know only the row in which the step before draws the token.
    following: int = 0  # Unless it draws: the token after it.
    drafts: int = 0  # How many follow its one token. Each of them draws too.
    depth: int = 0  # In an unrolled plan: 1 for the first draft, and so on.
    adapter: int = -1  # Its slot, if it has one.


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]  # Those of one token first.

    def unrolled(self) -> "StepPlan":
        """With a chunk for each draft. A layer writes all keys before it reads any, so they can run side by side."""
        chunks = []
        for chunk in self.chunks:
            chunks.append(chunk)
            for depth in range(1, chunk.drafts + 1):
                chunks.append(chunk._replace(start=chunk.start + depth, drafts=0, depth=depth))
        return StepPlan(tuple(chunks))

    def to_numbers(self) -> "array[int]":
        """For the other ranks, without the tokens. Nothing that could hold code crosses the network."""
        numbers = array("i", [len(self.chunks)])
        for chunk in self.chunks:
            scored = chunk.scored
            numbers.extend((chunk.start, chunk.length, chunk.draws, chunk.drafts, chunk.adapter))
            numbers.extend((scored.start, scored.stop, len(chunk.places)))
            for places in chunk.places:
                numbers.append(len(places))
                numbers.extend(places)
        return numbers

    @classmethod
    def from_numbers(cls, numbers: "array[int]") -> Self:
        stream = iter(numbers)
        return cls(tuple(_read_chunk(stream) for _ in range(next(stream))))


def _read_chunk(stream: Iterator[int]) -> Chunk:
    start, length, draws, drafts, adapter, first_scored, scored_end, kinds = islice(stream, 8)
    places = tuple(array("i", islice(stream, next(stream))) for _ in range(kinds))
    return Chunk(start, length, places, bool(draws), range(first_scored, scored_end), drafts=drafts, adapter=adapter)
