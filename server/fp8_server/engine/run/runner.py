"""Turns a step plan into tensors and runs the decoder on them, without ever waiting for the device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import Room, padded_table, upload
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.packing import Packing, graph_rooms, pack
from fp8_server.engine.schedule.plan import Chunk, StepPlan
from fp8_server.model.caches import Caches
from fp8_server.model.decoder import Decoder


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
    def __init__(
        self, decoder: Decoder, caches: Caches, max_sequences: int, announce: Callable[[StepPlan], None] | None = None
    ) -> None:
        """`announce` tells the other ranks of each plan."""
        self.decoder = decoder
        self.caches = caches
        self._announce = announce
        # The sampler writes here and the next step reads here. The extra last entry stays 0, for known tokens.
        self.drawn = torch.zeros(max_sequences + 1, dtype=torch.int32, device=decoder.device)
        self._rooms: Sequence[Room] = ()
        self._graphs: dict[Room, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._graph_inputs: Tensor | None = None

    def capture_graphs(self, limits: StepLimits, max_total_tokens: int) -> None:
        """Record a step for a ladder of sizes, with and without prompts."""
        device = self.decoder.device
        self._rooms = graph_rooms(limits)
        empty = {room: self._tables((), Packing(room, True, [], [], [])) for room in self._rooms}
        size = max(sum(table.size + 4 for table in tables.values()) for tables in empty.values())
        size += limits.sequences * (max_total_tokens // PAGE_SIZE + 1) * len(self.caches.kinds)
        self._graph_inputs = torch.empty(size, dtype=torch.int32, device=device)
        pool = torch.cuda.graph_pool_handle()
        for room in reversed(self._rooms):  # Largest first, so that the others fit in its memory.
            inputs = upload(empty[room], device, self._graph_inputs)
            self._forward((), inputs)  # Compiling is not allowed during capture.
            graph = torch.cuda.CUDAGraph()
            # NCCL has a thread of its own.
            with torch.cuda.graph(graph, pool, _capture_stream(device), capture_error_mode="thread_local"):
                self._graphs[room] = graph, self._forward((), inputs)

    def run(self, plan: StepPlan) -> Hidden:
        if self._announce:
            self._announce(plan)
        device = self.decoder.device
        packing = pack(plan, self._rooms)
        tables = self._tables(plan.chunks, packing)
        wanted = packing.drawing + packing.scoring
        if packing.replayed:
            upload(tables, device, self._graph_inputs)
            graph, hidden = self._graphs[packing.room]
            graph.replay()
            if "wanted" not in tables and (packing.scoring or len(packing.drawing) < len(plan.chunks)):
                hidden = hidden[upload({"wanted": np.array(wanted)}, device)["wanted"]]
        else:
            hidden = self._forward(plan.chunks, upload(tables, device))
        return Hidden(hidden[: len(packing.drawing)], hidden[len(packing.drawing) : len(wanted)])

    def _tables(self, chunks: Sequence[Chunk], packing: Packing) -> dict[str, np.ndarray]:
        room = packing.room
        known = np.zeros(room.rows, np.int32)
        drawn_rows = np.full(room.rows, len(self.drawn) - 1, np.int32)
        for row, chunk in zip(packing.first_rows, chunks, strict=True):
            if chunk.awaited_row is not None:
                drawn_rows[row] = chunk.awaited_row
            elif chunk.tokens:
                known[row : row + chunk.length] = chunk.tokens
        tables = {"known": known, "drawn_rows": drawn_rows}
        if room.longer_spans or not packing.replayed:  # In decoding nearly all rows are wanted, so all are computed.
            wanted = np.array(packing.drawing + packing.scoring, np.int32)
            tables["wanted"] = padded_table(wanted, room.decode_rows if packing.replayed else 0, 0)
        return tables | self.caches.tables(chunks, room)

    def _forward(self, chunks: Sequence[Chunk], inputs: dict[str, Tensor]) -> Tensor:
        # One of the two is 0. A failed draw is negative, and becomes a harmless 0.
        token_ids = torch.maximum(inputs["known"], self.drawn.index_select(0, inputs["drawn_rows"]))
        return self.decoder.forward(token_ids, self.caches.step(chunks, inputs), inputs.get("wanted"))
