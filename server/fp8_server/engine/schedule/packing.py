"""Lays a step's tokens out as rows, so that they fit a recorded graph where there is one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fp8.matmul.backends.base import FEW_ROWS
from fp8.ops.attention.batch import CONTEXT_MULTIPLE, Room
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.plan import StepPlan

# Rows of the graphs that hold prompts. A larger step takes the GPU longer than Python needs to launch its kernels.
MIXED_ROWS = (*range(64, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256))
# Those graphs keep a buffer for their prompts' contexts.
MOST_GRAPH_CONTEXT = 65536


class Packing(NamedTuple):
    room: Room
    replayed: bool  # Whether the graph for `room` runs it.
    first_rows: list[int]
    drawing: list[int]  # The rows whose logits are wanted, each in the order of the plan's chunks.
    scoring: list[int]


def graph_rooms(limits: StepLimits) -> list[Room]:
    """Those for decoding alone, and then those with prompts. Both are in rising order."""
    steps = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, limits.decode_rows, 32)]
    decoding = _ladder(
        [rows for rows in steps if rows <= FEW_ROWS or limits.padded_rows(rows) == rows], limits.decode_rows
    )
    most_rows = limits.padded_rows(limits.decode_rows + limits.prefill_tokens)
    mixed = _ladder(MIXED_ROWS, min(max(most_rows, MIXED_ROWS[0]), MIXED_ROWS[-1]))
    context = min(limits.context_tokens // CONTEXT_MULTIPLE * CONTEXT_MULTIPLE, MOST_GRAPH_CONTEXT)
    return [
        *(Room(rows, rows) for rows in decoding),
        *(Room(rows, min(limits.decode_rows, rows - 1), 4 + rows // 128, context) for rows in mixed),
    ]


def pack(plan: StepPlan, rooms: Sequence[Room], limits: StepLimits) -> Packing:
    """`plan` is `unrolled`. `rooms` are those of the graphs, if there are any."""
    lengths = [chunk.length for chunk in plan.chunks]
    first_rows = [0, *accumulate(lengths[:-1])]
    placed = list(zip(first_rows, plan.chunks, strict=True))
    drawing = [row + chunk.length - 1 for row, chunk in placed if chunk.draws]
    scoring = [row + position - chunk.start for row, chunk in placed for position in chunk.scored]
    needed = Room.fitting(lengths)
    ends = [chunk.start + chunk.length for chunk in plan.chunks[needed.decode_rows :]]
    context = sum(end + -end % CONTEXT_MULTIPLE for end in ends)
    for room in rooms:
        # A graph gives as many results as it has decode rows.
        fits = room.rows >= needed.rows and room.decode_rows >= max(needed.decode_rows, len(drawing) + len(scoring))
        if fits and room.longer_spans >= len(ends) and room.context_tokens >= context:
            return Packing(room, True, first_rows, drawing, scoring)
    if rooms:
        # No fewer rows than a graph with prompts, for which the kernels are compiled already.
        needed = needed._replace(rows=max(limits.padded_rows(needed.rows), MIXED_ROWS[0]))
    return Packing(needed, False, first_rows, drawing, scoring)


def _ladder(steps: Sequence[int], top: int) -> list[int]:
    return [*(step for step in steps if step < top), top]
