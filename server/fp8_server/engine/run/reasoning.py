"""Where a reply stands with its reasoning, judged by its tokens alone."""

from enum import Enum, auto

from fp8_server.engine.messages import Reasoning


class Phase(Enum):
    UNDECIDED = auto()  # The reply so far, which may be empty, is a part of the opening marker.
    INSIDE = auto()
    CLOSED = auto()
    SKIPPED = auto()  # The reply began in another way, so all of it is the answer.


class ReasoningTracker:
    def __init__(self, reasoning: Reasoning) -> None:
        self.phase = Phase.INSIDE if reasoning.opened else Phase.UNDECIDED
        self._reasoning = reasoning
        self._matched = 0  # Tokens of the awaited marker with which the reply ends.
        self._spent = 0

    @property
    def awaited_token(self) -> int:
        """The token that would continue the next marker."""
        marker = self._reasoning.opening if self.phase is Phase.UNDECIDED else self._reasoning.closing
        return marker[self._matched]

    @property
    def must_close(self) -> bool:
        budget = self._reasoning.budget
        return self.phase is Phase.INSIDE and budget is not None and self._spent >= budget

    def advance(self, token: int) -> None:
        """Call until the phase is CLOSED or SKIPPED."""
        if self.phase is Phase.INSIDE:
            self._advance_inside(token)
        elif token != self.awaited_token:
            self.phase = Phase.SKIPPED
        elif self._matched + 1 < len(self._reasoning.opening):
            self._matched += 1
        else:
            self._matched = 0
            self.phase = Phase.INSIDE

    def _advance_inside(self, token: int) -> None:
        closing = self._reasoning.closing
        self._spent += 1
        tail = (*closing[: self._matched], token)
        while tail != closing[: len(tail)]:
            tail = tail[1:]
        self._matched = len(tail)
        if tail == closing:
            self.phase = Phase.CLOSED
