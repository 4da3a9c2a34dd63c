"""All layers' state on the device, and the tables by which a step finds its sequences in it."""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from fp8.ops.attention.batch import Room, Span
from fp8.ops.attention.shift import Shift, shift_attention
from fp8.ops.recurrent.state import shift_recurrent
from fp8_loaders.weights import KvScales
from fp8_server.model.blocks.state import PageKind, SlotKind, State, StepState, Storage, Zeros

_SHIFTS: Mapping[type, Callable[[Any, Shift], Any]] = MappingProxyType(
    {PageKind: shift_attention, SlotKind: shift_recurrent}
)


class Placed(Protocol):
    """Tokens of one sequence, and for each kind where its state lies."""

    @property
    def start(self) -> int: ...

    @property
    def length(self) -> int: ...

    @property
    def places(self) -> tuple["array[int]", ...]: ...


def unit_bytes(states: Mapping[str, State], storage: Storage, scaled: Mapping[str, object]) -> dict[Hashable, int]:
    """For each kind, what one unit takes over all layers. The modules in `scaled` have stored scales."""
    sizes: Counter[Hashable] = Counter()
    for module, state in states.items():
        sizes[state.kind] += state.unit_bytes(storage, module in scaled)
    return dict(sizes)


class Caches:
    def __init__(
        self,
        states: Mapping[str, State],
        units: Mapping[Hashable, int],
        storage: Storage,
        scales: Mapping[str, KvScales],
    ) -> None:
        """Kinds are numbered in the order of `units`, here and in every chunk's `places`. Some may be a drafter's."""
        self.units = units
        first_of = {state.kind: state for state in reversed(list(states.values()))}
        self.kinds = {index: first_of[kind] for index, kind in enumerate(units) if kind in first_of}
        self.by_module = {
            module: state.allocate(units[state.kind], storage, scales.get(module)) for module, state in states.items()
        }
        self._storage = storage

    def add_kinds_of(self, other: Self) -> None:
        """Let each step have the tables that `other` needs too."""
        self.kinds = other.kinds | self.kinds

    def tables(self, chunks: Sequence[Placed], room: Room) -> dict[str, np.ndarray]:
        """In a graph's room only the last table's size depends on `chunks`, so the graph can record addresses."""
        room = room._replace(batch_invariant=self._storage.batch_invariant)
        tables: dict[str, np.ndarray] = {}
        pages: list[np.ndarray] = [np.zeros(1, np.int32)]  # An empty table would have no address.
        for index, state in self.kinds.items():
            own = state.tables(_spans(chunks, index), room, self._storage, sum(map(len, pages)))
            if "pages" in own:
                pages.append(own.pop("pages"))
            tables |= {f"{index}.{name}": table for name, table in own.items()}
        return tables | {"pages": np.concatenate(pages)}

    def step(self, chunks: Sequence[Placed], tables: Mapping[str, Tensor]) -> StepState:
        batches = {}
        for index, state in self.kinds.items():
            own = {name.partition(".")[2]: table for name, table in tables.items() if name.startswith(f"{index}.")}
            batches[state.kind] = state.batch(_spans(chunks, index), own, tables["pages"], self._storage)
        return StepState(batches, self.by_module, Zeros(tables["pages"].device))


def shifted(step: StepState, shift: Shift) -> StepState:
    return step._replace(batches={kind: _SHIFTS[type(kind)](batch, shift) for kind, batch in step.batches.items()})


def _spans(chunks: Sequence[Placed], kind: int) -> list[Span]:
    return [Span(chunk.start, chunk.length, chunk.places[kind]) for chunk in chunks]
