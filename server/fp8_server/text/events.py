"""What generation gives back. `LLM` and every protocol read the same events."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_TOKEN = "stop_token"
    STOP_SEQUENCE = "stop_sequence"
    TOOL_CALLS = "tool_calls"


class Scored(NamedTuple):
    """A token as replies list it."""

    id: int
    text: str  # The literal, for a special token.
    logprob: float | None
    special: bool
    top: Sequence["Scored"] = ()  # The likeliest tokens at its position, best first.
    rank: int = 1


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Part(NamedTuple):
    """Reasoning, text or one tool call, or a piece of it."""

    kind: Kind
    text: str  # Of a call, its arguments as JSON text.
    name: str | None = None  # Begins a call. A piece without it continues the latest call.

    def arguments(self) -> dict[str, Any] | None:
        """A whole call's arguments, or None if they were cut short or are malformed."""
        try:
            arguments = json.loads(self.text)
            json.dumps(arguments, allow_nan=False)  # 1e999 parses, but no reply can hold it.
        except (ValueError, RecursionError):
            return None
        return arguments


@dataclass(slots=True)  # One is made for each token, and a frozen class or a named tuple is slower to make.
class Delta:
    """What one generated token adds to one choice."""

    choice: int
    token_id: int
    text: str  # Without special tokens, reasoning, tool calls, and stop text where that is dropped.
    mixed: Sequence[Part]  # Empty if there is only `text`. Otherwise all that the token adds, in order.
    token: Scored | None  # None unless the job asked for logprobs.
    finish_reason: FinishReason | None

    @property
    def parts(self) -> Sequence[Part]:
        return self.mixed or ([Part(Kind.TEXT, self.text)] if self.text else ())


def joined_text(deltas: Sequence[Delta]) -> str:
    return "".join(delta.text for delta in deltas)


def joined_parts(deltas: Sequence[Delta]) -> list[Part]:
    return join(part for delta in deltas for part in delta.parts)


def join(pieces: Iterable[Part]) -> list[Part]:
    """Join each piece to the part that it continues."""
    groups: list[list[Part]] = []
    for piece in pieces:
        if groups and piece.name is None and piece.kind is groups[-1][0].kind:
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return [group[0]._replace(text="".join(piece.text for piece in group)) for group in groups]


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind is kind)
