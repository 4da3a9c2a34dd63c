"""Starts the engine's processes: one, or one for each rank of a model that is split. Importing this needs no torch."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

from fp8_server.engine.options import EngineOptions, Rendezvous
from fp8_server.engine.workers import process
from fp8_server.engine.workers.garbage import importing

# Ranks on one machine have no reason to listen on its network.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def torchrun_rendezvous(environment: Mapping[str, str] = os.environ) -> Rendezvous | None:
    """This process's place, if torchrun started it."""
    if "TORCHELASTIC_RUN_ID" not in environment:
        return None
    rank, size, local_rank, local_size = (
        int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    return Rendezvous(rank, size, local_rank, local_size, "env://")


@contextmanager
def engine_processes(
    options: EngineOptions, local_ranks: int, set_up_logging: Callable[[], None]
) -> Iterator[process.EngineProcess]:
    """The first rank's handle. With one local rank, the others, if `options` speaks of any, are started elsewhere."""
    with ExitStack() as stack:
        followers = []
        environment = _LOOPBACK if local_ranks > 1 else {}
        if local_ranks > 1:
            meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/ranks"
            places = [Rendezvous(rank, local_ranks, rank, local_ranks, meeting) for rank in range(local_ranks)]
            options, *others = (replace(options, rendezvous=place) for place in places)
            for other in others:
                follower = process.EngineProcess(partial(run_follower, other), set_up_logging, environment)
                followers.append(stack.enter_context(follower))
        load = partial(process.load_engine, options)
        yield stack.enter_context(process.EngineProcess(load, set_up_logging, environment, followers))


def run_follower(options: EngineOptions) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # The first rank may have requests to finish, and says when to stop.
    with importing():
        from fp8_server.engine.workers.start import follow

    process.exit_now(follow(options))
