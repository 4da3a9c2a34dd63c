"""What the scheduler tells the runner, and the first rank the others."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self


class Chunk(NamedTuple):
    """The tokens of one sequence that a step runs."""

    start: int
    length: int
    places: tuple["array[int]", ...]  # For each kind of state, where this sequence's lies.
    draws: bool = False  # Whether it reaches the sequence's end, and so yields a token.
    scored: range = range(0)  # Its positions that score the prompt.
    tokens: "array[int] | None" = None  # Only the first rank knows them,
    awaited_row: int | None = None  # and it may know only the row in which the step before draws the token.


@dataclass(frozen=True, slots=True)
class StepPlan:
    chunks: tuple[Chunk, ...]  # Those of one token first.

    def to_numbers(self) -> "array[int]":
        """For the other ranks, without the tokens. Nothing that could hold code crosses the network."""
        numbers = array("i", [len(self.chunks)])
        for chunk in self.chunks:
            scored = chunk.scored
            numbers.extend((chunk.start, chunk.length, chunk.draws, scored.start, scored.stop, len(chunk.places)))
            for places in chunk.places:
                numbers.append(len(places))
                numbers.extend(places)
        return numbers

    @classmethod
    def from_numbers(cls, numbers: "array[int]") -> Self:
        stream = iter(numbers)
        return cls(tuple(_read_chunk(stream) for _ in range(next(stream))))


def _read_chunk(stream: Iterator[int]) -> Chunk:
    start, length, draws, first_scored, scored_end, kinds = islice(stream, 6)
    places = tuple(array("i", islice(stream, next(stream))) for _ in range(kinds))
    return Chunk(start, length, places, bool(draws), range(first_scored, scored_end))
