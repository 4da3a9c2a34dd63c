"""Threads for the work whose size a client chooses, arranged so that no request waits behind a much larger one."""

import asyncio
import bisect
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")

_LANE_LIMITS = (16 * 1024, 512 * 1024)  # Bytes of a body: a short chat, an agent's history. The last lane has no limit.
# A place is free again only once the event loop has had a few turns. While it is busy streaming, those take far longer
# than a short chat's work, and with few places the engine's batch would run half empty.
_SHORT_PLACES_PER_WORKER = 16
_PATIENCE_SECONDS = 0.1
_MAX_OVERDUE = 32
# The smallest work takes a fraction of a millisecond and needs the interpreter, so the event loop loses little by
# standing still for it. A burst's first request then reaches the engine before its last one is parsed.
_TINY_BYTES = 2048
_STANDSTILL_SECONDS = 0.002


class Workers:
    """Each size of request has its own lane, in which `count` pieces of work run at a time, or more short ones."""

    def __init__(self, count: int) -> None:
        places = [count * _SHORT_PLACES_PER_WORKER, *[count] * len(_LANE_LIMITS)]
        self._lanes = [asyncio.Semaphore(each) for each in places]
        self._overdue: set[asyncio.Future] = set()
        self._threads = ThreadPoolExecutor(sum(places) + _MAX_OVERDUE, thread_name_prefix="validation")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self, body_bytes: int, work: Callable[[], Result]) -> Result:
        lane = self._lanes[bisect.bisect_left(_LANE_LIMITS, body_bytes)]
        async with lane:
            context = contextvars.copy_context()  # The work may ask which request it is for.
            running = self._threads.submit(context.run, work)
            if body_bytes <= _TINY_BYTES and wait([running], _STANDSTILL_SECONDS).done:
                return running.result()
            result = asyncio.wrap_future(running)
            # A small request can be slow too, in a template or a schema. It then steps aside and lets others pass.
            # The largest may not, since each takes a great deal of memory to tokenize.
            if lane is not self._lanes[-1]:
                await asyncio.wait([result], timeout=_PATIENCE_SECONDS)
            if result.done() or lane is self._lanes[-1] or len(self._overdue) >= _MAX_OVERDUE:
                return await result
            self._overdue.add(result)
            result.add_done_callback(self._overdue.discard)
        return await result
