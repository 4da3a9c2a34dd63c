"""What goes into an engine and what comes out: plain data that can cross a process boundary."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

_PAIR_BYTES = 8  # In `Logprobs.packed_top`.


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_TOKEN = "stop_token"  # One of the request's `stop_token_ids`.


class StepMethod(StrEnum):
    PREFILL = "prefill"  # The step held a chunk of some prompt.
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick tokens. Penalties and biases apply first, then masks, temperature, min-p, top-k, top-p, typical-p."""

    repetition_penalty: float = 1.0  # Over prompt and output.
    share_penalty: float = 0.0  # TGI's frequency penalty: times the token's share of prompt and output.
    frequency_penalty: float = 0.0  # OpenAI's: times the token's count in the output.
    presence_penalty: float = 0.0  # OpenAI's: once, if the token is in the output.
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # In llguidance's own format.
    temperature: float = 0.0  # 0 is greedy, and ignores the seed and all truncation.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    typical_p: float = 1.0
    seed: int = 0  # Unsigned, 64 bits.
    min_p: float = 0.0  # Drops tokens less likely than this share of the likeliest.
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # The output never holds one of these runs of tokens.
    raw_logprobs: bool = False  # Report the model's own logprobs, from before all of the above.


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A reply may begin with reasoning, which no grammar binds. Leave this out if the prompt has closed it."""

    opening: tuple[int, ...]  # The marker's tokens. The model can open its reasoning only at the start of the reply.
    closing: tuple[int, ...]
    opened: bool = False  # Whether the prompt has opened it.
    budget: int | None = None  # After this many tokens of reasoning, the closing marker is forced.


class Seat(NamedTuple):
    """An adapter's place on the device, which it keeps while any request of the engine uses it."""

    serial: int  # No two loads of an adapter have the same.
    slot: int


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: list[int]
    max_new_tokens: int  # At least 1. Generation also ends when the context is full.
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    logprobs: int | None = None  # None for no logprobs, otherwise how many alternatives to list.
    prompt_logprobs: int | None = None  # Likewise for the prompt, from unprocessed logits.
    min_tokens: int = 0  # This many tokens come before any EOS or stop token, unless a grammar allows nothing else.
    stop_token_ids: tuple[int, ...] = ()  # They end the request even under `ignore_eos`.
    cache_salt: str | None = None  # Prefixes are shared only among requests with the same salt.
    priority: int = 0  # A lower one runs first.
    reasoning: Reasoning | None = None
    adapter: str | None = None  # Its name, for which a `LiveEngine` finds the `seat`.
    seat: Seat | None = None


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its position with theirs, best first."""

    chosen: float
    # An int32 id and a float32 log-probability for each. A step's thousands of pairs would be slow to make and pickle.
    packed_top: bytes
    rank: int = 1  # One more than the number of tokens that are likelier than the chosen one.

    @classmethod
    def of(cls, chosen: float, top: Iterable[tuple[int, float]]) -> Self:
        return cls(chosen, b"".join(struct.pack("if", *pair) for pair in top))

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(struct.iter_unpack("if", self.packed_top))

    @property
    def top_count(self) -> int:
        return len(self.packed_top) // _PAIR_BYTES

    def top_columns(self) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """The ids of `top`, and their log-probabilities."""
        flat = struct.unpack("if" * self.top_count, self.packed_top)
        return flat[::2], flat[1::2]


class Token(NamedTuple):
    request_id: int
    id: int
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    # On a request's first token, if asked for: one entry for each prompt token but the first.
    prompt_logprobs: list[Logprobs] | None = None
    cached_tokens: int = 0  # On a request's first token: how much of its prompt came from the prefix cache.


class Failure(NamedTuple):
    """Ends one request, and no other."""

    request_id: int
    message: str


class DraftCounts(NamedTuple):
    """Since the engine started, for the first draft of a round, the second, and so on."""

    verified: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()


class StepReport(NamedTuple):
    """One finished step, and the engine's state after it."""

    tokens: list[Token]  # Several for a request whose drafts were accepted.
    failures: list[Failure]
    started: list[int]  # Requests that left the queue for the first time.
    method: StepMethod | None  # None if no step finished.
    seconds: float
    running: int
    waiting: int
    held_tokens: int  # Cache capacity that running requests hold; 0 when every page has returned.
    preemptions: int = 0  # Since the engine started.
    drafts: DraftCounts = DraftCounts()
