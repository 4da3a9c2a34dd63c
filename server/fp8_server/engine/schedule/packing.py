"""Lays a step's tokens out as rows, so that they fit a recorded graph where that pays."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8_server.engine.schedule.plan import Chunk, StepPlan

# Block-scaled products would otherwise pad their input to this, with a copy in every layer.
ROW_MULTIPLE = 4
# Launching a step's kernels one by one takes as long as decode attention over about this many cached tokens.
MOST_REREAD_TOKENS = 2**19


class Packing(NamedTuple):
    """Rows are ordered: chunks of one token, padding up to `decode_rows`, longer chunks."""

    chunks: Sequence[Chunk]
    first_rows: list[int]
    decode_rows: int
    replayed: bool  # Whether the graph for `decode_rows` runs it.
    drawing: list[int]  # The rows whose logits are wanted, each in the order of the plan's chunks.
    scoring: list[int]


def graph_sizes(most_rows: int) -> list[int]:
    ladder = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, most_rows, 32))
    return [*(size for size in ladder if size < most_rows), most_rows]


def pack(plan: StepPlan, sizes: Sequence[int], take_apart: bool = True) -> Packing:
    """`sizes` are those of the decode graphs, if there are any. `take_apart` lets short chunks join them."""
    chunks: Sequence[Chunk] = plan.chunks
    if sizes and take_apart and _pays_to_replay(chunks, sizes[-1]):
        chunks = [single for chunk in chunks for single in _token_by_token(chunk)]
    decode_rows = sum(chunk.length == 1 for chunk in chunks)
    replayed = bool(sizes) and decode_rows == len(chunks)
    if replayed:
        decode_rows = sizes[bisect_left(sizes, decode_rows)]
    elif sizes:
        decode_rows += -sum(chunk.length for chunk in chunks) % ROW_MULTIPLE
    first_rows = list(_first_rows(chunks, decode_rows))
    placed = list(zip(first_rows, chunks, strict=True))
    drawing = [row + chunk.length - 1 for row, chunk in placed if chunk.draws]
    scoring = [row + position - chunk.start for row, chunk in placed for position in chunk.scored]
    return Packing(chunks, first_rows, decode_rows, replayed, drawing, scoring)


def _pays_to_replay(chunks: Sequence[Chunk], most_rows: int) -> bool:
    """Whether a step's few prompt tokens should join a decode graph, where each reads its whole context by itself."""
    longer = [chunk for chunk in chunks if chunk.length > 1]
    return (
        bool(longer)
        and not any(chunk.scored for chunk in longer)  # Prompt logprobs stay those of prefill, whatever the length.
        and sum(chunk.length for chunk in chunks) <= most_rows
        and sum(chunk.length * (chunk.start + chunk.length) for chunk in longer) <= MOST_REREAD_TOKENS
    )


def _token_by_token(chunk: Chunk) -> Iterator[Chunk]:
    # Later tokens see earlier ones, since each layer writes all its keys before any attention reads them.
    for offset in range(chunk.length):
        tokens = chunk.tokens and chunk.tokens[offset : offset + 1]
        draws = chunk.draws and offset == chunk.length - 1
        yield chunk._replace(start=chunk.start + offset, length=1, tokens=tokens, draws=draws)


def _first_rows(chunks: Sequence[Chunk], decode_rows: int) -> Iterator[int]:
    row = 0
    for chunk in chunks:
        if chunk.length > 1:
            row = max(row, decode_rows)
        yield row
        row += chunk.length
