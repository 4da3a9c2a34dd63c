"""Turns a step's chunks into tensors and runs the decoder on them, without ever waiting for the device."""

import functools
from bisect import bisect_left
from collections.abc import Iterator
from collections.abc import Sequence as Many
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch, Span, attention_tables, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE, KvCache
from fp8_server.engine.schedule.sequence import Chunk
from fp8_server.engine.workers.ranks import Pass, World
from fp8_server.model.decoder import Decoder

# Block-scaled products would otherwise pad their input to this, with a copy in every layer.
ROW_MULTIPLE = 4
# Launching a step's kernels one by one takes as long as decode attention over about this many cached tokens.
MOST_REREAD_TOKENS = 2**19


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Kernels launch on the current GPU. A caller's own choice of GPU is put back afterwards."""
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default lies on whichever GPU captured first. One is kept, as cuBLAS holds a workspace for each."""
    return torch.cuda.Stream(device)


class Hidden(NamedTuple):
    """Final hidden states, each in the order of the chunks. They are valid until the next step is launched."""

    drawing: Tensor
    scoring: Tensor


class Runner:
    def __init__(self, decoder: Decoder, caches: list[KvCache], max_sequences: int, world: World | None) -> None:
        self.decoder = decoder
        self.world = world
        self.caches = caches
        # The sampler writes here and the next step reads here. The extra last entry stays 0, for known tokens.
        self.drawn = torch.zeros(max_sequences + 1, dtype=torch.int32, device=decoder.device)
        self._graph_sizes: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._graph_inputs: Tensor | None = None

    def capture_graphs(self, max_total_tokens: int) -> None:
        """Record a decode step for a ladder of batch sizes."""
        most = len(self.drawn) - 1
        self._graph_sizes = [size for size in (1, 2, 4, 8, 16, 24, 32, 48, *range(64, most, 32)) if size < most]
        self._graph_sizes.append(most)
        room = sum(table.size + 4 for table in self._tables([], most).values())
        room += most * (max_total_tokens // PAGE_SIZE + 1)
        self._graph_inputs = torch.empty(room, dtype=torch.int32, device=self.decoder.device)
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(self.decoder.device)
        for size in reversed(self._graph_sizes):  # Largest first, so that the others fit in its memory.
            # An empty table has no address to record.
            tables = self._tables([], size) | {"pages": np.zeros(1)}
            inputs = upload(tables, self.decoder.device, self._graph_inputs)
            self._forward([], inputs)  # Compiling is not allowed during capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                graph, pool, stream, capture_error_mode="thread_local"
            ):  # NCCL has a thread of its own.
                self._graphs[size] = graph, self._forward([], inputs)

    def run(self, chunks: Many[Chunk]) -> Hidden:
        if self._graphs and _pays_to_replay(chunks, self._graph_sizes[-1]):
            chunks = [single for chunk in chunks for single in _token_by_token(chunk)]
        singles = sum(chunk.length == 1 for chunk in chunks)
        replayed = singles == len(chunks) and bool(self._graphs)
        if replayed:
            decode_rows = self._graph_sizes[bisect_left(self._graph_sizes, singles)]
        else:
            decode_rows = singles + (-sum(chunk.length for chunk in chunks) % ROW_MULTIPLE if self._graphs else 0)
        drawing, scoring = _wanted_rows(chunks, decode_rows)
        spans = [Span(chunk.start, chunk.length, chunk.sequence.pages) for chunk in chunks]
        work = Pass(spans, decode_rows, None if replayed else drawing + scoring)
        if self.world:
            self.world.announce(work)
        hidden = self.execute(work, chunks)
        if replayed and (scoring or len(drawing) < singles):
            hidden = hidden[upload({"wanted": np.array(drawing + scoring)}, self.decoder.device)["wanted"]]
        return Hidden(hidden[: len(drawing)], hidden[len(drawing) : len(drawing) + len(scoring)])

    def execute(self, work: Pass, chunks: Many[Chunk] = ()) -> Tensor:
        """Only the first rank knows the `chunks`, and so the tokens."""
        tables, device = self._tables(work.spans, work.decode_rows, chunks), self.decoder.device
        if work.wanted is not None:
            return self._forward(work.spans, upload(tables | {"wanted": np.array(work.wanted)}, device))
        upload(tables, device, self._graph_inputs)
        graph, hidden = self._graphs[work.decode_rows]
        graph.replay()
        return hidden

    def _tables(self, spans: Many[Span], decode_rows: int, chunks: Many[Chunk] = ()) -> dict[str, np.ndarray]:
        attention = attention_tables(spans, decode_rows, self.decoder.config.kv_heads)
        known = np.zeros(len(attention["positions"]), np.int32)
        drawn_rows = np.full(len(known), len(self.drawn) - 1, np.int32)
        for row, (sequence, start, length, _, _) in zip(_first_rows(chunks, decode_rows), chunks, strict=True):
            if sequence.awaited_row is not None:
                drawn_rows[row] = sequence.awaited_row
            else:
                known[row : row + length] = sequence.tokens[start : start + length]
        return {"known": known, "drawn_rows": drawn_rows, **attention}

    def _forward(self, spans: Many[Span], inputs: dict[str, Tensor]) -> Tensor:
        tables = dict(inputs)
        # One of the two is 0. A failed draw is negative, and becomes a harmless 0.
        token_ids = torch.maximum(tables.pop("known"), self.drawn.index_select(0, tables.pop("drawn_rows")))
        wanted = tables.pop("wanted", None)
        return self.decoder.forward(token_ids, AttentionBatch(spans, **tables), self.caches, wanted)


def _pays_to_replay(chunks: Many[Chunk], most_rows: int) -> bool:
    """Whether a step's few prompt tokens should join a decode graph, where each reads its whole context by itself."""
    longer = [chunk for chunk in chunks if chunk.length > 1]
    return (
        bool(longer)
        and not any(chunk.scored for chunk in longer)  # Prompt logprobs stay those of prefill, whatever the length.
        and sum(chunk.length for chunk in chunks) <= most_rows
        and sum(chunk.length * (chunk.start + chunk.length) for chunk in longer) <= MOST_REREAD_TOKENS
    )


def _token_by_token(chunk: Chunk) -> list[Chunk]:
    # Later tokens see earlier ones, since each layer writes all its keys before any attention reads them.
    last = chunk.start + chunk.length - 1
    earlier = [Chunk(chunk.sequence, position, 1, False, range(0)) for position in range(chunk.start, last)]
    return [*earlier, chunk._replace(start=last, length=1)]


def _first_rows(chunks: Many[Chunk], decode_rows: int) -> list[int]:
    rows, row = [], 0
    for chunk in chunks:
        if chunk.length > 1:
            row = max(row, decode_rows)
        rows.append(row)
        row += chunk.length
    return rows


def _wanted_rows(chunks: Many[Chunk], decode_rows: int) -> tuple[list[int], list[int]]:
    placed = list(zip(_first_rows(chunks, decode_rows), chunks, strict=True))
    drawing = [row + chunk.length - 1 for row, chunk in placed if chunk.draws]
    scoring = [row + position - chunk.start for row, chunk in placed for position in chunk.scored]
    return drawing, scoring
