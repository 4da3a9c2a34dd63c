"""What `LLM` returns for one prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp8_server.text.events import Delta, Kind, Scored, joined_parts, text_of
from fp8_server.text.jobs import Choice
from fp8_server.text.tools import new_call_id


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any] | None  # None if they were cut short or are malformed.
    text: str  # The arguments as JSON text.


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]  # Of the output, with the EOS token if there was one.
    finish_reason: str  # "length", "eos_token", "stop_sequence", "stop_token" or "tool_calls".
    reasoning: str = ""
    tool_calls: Sequence[Call] = ()
    logprobs: list[Scored] | None = None  # One for each of `token_ids`.
    prompt_logprobs: list[Scored] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
                for call in self.tool_calls
            ]
        return message


def completion_of(choice: Choice, deltas: Sequence[Delta]) -> Completion:
    parts = joined_parts(deltas)
    job = choice.job
    return Completion(
        text_of(parts, Kind.TEXT),
        [delta.token_id for delta in deltas],
        str(deltas[-1].finish_reason),
        text_of(parts, Kind.REASONING),
        tuple(Call(new_call_id(), part.name, part.arguments(), part.text) for part in parts if part.name),
        None if job.logprobs is None else _listed(delta.token for delta in deltas if delta.token),
        None if job.prompt_logprobs is None else _listed(choice.scored_prompt()),
    )


def _listed(tokens: Iterable[Scored]) -> list[Scored]:
    """As plain data, which a caller can compare, print and pickle."""
    return [token if token.logprob is None else token._replace(top=list(token.top)) for token in tokens]
