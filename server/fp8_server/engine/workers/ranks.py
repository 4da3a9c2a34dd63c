"""The processes that share one model. The first schedules and samples, and tells the others each step's plan."""

import hashlib
import logging
import os
import threading
from array import array
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from fp8_server.engine.options import Rendezvous
from fp8_server.engine.orders import Order, order_from_json, order_to_json
from fp8_server.engine.schedule.plan import StepPlan
from fp8_server.model.blocks.collectives import Collectives
from fp8_server.model.placement import resolve_device

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
# A closed connection is noticed at once. This is for a machine that vanishes.
SILENCE_LIMIT = timedelta(seconds=60)
# Ranks may load and compile at different speeds. Waiting for a request has no limit.
PATIENCE = timedelta(minutes=30)
FOREVER = timedelta(days=3650)
_WORD_BYTES = 4096


def device_of(name: str, place: Rendezvous) -> torch.device:
    """A GPU for each rank, unless `name` picks one for all."""
    device = resolve_device(name)
    if device.type != "cuda" or ":" in name:
        return device
    if place.local_size > (count := torch.cuda.device_count()):
        raise ValueError(f"{place.local_size} ranks need as many GPUs, but torch sees {count}. Lower --num-shard.")
    return torch.device("cuda", place.local_rank)


class RankGroup:
    """Joins the other ranks. If one of them dies, this process exits: a collective on a GPU would wait for ever."""

    def __init__(self, place: Rendezvous, device: torch.device, shares_gpu: bool, facts: Mapping[str, object]) -> None:
        """`facts` are those on which all ranks must agree."""
        dist.init_process_group("gloo", place.address, PATIENCE, place.size, place.rank)
        self._orders = dist.new_group(timeout=FOREVER)
        self._leaving = threading.Event()
        self._last_step = torch.cuda.Event() if device.type == "cuda" else None
        beats = dist.new_group(timeout=SILENCE_LIMIT)
        self._heart = threading.Thread(target=self._beat, args=(beats, device), daemon=True)
        self.rank = place.rank
        self._heart.start()
        # NCCL needs a GPU for each rank. gloo takes any tensors, through the host, so its steps cannot be graphs.
        self.ranks_per_device = place.local_size if shares_gpu else 1
        self.can_be_recorded = device.type == "cuda" and self.ranks_per_device == 1
        self._require_agreement({**facts, "--device": (device.type, self.can_be_recorded)})
        self.collectives = Collectives(
            dist.new_group(timeout=PATIENCE, backend="nccl" if self.can_be_recorded else "gloo")
        )
        # NCCL takes its memory on first use, which must come before the cache is sized.
        trial = torch.zeros(2**22 if self.can_be_recorded else 1, device=device)
        self.collectives.from_first(self.collectives.add_up(trial))
        trial[0].item()  # Waits for the device.
        if device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // place.local_size, 1))

    def least(self, number: int) -> int:
        tensor = torch.tensor([number])
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._orders)
        return int(tensor)

    def announce(self, plan: StepPlan) -> None:
        """From the first rank."""
        numbers = plan.to_numbers()
        dist.broadcast(torch.tensor([len(numbers)]), 0, self._orders)
        dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._orders)

    def tell(self, order: Order) -> None:
        """From the first rank. A negative length sets it apart from a plan."""
        text = bytearray(order_to_json(order), "ascii")
        dist.broadcast(torch.tensor([-len(text)]), 0, self._orders)
        dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0, self._orders)

    def gather(self, word: str) -> list[str]:
        """Every rank's, cut short if it is long."""
        words = torch.zeros(self._orders.size(), _WORD_BYTES, dtype=torch.uint8)
        own = word.encode(errors="replace")[:_WORD_BYTES]
        words[self.rank, : len(own)] = torch.tensor(list(own), dtype=torch.uint8)
        dist.all_reduce(words, group=self._orders)
        return [bytes(each).rstrip(b"\0").decode(errors="ignore") for each in words.tolist()]

    def dismiss(self) -> None:
        """From the first rank: let the others go."""
        self._stop_beating()
        dist.broadcast(torch.tensor([0]), 0, self._orders)

    def next_plan(self) -> StepPlan | Order | None:
        if self._last_step is not None:
            self._last_step.record()
        length = torch.tensor([0])
        dist.broadcast(length, 0, self._orders)
        if not length:
            self._stop_beating()
            return None
        if length < 0:
            text = bytearray(-int(length))
            dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0, self._orders)
            return order_from_json(text)
        numbers = array("i", bytes(4 * int(length)))
        dist.broadcast(torch.frombuffer(numbers, dtype=torch.int32), 0, self._orders)
        return StepPlan.from_numbers(numbers)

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
                if self._last_step is not None:
                    self._last_step.query()  # Raises after a fault on the GPU, which a follower never waits for.
        except RuntimeError as error:
            logger.error("Rank %d lost contact with another rank or its GPU, and stops: %.200s", self.rank, error)
            os._exit(1)
