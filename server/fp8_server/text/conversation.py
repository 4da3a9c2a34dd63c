"""A conversation, and what is asked of its next turn. Every protocol translates to this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp8_server.text.fields.answers import Answer
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import Ending
from fp8_server.text.replies.parser import Shown
from fp8_server.text.tools import Toolbox


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    toolbox: Toolbox = field(default_factory=lambda: Toolbox([]))
    answer: Answer | None = None  # The form of a reply that is not a call.
    ending: Ending | None = None  # By default, a last message of the assistant's is continued.
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    documents: list[dict[str, Any]] | None = None
    effort: str | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    shown: Shown = Shown.APART
    tool_prompt: str | None = None  # Introduces the tools, if the template does not.
    add_special_tokens: bool = False
    truncate: int | None = None  # Keep this many of the prompt's last tokens.

    @property
    def is_constrained(self) -> bool:
        return self.answer is not None or bool(self.toolbox.functions)

    def resolved_ending(self) -> Ending:
        last = self.messages[-1]
        is_begun = last.role == "assistant" and not last.tool_calls
        return self.ending or (Ending.CONTINUED if is_begun else Ending.NEW_REPLY)
