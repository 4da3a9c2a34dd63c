"""What generation gives back. `LLM` and every protocol read the same events."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"
    TOOL_CALLS = "tool_calls"


class Scored(NamedTuple):
    """A token as replies list it."""

    id: int
    text: str  # The literal, for a special token.
    logprob: float | None
    special: bool
    top: Sequence["Scored"] = ()  # The likeliest tokens at its position, best first.


class CallDelta(NamedTuple):
    position: int  # Of the call among its choice's calls.
    name: str | None  # Only in a call's first delta.
    arguments: str  # The next piece of JSON text.


@dataclass(slots=True)  # One is made for each token, and a frozen class or a named tuple is slower to make.
class Delta:
    """What one generated token adds to one choice, in the order of these fields."""

    choice: int
    text: str  # Without special tokens, tool calls, and stop text where that is dropped.
    calls: Sequence[CallDelta]
    token: Scored | None  # None unless the job asked for logprobs.
    finish_reason: FinishReason | None


def joined_text(deltas: Sequence[Delta]) -> str:
    return "".join(delta.text for delta in deltas)
