"""What a running engine can be told to change: plain data, which other ranks get as JSON."""

import json
from typing import Literal, NamedTuple, get_args

# What becomes of the requests that the engine has: they finish first, stand still, or end with an error.
PauseMode = Literal["wait", "keep", "abort"]


class Pause(NamedTuple):
    mode: PauseMode = "wait"


class Resume(NamedTuple):
    pass


class ForgetPrefixes(NamedTuple):
    pass


class Sleep(NamedTuple):
    mode: PauseMode = "wait"


class Wake(NamedTuple):
    weights: bool = True
    cache: bool = True


class LoadWeights(NamedTuple):
    model: str
    revision: str | None = None
    mode: PauseMode = "wait"
    version: str | None = None


class JoinTrainer(NamedTuple):
    host: str
    port: int
    first_rank: int  # Of this engine's, in the trainer's group.
    size: int
    backend: str


class StartUpdate(NamedTuple):
    mode: PauseMode = "wait"


class ReceiveWeights(NamedTuple):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


class FinishUpdate(NamedTuple):
    version: str | None = None


class CancelUpdate(NamedTuple):
    pass


class LoadAdapter(NamedTuple):
    name: str
    source: str
    revision: str | None = None
    replaces: bool = False


class UnloadAdapter(NamedTuple):
    name: str


class SeatAdapter(NamedTuple):
    """Like the next, only from the first rank to the others. Each load of an adapter has a serial number."""

    serial: int
    slot: int


class DropAdapter(NamedTuple):
    serial: int


Loading = LoadWeights | LoadAdapter
Order = (
    Pause
    | Resume
    | ForgetPrefixes
    | Sleep
    | Wake
    | LoadWeights
    | JoinTrainer
    | StartUpdate
    | ReceiveWeights
    | FinishUpdate
    | CancelUpdate
    | LoadAdapter
    | UnloadAdapter
    | SeatAdapter
    | DropAdapter
)


class Status(NamedTuple):
    version: str = "0"
    fingerprint: str | None = None
    model_sha: str | None = None
    adapters: tuple[tuple[str, str], ...] = ()  # Names and sources.
    is_paused: bool = False
    is_sleeping: bool = False
    is_updating: bool = False
    updates: int = 0  # How often the weights have changed.


class Outcome(NamedTuple):
    status: Status
    error: str | None = None


def order_to_json(order: Order) -> str:
    return json.dumps([type(order).__name__, *order])


def order_from_json(text: bytearray) -> Order:
    name, *fields = json.loads(text)
    return next(kind for kind in get_args(Order) if kind.__name__ == name)(*fields)
