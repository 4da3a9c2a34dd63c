"""The loads that `fp8-server bench` knows by name, and the lengths and times of their requests."""

import itertools
import random
from enum import StrEnum
from typing import Any, NamedTuple


class Kind(StrEnum):
    STEADY = "steady"  # Every request has the same size, and a client sends its next as soon as it has an answer.
    ARRIVALS = "arrivals"  # Requests come at random times, whatever the server does. The sizes are medians.
    TURNS = "turns"  # Each client's prompt grows from a shared preamble. The sizes are the means of a turn.
    # Steady too, but as chat messages, whose size is in words.
    MESSAGES = "messages"
    SCHEMA = "schema"
    LOGPROBS = "logprobs"

    @property
    def is_chat(self) -> bool:
        return self in (Kind.MESSAGES, Kind.SCHEMA, Kind.LOGPROBS)


class Workload(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int
    new_tokens: int
    kind: Kind = Kind.STEADY

    @property
    def preamble_tokens(self) -> int:
        return 10 * self.prompt_tokens if self.kind is Kind.TURNS else 0


class Turn(NamedTuple):
    added_tokens: int  # To the prompt of the turn before.
    new_tokens: int


class Session(NamedTuple):
    """Requests that one client sends one after another."""

    turns: list[Turn]
    start_seconds: float = 0.0


PRESETS = {
    "single": Workload(clients=1, requests=4, prompt_tokens=512, new_tokens=256),
    "chat": Workload(clients=32, requests=96, prompt_tokens=1024, new_tokens=256),
    "batch": Workload(clients=256, requests=512, prompt_tokens=1024, new_tokens=256),
    "prefill": Workload(clients=1, requests=5, prompt_tokens=8192, new_tokens=2),
    "long": Workload(clients=32, requests=32, prompt_tokens=8192, new_tokens=256),
    "write": Workload(clients=256, requests=256, prompt_tokens=1000, new_tokens=1000),
    "book": Workload(clients=1, requests=2, prompt_tokens=65536, new_tokens=64),
    "traffic": Workload(clients=300, requests=300, prompt_tokens=400, new_tokens=150, kind=Kind.ARRIVALS),
    "agent": Workload(clients=16, requests=160, prompt_tokens=600, new_tokens=100, kind=Kind.TURNS),
    "messages": Workload(clients=256, requests=256, prompt_tokens=40, new_tokens=192, kind=Kind.MESSAGES),
    "schema": Workload(clients=256, requests=256, prompt_tokens=40, new_tokens=192, kind=Kind.SCHEMA),
    "logprobs": Workload(clients=256, requests=256, prompt_tokens=40, new_tokens=192, kind=Kind.LOGPROBS),
}
USUAL = ("single", "chat", "batch", "prefill", "long")
ARRIVALS_PER_SECOND = 20.0

_LOG_SIGMA = 0.9
_LEAST_TOKENS = 8


def choose(names: list[str], **sizes: int | None) -> dict[str, Workload]:
    """The named presets with any given sizes in place of their own. Sizes without a name make one custom load."""
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    if given and not names:
        return {"custom": PRESETS["single"]._replace(**{"requests": 4 * given.get("clients", 1)} | given)}
    for name in names:
        if name not in PRESETS:
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(PRESETS)}.")
    return {name: PRESETS[name]._replace(**given) for name in names or USUAL}


def sessions_of(load: Workload, arrivals_per_second: float) -> list[Session]:
    """Lengths and times are seeded, so that every run and every server meets the same."""
    if load.kind is Kind.ARRIVALS:
        return _arrivals(load, arrivals_per_second)
    if load.kind is Kind.TURNS:
        return [_conversation(load, client) for client in range(min(load.clients, load.requests))]
    return [Session([Turn(load.prompt_tokens, load.new_tokens)])] * load.requests


def _arrivals(load: Workload, per_second: float) -> list[Session]:
    dice = random.Random(1)

    def around(median: int, most_times: int) -> int:
        drawn = round(median * dice.lognormvariate(0, _LOG_SIGMA))
        return min(max(drawn, _LEAST_TOKENS), most_times * median)

    starts = list(itertools.accumulate(dice.expovariate(per_second) for _ in range(load.requests)))
    return [Session([Turn(around(load.prompt_tokens, 15), around(load.new_tokens, 4))], start) for start in starts]


def _conversation(load: Workload, client: int) -> Session:
    dice = random.Random(client)

    def around(mean: int, spread: int) -> int:
        return dice.randint(mean - spread, mean + spread)

    added = load.prompt_tokens
    new = load.new_tokens
    its_requests = range(client, load.requests, load.clients)
    return Session([Turn(around(added, added * 2 // 3), around(new, new * 3 // 5)) for _ in its_requests])
