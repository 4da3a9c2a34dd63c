"""Tells an engine that is stuck from one that is busy."""

from collections.abc import Callable

TICK_SECONDS = 1
_WORKING_SHARE = 0.01  # Of a core. Even on a crowded machine a step gets more, and threads that only wait get less.


class Watchdog:
    """Counts ticks and not the clock's time, so that a pause of the whole container is no fault of the engine's.

    A step on a CPU can take any time, so there the CPU time that the engine uses is a sign of life. On a GPU it is
    none: a process that waits for a hung device spins.
    """

    def __init__(self, timeout_seconds: int, cpu_seconds: Callable[[], float] | None) -> None:
        self._limit = timeout_seconds / TICK_SECONDS
        self._cpu_seconds = cpu_seconds
        self._cpu_seconds_before = 0.0
        self._silent_ticks = 0

    def hear(self) -> None:
        self._silent_ticks = 0

    def tick(self, patience: int = 1) -> bool:
        """Returns whether the engine is stuck. It is given `patience` times the timeout."""
        self._silent_ticks += 1
        if self._cpu_seconds:
            used = self._cpu_seconds()
            if used - self._cpu_seconds_before > _WORKING_SHARE * self._limit * TICK_SECONDS:
                self._silent_ticks = 1
            if self._silent_ticks == 1:
                self._cpu_seconds_before = used
        return self._silent_ticks > self._limit * patience
