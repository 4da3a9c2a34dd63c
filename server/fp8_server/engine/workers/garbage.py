"""Keeping Python's cycle collector away from modules, and from the objects that a step's tokens are made of."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """What this block makes is never collected. Looking for garbage among it takes a quarter of torch's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def collection_deferred(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Collect nothing until the tasks that this block wakes have had their turn.

    Tokens hold no cycles and are gone by then, but they are so many that they would set off collections all the time.
    One that is already due is not put off, so a busy server still frees its garbage.
    """
    if not gc.isenabled() or gc.get_count()[0] > gc.get_threshold()[0]:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        loop.call_soon(gc.enable)
