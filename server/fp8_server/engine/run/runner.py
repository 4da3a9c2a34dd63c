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
from fp8.ops.attention.shift import Shift
from fp8.ops.lora.operands import NO_ADAPTER, lora_tiles
from fp8_server.engine.run.graphs import Graphs
from fp8_server.engine.run.speculation.speculator import Speculator
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.packing import Packing, graph_rooms, pack
from fp8_server.engine.schedule.plan import Chunk, StepPlan
from fp8_server.model.blocks.adapters import AdapterTiles
from fp8_server.model.caches import Caches, shifted
from fp8_server.model.decoder import Decoder
from fp8_server.model.drafters.base import Pass

Announce = Callable[[StepPlan], None]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Kernels launch on the current GPU. A caller's own choice of GPU is put back afterwards."""
    with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


class Hidden(NamedTuple):
    """Final hidden states, each in the order of the chunks. They are valid until the next step is launched."""

    drawing: Tensor
    scoring: Tensor
    features: Tensor | None  # What a drafter keeps of each drawing row.


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        caches: Caches,
        limits: StepLimits,
        announce: Announce | None = None,
        speculator: Speculator | None = None,
        taps: Sequence[int] = (),
    ) -> None:
        """`announce` tells the other ranks of each plan. Those verify drafts too, but have no `speculator`."""
        self.decoder = decoder
        self.caches = caches
        self.speculator = speculator
        self._limits = limits
        self._announce = announce
        self._taps = taps  # On every rank, as they decide on how many rows the last layer runs.
        # A step's draws go here and the next step reads here. The extra last row stays 0, for known tokens.
        self.drawn = torch.zeros(limits.sequences + 1, 1, dtype=torch.int32, device=decoder.device)
        if speculator:
            self.drawn = speculator.drawn
        self._rooms: Sequence[Room] = ()
        self._graphs: Graphs | None = None

    def capture_graphs(self, max_total_tokens: int) -> None:
        """Record a step for a ladder of sizes, with and without prompts, and with and without adapters."""
        self._rooms = graph_rooms(self._limits)
        forward = functools.partial(self._forward, ())
        # Largest first, so that the others fit in its memory.
        steps = {
            (room, adapted): (self._tables((), Packing(room, True, [], [], []), adapted), forward)
            for room in reversed(self._rooms)
            for adapted in ((True, False) if self.decoder.adapters else (False,))
        }
        pages = max_total_tokens // PAGE_SIZE + 1
        spare = self._limits.decode_rows * pages * len(self.caches.kinds)
        across_ranks = self.decoder.execution.collectives is not None
        self._graphs = Graphs(self.decoder.device, steps, spare, across_ranks)
        if self.speculator:
            self.speculator.capture_graphs(pages)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    def drop_graphs(self) -> None:
        self._graphs = None
        if self.speculator:
            self.speculator.drop_graphs()

    def run(self, plan: StepPlan) -> Hidden:
        if self._announce:
            self._announce(plan)
        if self._limits.drafts:
            plan = plan.unrolled()
        device = self.decoder.device
        packing = pack(plan, self._rooms, self._limits)
        adapted = bool(self.decoder.adapters) and any(chunk.adapter != NO_ADAPTER for chunk in plan.chunks)
        tables = self._tables(plan.chunks, packing, adapted)
        wanted = packing.drawing + packing.scoring
        if packing.replayed and self._graphs:
            hidden, features = self._graphs.replay((packing.room, adapted), tables)
            if "wanted" not in tables and (packing.scoring or len(packing.drawing) < len(plan.chunks)):
                rows = upload({"wanted": np.array(wanted)}, device)["wanted"]
                hidden, features = hidden[rows], None if features is None else features[rows]
        else:
            hidden, features = self._forward(plan.chunks, upload(tables, device))
        drawing = len(packing.drawing)
        return Hidden(hidden[:drawing], hidden[drawing : len(wanted)], None if features is None else features[:drawing])

    def _tables(self, chunks: Sequence[Chunk], packing: Packing, adapted: bool = False) -> dict[str, np.ndarray]:
        room = packing.room
        width = self.drawn.shape[1]
        known = np.zeros(room.rows, np.int32)
        awaited = np.full(room.rows, self.drawn.numel() - 1, np.int32)
        for row, chunk in zip(packing.first_rows, chunks, strict=True):
            if chunk.awaited_row is not None:
                awaited[row] = chunk.awaited_row * width + chunk.depth
            elif chunk.tokens:
                known[row : row + chunk.length] = chunk.tokens
        tables = {"known": known, "awaited": awaited}
        if room.longer_spans or not packing.replayed:  # In decoding nearly all rows are wanted, so all are computed.
            wanted = np.array(packing.drawing + packing.scoring, np.int32)
            tables["wanted"] = padded_table(wanted, room.decode_rows if packing.replayed else 0, 0)
        if self._limits.drafts:
            tables["accepted"] = awaited[: room.decode_rows] // width * width + width - 1
            depths = np.array([chunk.depth for chunk in chunks if chunk.length == 1], np.int32)
            tables["depths"] = padded_table(depths, room.decode_rows, 0)
            following = tables["following"] = np.full(room.rows, -1, np.int32)
            for row, chunk in zip(packing.first_rows, chunks, strict=True):
                if not chunk.draws:
                    following[row + chunk.length - 1] = chunk.following
        if adapted and (adapters := self.decoder.adapters):
            slots = np.repeat([chunk.adapter for chunk in chunks], np.array([chunk.length for chunk in chunks], int))
            slots = padded_table(slots.astype(np.int32), room.rows, NO_ADAPTER)
            tables["adapters"] = lora_tiles(slots, adapters.count)
            if "wanted" in tables:
                tables["wanted_adapters"] = lora_tiles(slots[tables["wanted"]], adapters.count)
        return tables | self.caches.tables(chunks, room)

    def _forward(self, chunks: Sequence[Chunk], inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        drawn = self.drawn.view(-1)
        step = self.caches.step(chunks, inputs)
        if self._limits.drafts and len(inputs["accepted"]):
            accepted = drawn.index_select(0, inputs["accepted"])
            if collectives := self.decoder.execution.collectives:
                collectives.from_first(accepted)
            step = shifted(step, Shift(accepted, inputs["depths"]))
        # One of the two is 0. A failed draw is negative, and becomes a harmless 0.
        token_ids = torch.maximum(inputs["known"], drawn.index_select(0, inputs["awaited"]))
        wanted = inputs.get("wanted")
        tiles = AdapterTiles(inputs.get("adapters"), inputs.get("wanted_adapters"))
        hidden, taps = self.decoder.forward_with_taps(token_ids, step, wanted, tiles, self._taps)
        if self.speculator is None:
            return hidden, None
        features = self.speculator.observe(Pass(token_ids, inputs["following"], taps), step)
        return hidden, features if features is None or wanted is None else features[wanted]
