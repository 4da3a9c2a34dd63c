"""Continuous batching with chunked prefill: which tokens run next. Plain Python, with no tensors."""

from collections import deque
from dataclasses import dataclass

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.schedule.pages import PagePool
from fp8_server.engine.schedule.sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True)
class StepLimits:
    sequences: int
    prefill_tokens: int
    context_tokens: int  # Summed over a step's prompt chunks, whose contexts are copied out of the cache.


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so every one ends."""

    def __init__(self, pool: PagePool, limits: StepLimits, prefix_caching: bool) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._limits = limits
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """A launched step may still write to its pages. That is safe: the device runs steps in order."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step's chunks, those of one token first. The caller must run them."""
        chunks: list[Chunk] = []
        tokens, context = self._limits.prefill_tokens, self._limits.context_tokens
        queued = len(self.waiting)
        index = 0
        # A step that preempts admits nothing: the pages are scarce, and the victim's last token is still unknown.
        while index < len(self.running) or (tokens and len(self.waiting) <= queued and self._admit()):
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
            if self._grow(sequence):
                chunks.append(self._take(sequence, length))
        return sorted(chunks, key=lambda chunk: chunk.length > 1)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.sequences:
            return False
        sequence = self.waiting[0]
        # Positions whose logits are wanted have to run, cached or not.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        shared = self.pool.find(sequence.digests(reusable // PAGE_SIZE)) if self._prefix_caching else []
        pages = self.pool.acquire(shared, -(-sequence.length // PAGE_SIZE) - len(shared))
        if pages is None:
            return False
        sequence.pages.extend(pages)
        sequence.cached, sequence.published = len(shared) * PAGE_SIZE, len(shared)
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for its newest token by preempting the youngest sequences. False if it was one of them."""
        if sequence.length <= len(sequence.pages) * PAGE_SIZE:
            return True
        while (page := self.pool.acquire([], 1)) is None:
            victim = self.running.pop()
            self._release(victim)
            self.waiting.appendleft(victim)
            if victim is sequence:
                return False
        sequence.pages.extend(page)
        return True

    def _take(self, sequence: Sequence, length: int) -> Chunk:
        start, end = sequence.cached, sequence.cached + length
        sequence.cached = end
        scored = sequence.unscored
        if scored:
            done = max(end - scored.start, 0)
            scored, sequence.unscored = scored[:done], scored[done:]
        full = min(end, len(sequence.tokens)) // PAGE_SIZE
        if self._prefix_caching and full > sequence.published:
            # Usable even within this step, since each layer writes all its keys before any attention reads them.
            digests = sequence.digests(full)
            for page in range(sequence.published, full):
                self.pool.publish(sequence.pages[page], digests[page])
            sequence.published = full
        return Chunk(sequence, start, length, end == sequence.length, scored)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        del sequence.pages[:]
        sequence.cached = sequence.published = 0
