"""What goes into an engine and what comes out: plain data that can cross a process boundary."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["length", "eos_token"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick tokens. The steps apply in the order of these fields."""

    repetition_penalty: float = 1.0  # Over prompt and output.
    share_penalty: float = 0.0  # TGI's frequency penalty: times the token's share of prompt and output.
    frequency_penalty: float = 0.0  # OpenAI's: times the token's count in the output.
    presence_penalty: float = 0.0  # OpenAI's: once, if the token is in the output.
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # In llguidance's own format.
    temperature: float = 0.0  # 0 is greedy, and ignores the fields below.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    typical_p: float = 1.0
    seed: int = 0  # Unsigned, 64 bits.


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: list[int]
    max_new_tokens: int  # At least 1. Generation also ends when the context is full.
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    logprobs: int | None = None  # None for no logprobs, otherwise how many alternatives to list.
    prompt_logprobs: int | None = None  # Likewise for the prompt, from unprocessed logits.


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest (token, log-probability) pairs at its position, best first."""

    chosen: float
    top: list[tuple[int, float]]


class Token(NamedTuple):
    request_id: int
    id: int
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    # On a request's first token, if asked for: one entry for each prompt token but the first.
    prompt_logprobs: list[Logprobs] | None = None


class Failure(NamedTuple):
    """Ends one request, and no other."""

    request_id: int
    message: str


class StepReport(NamedTuple):
    """One finished step, and the engine's state after it."""

    tokens: list[Token]
    failures: list[Failure]
    started: list[int]  # Requests that left the queue for the first time.
    method: Literal["prefill", "decode"] | None  # None if no step finished; "prefill" if it held any prompt chunk.
    seconds: float
    running: int
    waiting: int
    held_tokens: int  # Cache capacity that running requests hold; 0 when every page has returned.
