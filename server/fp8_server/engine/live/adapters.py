"""Adapters wait in the host's memory, and take turns in the device's slots."""

from collections.abc import Callable, Collection

from fp8_loaders.updates.adapters import AdapterTargets, LowRank, read_adapter
from fp8_server.engine.messages import Seat
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.orders import LoadAdapter
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.adapters import AdapterSlots, is_adaptable
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.weights import LinearGroup
from fp8_server.model.planning import slices_of

DEFAULT_RANK = 16


def adapter_reader(
    architecture: Architecture, execution: Execution, cache_dir: str | None
) -> Callable[[LoadAdapter, int | None], dict[str, LowRank]]:
    """The reader takes the largest rank to allow."""
    modules = {prefix + member.module for prefix, group in _adaptable(architecture) for member in group.members}
    targets = AdapterTargets(architecture.layout(), modules, slices_of(architecture, execution.shard), execution.dtype)
    return lambda order, rank: read_adapter(order.source, order.revision, cache_dir, targets._replace(most_rank=rank))


def first_adapters(
    options: EngineOptions, architecture: Architecture, execution: Execution
) -> tuple[list[dict[str, LowRank]], AdapterSlots | None]:
    """Those that the options name, and slots that are large enough for them."""
    if not options.adapter_slots:
        return [], None
    read = adapter_reader(architecture, execution, options.hub_cache)
    adapters = [read(order, options.max_lora_rank) for order in options.adapters]
    ranks = (len(update.a) for adapter in adapters for update in adapter.values())
    most_rank = options.max_lora_rank or max([DEFAULT_RANK, *ranks])
    try:
        return adapters, AdapterSlots(_adaptable(architecture), options.adapter_slots, most_rank, execution)
    except RuntimeError as error:  # A CPU's allocator has no error of its own.
        raise ValueError(
            f"There is no room for {options.adapter_slots} adapters of rank {most_rank}. "
            "Lower --max-loras or --max-lora-rank."
        ) from error


def _adaptable(architecture: Architecture) -> list[tuple[str, LinearGroup]]:
    size = architecture.hidden_size
    groups = ((prefix, group) for prefix, branch in architecture.branches() for group in branch.block.linears(size))
    return [(prefix, group) for prefix, group in groups if is_adaptable(group)]


class Seating:
    """Which adapter, by its serial number, lies in which slot."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._seated: dict[int, int] = {}  # Least recently used first.

    def find(self, serial: int) -> Seat | None:
        if serial not in self._seated:
            return None
        self._seated[serial] = slot = self._seated.pop(serial)
        return Seat(serial, slot)

    def make_room(self, serial: int, busy: Collection[int]) -> Seat | None:
        """Give it a slot that is free, or that of an adapter which is not `busy`."""
        if len(self._seated) == self.slots:
            if (idle := next((each for each in self._seated if each not in busy), None)) is None:
                return None
            self.remove(idle)
        self._seated[serial] = slot = min(set(range(self.slots)) - set(self._seated.values()))
        return Seat(serial, slot)

    def remove(self, serial: int) -> None:
        self._seated.pop(serial, None)
