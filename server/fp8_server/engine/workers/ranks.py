"""The processes that share one model. The first schedules and samples, and tells the others each forward pass."""

import hashlib
import logging
import os
import threading
from array import array
from collections.abc import Mapping
from collections.abc import Sequence as Many
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8.ops.attention.batch import Span
from fp8_server.engine.options import Rendezvous
from fp8_server.model.collectives import Ranks
from fp8_server.model.placement import resolve_device

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
# A closed connection is noticed at once. This is for a machine that vanishes.
SILENCE_LIMIT = timedelta(seconds=60)
# Ranks may load and compile at different speeds. Waiting for a request has no limit.
PATIENCE, FOREVER = timedelta(minutes=30), timedelta(days=3650)


class Pass(NamedTuple):
    """One run of the decoder, without its tokens."""

    spans: Many[Span]
    decode_rows: int
    wanted: list[int] | None  # The rows whose hidden states are needed. None replays a graph, which gives all.


def device_of(name: str, place: Rendezvous) -> torch.device:
    """A GPU for each rank, unless `name` picks one for all."""
    device = resolve_device(name)
    if device.type != "cuda" or ":" in name:
        return device
    if place.local_size > (count := torch.cuda.device_count()):
        raise ValueError(f"{place.local_size} ranks need as many GPUs, but torch sees {count}. Lower --num-shard.")
    return torch.device("cuda", place.local_rank)


class World:
    """Joins the other ranks. If one of them dies, this process exits: a collective on a GPU would wait for ever."""

    def __init__(self, place: Rendezvous, device: torch.device, shares_gpu: bool, facts: Mapping[str, object]) -> None:
        """`facts` are those on which all ranks must agree."""
        dist.init_process_group("gloo", place.address, PATIENCE, place.size, place.rank)
        self._orders = dist.new_group(timeout=FOREVER)
        self._leaving = threading.Event()
        self._last_pass = torch.cuda.Event() if device.type == "cuda" else None
        beats = dist.new_group(timeout=SILENCE_LIMIT)
        self._heart = threading.Thread(target=self._beat, args=(beats, device), daemon=True)
        self.rank = place.rank
        self._heart.start()
        # NCCL needs a GPU for each rank. gloo takes any tensors, through the host, so its steps cannot be graphs.
        self.ranks_per_device = place.local_size if shares_gpu else 1
        self.can_be_recorded = device.type == "cuda" and self.ranks_per_device == 1
        self._require_agreement({**facts, "--device": (device.type, self.can_be_recorded)})
        self.ranks = Ranks(dist.new_group(timeout=PATIENCE, backend="nccl" if self.can_be_recorded else "gloo"))
        # NCCL takes its memory on first use, which must come before the cache is sized.
        trial = torch.zeros(2**22 if self.can_be_recorded else 1, device=device)
        self.ranks.from_first(self.ranks.add_up(trial))
        trial[0].item()  # Waits for the device.
        if device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // place.local_size, 1))

    def least(self, number: int) -> int:
        tensor = torch.tensor([number])
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._orders)
        return int(tensor)

    def announce(self, work: Pass | None) -> None:
        """From the first rank. None lets the others go. Numbers are sent, and nothing that could hold code."""
        numbers = array("i")
        if work is None:
            self._stop_beating()
        else:
            numbers.extend((work.decode_rows, len(work.spans), -1 if work.wanted is None else len(work.wanted)))
            numbers.extend(work.wanted or ())
            for span in work.spans:
                numbers.extend((span.start, span.length, len(span.pages)))
                numbers.extend(span.pages)
        dist.broadcast(torch.tensor([len(numbers)]), 0, self._orders)
        if numbers:
            dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._orders)

    def next_pass(self) -> Pass | None:
        if self._last_pass is not None:
            self._last_pass.record()
        length = torch.tensor([0])
        dist.broadcast(length, 0, self._orders)
        if not length:
            self._stop_beating()
            return None
        numbers = array("i", bytes(4 * int(length)))
        dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._orders)
        decode_rows, span_count, wanted_count = numbers[:3]
        spans, at = [], 3 + max(wanted_count, 0)
        wanted = None if wanted_count < 0 else numbers[3:at].tolist()
        for _ in range(span_count):
            start, tokens, pages = numbers[at : at + 3]
            spans.append(Span(start, tokens, numbers[at + 3 : (at := at + 3 + pages)]))
        return Pass(spans, decode_rows, wanted)

    def _require_agreement(self, facts: Mapping[str, object]) -> None:
        digests = [int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7]) for fact in facts.values()]
        extremes = torch.tensor([digests, [-digest for digest in digests]])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._orders)
        if differing := [name for name, spread in zip(facts, extremes.sum(0), strict=True) if spread]:
            self._stop_beating()
            raise ValueError(
                f"The ranks differ in {', '.join(differing)}. Give every machine the same checkpoint, flags and "
                "environment."
            )

    def _stop_beating(self) -> None:
        self._leaving.set()
        self._heart.join()

    def _beat(self, group: dist.ProcessGroup, device: torch.device) -> None:
        # The wish to leave travels with the beat, so that all stop listening before any has gone.
        leaving = torch.tensor([0])
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Or this thread would make a context on the first GPU.
        try:
            while not leaving:
                leaving += self._leaving.wait(HEARTBEAT_SECONDS)
                dist.all_reduce(leaving, group=group)
                if self._last_pass is not None:
                    self._last_pass.query()  # Raises after a fault on the GPU, which a follower never waits for.
        except RuntimeError as error:
            logger.error("Rank %d lost contact with another rank or its GPU, and stops: %.200s", self.rank, error)
            os._exit(1)
