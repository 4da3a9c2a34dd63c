"""Continuous batching with chunked prefill: which tokens run next."""

from bisect import bisect, insort
from itertools import accumulate, chain, count
from operator import attrgetter
from typing import NamedTuple

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.plan import Chunk, StepPlan
from fp8_server.engine.schedule.sequence import Scoring, Sequence

# While others decode, a step stays this small unless prompts pile up. Its rows then cost about five decode steps.
SMOOTH_ROWS = 1536
# A prompt that has to be cut leaves up to half of the step to those that are this many times shorter.
PASSING_RATIO = 4
LOOKAHEAD = 32  # Waiting sequences among which such prompts are looked for.

_turn = attrgetter("turn")


class Scheduled(NamedTuple):
    plan: StepPlan
    sequences: list[Sequence]  # One for each chunk.


class Scheduler:
    """By priority, and then first come, first served. The first in line is never preempted, so it ends."""

    def __init__(self, cache: CacheManager, limits: StepLimits) -> None:
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self.is_paused = False
        self._limits = limits
        self._arrivals = count()
        self._had_pile = False

    def add(self, sequence: Sequence) -> None:
        sequence.turn = (sequence.request.priority, next(self._arrivals))
        if self._limits.cuts:
            sequence.shareable = sequence.prompt_length
        place = bisect(self.waiting, sequence.turn, key=_turn)
        if place and sequence.is_twin_of(self.waiting[place - 1]):
            self.cache.pair(self.waiting[place - 1], sequence)
        self.waiting.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.cache.release(sequence)

    def start_over(self) -> None:
        """Forget all that is cached, so that sequences are recomputed. No step may be under way."""
        for sequence in self.running:
            self.cache.release(sequence)
            insort(self.waiting, sequence, key=_turn)
        self.running.clear()
        self.cache.clear()
        for sequence in self.waiting:
            if sequence.request.prompt_logprobs is not None and len(sequence.tokens) == sequence.prompt_length:
                sequence.scoring = Scoring(range(sequence.prompt_length - 1))

    def schedule(self) -> Scheduled:
        """The caller must run the plan."""
        if self.is_paused:
            return Scheduled(StepPlan(()), [])
        self.running.sort(key=_turn)
        taken: list[tuple[Chunk, Sequence]] = []
        tokens = self._prompt_budget()
        context = self._limits.context_tokens
        cuts = self._limits.cuts
        longest = None  # Once a prompt was cut, only those up to this length go on.
        preemptions = self.preemptions
        index = 0
        # A step that preempts admits nothing: the pages are scarce, and the victim's last token is still unknown.
        while index < len(self.running) or (self.preemptions == preemptions and self._admit(tokens, longest)):
            sequence = self.running[index]
            index += 1
            if sequence.awaited_row is not None and sequence.length >= sequence.limit:
                continue
            length = cuts.runnable(sequence) if cuts else sequence.length - sequence.cached
            if length > 1:
                if not tokens or (longest is not None and length > longest):
                    continue
                if length > tokens:
                    longest = length // PASSING_RATIO
                    length = tokens - min(tokens // 2, self._tokens_of_shorter(index, longest))
                    if cuts and not (length := cuts.shorten(sequence, length, tokens)):
                        continue
                context -= sequence.cached + length + CONTEXT_MULTIPLE
                if context < 0:
                    tokens = 0
                    continue
                tokens -= length
            end = sequence.cached + length
            drafts = 0
            if sequence.awaited_row is not None and sequence.offered:
                drafts = max(min(sequence.offered, sequence.limit - 1 - end - sequence.verifying), 0)
            if self._reserve(sequence, self._reach(sequence, end, drafts) if self._limits.drafts else end):
                taken.append((self._take(sequence, length, drafts), sequence))
        taken.sort(key=lambda pair: pair[0].length > 1)
        return Scheduled(StepPlan(tuple([chunk for chunk, _ in taken])), [sequence for _, sequence in taken])

    def _prompt_budget(self) -> int:
        most = self._limits.prefill_tokens
        prompts = [left for sequence in self.running if (left := sequence.length - sequence.cached) > 1]
        decoding = len(self.running) - len(prompts)
        waiting = map(self.cache.tokens_to_run, self._admissible(self._free_places))
        has_pile = any(backlog > most for backlog in accumulate(chain(prompts, waiting)))
        # The rest of a pile runs at once too. In small steps it would only wait longer, and cost more.
        had_pile, self._had_pile = self._had_pile, has_pile
        if has_pile or had_pile or not decoding:
            return most
        return min(most, max(SMOOTH_ROWS - decoding, SMOOTH_ROWS // 2))

    @property
    def _free_places(self) -> int:
        return self._limits.sequences - len(self.running)

    def _admissible(self, least: int = 0) -> list[Sequence]:
        return self.waiting[: max(least, LOOKAHEAD)] if self._free_places > 0 else []

    def _tokens_of_shorter(self, index: int, longest: int) -> int:
        """What the prompts that may pass have left to run: those from `index` on, and those that wait."""
        running = (sequence.length - sequence.cached for sequence in self.running[index:])
        waiting = map(self.cache.tokens_to_run, self._admissible())
        return sum(left for left in running if 1 < left <= longest) + sum(left for left in waiting if left <= longest)

    def _admit(self, tokens: int, longest: int | None) -> bool:
        candidates = (
            sequence
            for sequence in self._admissible()
            if longest is None or self.cache.tokens_to_run(sequence) <= longest
        )
        if not tokens or (sequence := next(candidates, None)) is None or not self.cache.match(sequence):
            return False
        if not self.cache.reserve(sequence, self._reach(sequence, min(sequence.length, sequence.cached + tokens), 0)):
            self.cache.release(sequence)
            return False
        if not sequence.started:
            sequence.reused_tokens = sequence.cached
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _reach(self, sequence: Sequence, end: int, drafts: int) -> int:
        """The end of what a step and its drafter may write, if the step before accepts all its drafts."""
        if end < sequence.length:
            return end
        return min(end + sequence.verifying + drafts + self._limits.lookahead, sequence.limit)

    def _reserve(self, sequence: Sequence, end: int) -> bool:
        """Find room by preempting the last in line. False if it was one of them."""
        while not self.cache.reserve(sequence, end):
            victim = self.running.pop()
            self.cache.release(victim)
            insort(self.waiting, victim, key=_turn)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _take(self, sequence: Sequence, length: int, drafts: int) -> Chunk:
        start, end = sequence.cached, sequence.cached + length
        scored = sequence.scoring.take(end)
        tokens = sequence.tokens[start:end] if sequence.awaited_row is None else None
        places = self.cache.commit(sequence, end)
        sequence.verifying = drafts
        draws = end == sequence.length
        following = 0 if draws else sequence.tokens[end]
        adapter = seat.slot if (seat := sequence.request.seat) else -1
        return Chunk(start, length, places, draws, scored, tokens, sequence.awaited_row, following, drafts, 0, adapter)
