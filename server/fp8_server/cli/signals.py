"""Stopping a command on SIGTERM or Ctrl-C.

An exception from a signal handler is not enough, since it is raised in whatever code was running. Python drops it in a
finalizer, and libraries wrap it in errors of their own.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fp8_loaders.progress import Item, Track


@contextmanager
def exiting_at_once() -> Iterator[ExitStack]:
    """A stack that the handler itself closes, before it ends the process. To a server, SIGTERM is no failure."""
    stack = ExitStack()

    def stop(number: int) -> None:
        try:
            stack.close()
        finally:
            os._exit(0 if number == signal.SIGTERM else 128 + number)

    with _handling(stop), stack:
        yield stack


@contextmanager
def unwinding(track: Track) -> Iterator[Track]:
    """For work that must undo itself. An exit that was dropped is raised again after the item that is being tracked."""
    received: list[int] = []

    def exit_if_stopped() -> None:
        if received:
            sys.exit(128 + received[0])

    def stop(number: int) -> None:
        received.append(number)
        exit_if_stopped()

    def checked(items: Sequence[Item], label: str) -> Iterable[Item]:
        for item in track(items, label):
            yield item
            exit_if_stopped()

    try:
        with _handling(stop):
            yield checked
    finally:
        exit_if_stopped()


@contextmanager
def _handling(stop: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            if number == signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN:
                continue  # A script's background job is meant to outlive Ctrl-C.
            stack.callback(signal.signal, number, signal.signal(number, lambda received, _: stop(received)))
        yield
