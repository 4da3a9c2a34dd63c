"""One request's progress through the engine."""

import hashlib
from array import array
from dataclasses import dataclass, field

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.messages import Logprobs, Request


@dataclass(slots=True)
class Scoring:
    """A prompt's logprobs. Twins have one between them, and whichever runs a position first scores it."""

    unscored: range = range(0)  # Positions whose logits are still wanted for scoring the token after them.
    logprobs: list[Logprobs] = field(default_factory=list)

    def take(self, end: int) -> range:
        if not self.unscored:
            return self.unscored
        count = max(end - self.unscored.start, 0)
        taken = self.unscored[:count]
        self.unscored = self.unscored[count:]
        return taken


class Sequence:
    def __init__(self, request: Request, max_total_tokens: int) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)  # The prompt, then the output that the host has seen.
        self.prompt_length = len(request.prompt)
        self.limit = min(self.prompt_length + request.max_new_tokens, max_total_tokens)
        # While its newest token is known only to the device: that token's row in the step that drew it.
        self.awaited_row: int | None = None
        self.cached = 0  # Positions that are in the cache, or will be once the launched steps end.
        self.offered = 0  # Drafts that the device will have for the tokens after the awaited one.
        self.verifying = 0  # Drafts in its newest step. Until that is read, `cached` may be short by so many.
        self.accepted = 0  # Drafts that the last step to be read accepted,
        self.drafts: list[int] = []  # and those that it made.
        self.reused_tokens = 0  # Of its prompt, found in the prefix cache when it first ran.
        self.scoring = Scoring(range(0 if request.prompt_logprobs is None else self.prompt_length - 1))
        self.turn = (0, 0)  # Its priority, and its place among the arrivals.
        self.twins: tuple[int, int] | None = None  # With no prefix cache: names the only ones whose pages it shares.
        self.shareable = self.limit  # The positions that it may take from the prefix cache, or add to it.
        self.borrowed = False  # Whether it ever began from state that it found in the prefix cache.
        self.isolated = False  # Keeps it from reading the prefix cache, and from adding to it.
        self.started = False
        self.ended = False
        self._digests: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.awaited_row is not None)

    def settle(self, accepted: int, drafts: list[int]) -> None:
        """Note what a step did. Rejected drafts need no undoing: later positions overwrite theirs."""
        self.accepted = accepted
        self.drafts = drafts
        if self.cached:  # It may have been preempted since.
            self.cached += accepted

    def is_twin_of(self, other: "Sequence") -> bool:
        """Whether one run of the prompt can serve both, as for the choices of one request."""
        return (
            self.tokens == other.tokens
            and self.prompt_length == other.prompt_length
            and self.request.cache_salt == other.request.cache_salt
            and self.request.seat == other.request.seat
            and self.request.prompt_logprobs == other.request.prompt_logprobs
            and not (self.isolated or other.isolated)
        )

    def digests(self, pages: int) -> list[bytes]:
        """For each of the first `pages` full pages, a digest of all tokens up to its end."""
        for page in range(len(self._digests), pages):
            before = self._digests[-1] if page else hashlib.sha256(self._identity()).digest()
            content = self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE].tobytes()
            # A collision would hand one user's context to another, so the hash is a cryptographic one.
            self._digests.append(hashlib.sha256(before + content).digest())
        return self._digests[:pages]

    def _identity(self) -> bytes:
        """All but tokens that decides who may find its prefixes."""
        seat = self.request.seat
        return repr((self.request.cache_salt, self.twins, seat and seat.serial)).encode()
