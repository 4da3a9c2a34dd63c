"""Turns a step plan into tensors and runs the decoder on them, without ever waiting for the device."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8.ops.attention.batch import upload
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.schedule.packing import Packing, graph_sizes, pack
from fp8_server.engine.schedule.plan import StepPlan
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
        self._graph_sizes: Sequence[int] = ()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._graph_inputs: Tensor | None = None

    def capture_graphs(self, max_total_tokens: int) -> None:
        """Record a decode step for a ladder of batch sizes."""
        device = self.decoder.device
        most = len(self.drawn) - 1
        self._graph_sizes = graph_sizes(most)
        room = sum(table.size + 4 for table in self._tables(Packing((), [], most, True, [], [])).values())
        room += most * (max_total_tokens // PAGE_SIZE + 1) * len(self.caches.kinds)
        self._graph_inputs = torch.empty(room, dtype=torch.int32, device=device)
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._graph_sizes):  # Largest first, so that the others fit in its memory.
            empty = Packing((), [], size, True, [], [])
            inputs = upload(self._tables(empty), device, self._graph_inputs)
            self._forward(empty, inputs)  # Compiling is not allowed during capture.
            graph = torch.cuda.CUDAGraph()
            # NCCL has a thread of its own.
            with torch.cuda.graph(graph, pool, _capture_stream(device), capture_error_mode="thread_local"):
                self._graphs[size] = graph, self._forward(empty, inputs)

    def run(self, plan: StepPlan) -> Hidden:
        if self._announce:
            self._announce(plan)
        device = self.decoder.device
        packing = pack(plan, self._graph_sizes, self.caches.takes_tokens_apart)
        tables = self._tables(packing)
        wanted = packing.drawing + packing.scoring
        if packing.replayed:
            upload(tables, device, self._graph_inputs)
            graph, hidden = self._graphs[packing.decode_rows]
            graph.replay()
            if packing.scoring or len(packing.drawing) < len(packing.chunks):
                hidden = hidden[upload({"wanted": np.array(wanted)}, device)["wanted"]]
        else:
            hidden = self._forward(packing, upload({"wanted": np.array(wanted), **tables}, device))
        return Hidden(hidden[: len(packing.drawing)], hidden[len(packing.drawing) : len(wanted)])

    def _tables(self, packing: Packing) -> dict[str, np.ndarray]:
        rows = packing.decode_rows + sum(chunk.length for chunk in packing.chunks if chunk.length > 1)
        known = np.zeros(rows, np.int32)
        drawn_rows = np.full(rows, len(self.drawn) - 1, np.int32)
        for row, chunk in zip(packing.first_rows, packing.chunks, strict=True):
            if chunk.awaited_row is not None:
                drawn_rows[row] = chunk.awaited_row
            elif chunk.tokens:
                known[row : row + chunk.length] = chunk.tokens
        return {"known": known, "drawn_rows": drawn_rows, **self.caches.tables(packing.chunks, packing.decode_rows)}

    def _forward(self, packing: Packing, inputs: dict[str, Tensor]) -> Tensor:
        # One of the two is 0. A failed draw is negative, and becomes a harmless 0.
        token_ids = torch.maximum(inputs["known"], self.drawn.index_select(0, inputs["drawn_rows"]))
        return self.decoder.forward(token_ids, self.caches.step(packing.chunks, inputs), inputs.get("wanted"))
