"""How many drafts the next step gets: the number that promises the most tokens a second."""

import math
from collections import Counter, deque
from collections.abc import Iterable

from fp8_server.engine.messages import DraftCounts

# A step shows what a number costs only if it both verifies and drafts that many, so a choice stands for a few.
HELD_STEPS = 4
# Of the evidence, this much outlives a step. As it fades the guess below returns, and drafting is tried again.
MEMORY = 0.97
FIRST_GUESS = 0.5
# Until it is measured, one more draft is taken to cost this little, so that it is tried where it might pay.
HOPED_COST = 1.03
STALE_AFTER_STEPS = 1024  # Costs move with the contexts' lengths.


class Pacing:
    def __init__(self, most: int, fixed: bool) -> None:
        self.counts = DraftCounts((0,) * most, (0,) * most)
        self._fixed = fixed
        # By position, and only where all drafts before it were accepted.
        self._tried = [0.0] * most
        self._right = [0.0] * most
        self._times: dict[tuple[int, int], tuple[int, deque[float]]] = {}  # With the step that last added one.
        self._steps = 0
        self._choice = 0

    def choose(self, sequences: int, most: int) -> int:
        if self._fixed:
            return most
        if self._steps % HELD_STEPS == 0:
            self._choice = self._best(_load(sequences), most)
        self._steps += 1
        return min(self._choice, most)

    def observe(self, outcomes: Iterable[tuple[int, int]], drafted: int, seconds: float | None) -> None:
        """For each sequence of a step, its drafts and how many were accepted. A step with prompts has no `seconds`."""
        tally = Counter(outcomes)
        verified, accepted = map(list, self.counts)
        self._tried = [each * MEMORY for each in self._tried]
        self._right = [each * MEMORY for each in self._right]
        for (drafts, right), sequences in tally.items():
            for position in range(drafts):
                verified[position] += sequences
                accepted[position] += sequences * (position < right)
                self._tried[position] += sequences * (position <= right)
                self._right[position] += sequences * (position < right)
        self.counts = DraftCounts(tuple(verified), tuple(accepted))
        if seconds and max(tally)[0] == drafted:
            key = (_load(tally.total()), drafted)
            times = self._recent(*key) or deque(maxlen=HELD_STEPS - 1)
            times.append(seconds)
            self._times[key] = self._steps, times

    def _best(self, load: int, most: int) -> int:
        if not (plain := self._recent(load, 0)):
            return 0
        cost = min(plain)  # Whatever disturbs a step makes it longer.
        rates = [1 / cost]
        chance, all_right, tokens = FIRST_GUESS, 1.0, 1.0
        for position in range(most):
            chance = (self._right[position] + chance) / (self._tried[position] + 1)
            all_right *= chance
            tokens += all_right
            cost = min(self._recent(load, position + 1) or [cost * HOPED_COST])
            rates.append(tokens / cost)
        return rates.index(max(rates))

    def _recent(self, load: int, drafts: int) -> deque[float] | None:
        step, times = self._times.get((load, drafts), (0, None))
        return times if self._steps - step < STALE_AFTER_STEPS else None


def _load(sequences: int) -> int:
    """Batches of about one size share their measurements."""
    return math.ceil(2 * math.log2(sequences))
