"""Continuous batching with chunked prefill: which tokens run next."""

from collections import deque
from typing import NamedTuple

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.plan import Chunk, StepPlan
from fp8_server.engine.schedule.sequence import Sequence


class Scheduled(NamedTuple):
    plan: StepPlan
    sequences: list[Sequence]  # One for each chunk.


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so every one ends."""

    def __init__(self, cache: CacheManager, limits: StepLimits) -> None:
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._limits = limits

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.cache.release(sequence)

    def schedule(self) -> Scheduled:
        """The caller must run the plan."""
        taken: list[tuple[Chunk, Sequence]] = []
        tokens = self._limits.prefill_tokens
        context = self._limits.context_tokens
        queued = len(self.waiting)
        index = 0
        # A step that preempts admits nothing: the pages are scarce, and the victim's last token is still unknown.
        while index < len(self.running) or (tokens and len(self.waiting) <= queued and self._admit(tokens)):
            queued = min(queued, len(self.waiting))
            sequence = self.running[index]
            index += 1
            if sequence.awaited_row is not None and sequence.length >= sequence.limit:
                continue
            length = sequence.length - sequence.cached
            if length > 1:
                length = min(length, tokens)
                context -= sequence.cached + length + CONTEXT_MULTIPLE
                if context < 0 or not length:
                    tokens = 0
                    continue
                tokens -= length
            if self._reserve(sequence, sequence.cached + length):
                taken.append((self._take(sequence, length), sequence))
        taken.sort(key=lambda pair: pair[0].length > 1)
        return Scheduled(StepPlan(tuple([chunk for chunk, _ in taken])), [sequence for _, sequence in taken])

    def _admit(self, tokens: int) -> bool:
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return False
        sequence = self.waiting[0]
        if not self.cache.match(sequence):
            return False
        if not self.cache.reserve(sequence, min(sequence.length, sequence.cached + tokens)):
            self.cache.release(sequence)
            return False
        if not sequence.started:
            sequence.reused_tokens = sequence.cached
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, sequence: Sequence, end: int) -> bool:
        """Find room by preempting the youngest sequences. False if it was one of them."""
        while not self.cache.reserve(sequence, end):
            victim = self.running.pop()
            self.cache.release(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _take(self, sequence: Sequence, length: int) -> Chunk:
        start, end = sequence.cached, sequence.cached + length
        scored = sequence.unscored
        if scored:
            done = max(end - scored.start, 0)
            scored, sequence.unscored = scored[:done], scored[done:]
        tokens = sequence.tokens[start:end] if sequence.awaited_row is None else None
        places = self.cache.commit(sequence, end)
        return Chunk(start, length, places, end == sequence.length, scored, tokens, sequence.awaited_row)
