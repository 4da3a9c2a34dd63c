"""The input items of a Responses request, and the messages that they stand for."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fp8_server.api.protocols.responses.tools import CUSTOM_KEY, DeclaredTool, ToolReference
from fp8_server.text.prompts.messages import Message, ToolCall, call_of
from fp8_server.text.schema import Items, Schema, only_types

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")


class ContentPart(Schema):
    without_effect = ("annotations", "logprobs")

    type: Annotated[str, only_types(*_TEXT_TYPES)]
    text: str = ""
    refusal: str = ""


Content = str | Items[ContentPart]


class _Item(Schema):
    without_effect: ClassVar[tuple[str, ...]] = ("id",)

    status: str | None = None


class MessageItem(_Item):
    without_effect = ("phase",)

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(_Item):
    without_effect = ("encrypted_content",)  # Another server's. Ours is in `content`.

    type: Literal["reasoning"]
    content: Items[ContentPart] = Field(default=[])
    summary: Items[ContentPart] = Field(default=[])


class CallItem(_Item, ToolReference):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: str = "{}"
    input: str = ""

    def call(self) -> ToolCall:
        is_custom = self.type == "custom_tool_call"
        return call_of(self.call_id, self.flat_name, {CUSTOM_KEY: self.input} if is_custom else self.arguments)


class ResultItem(_Item):
    without_effect = ("name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ToolsItem(_Item):
    without_effect = ("role",)

    type: Literal["additional_tools"]
    tools: Items[DeclaredTool]


def _with_type(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem
InputItem = Annotated[Item, Field(discriminator="type"), BeforeValidator(_with_type)]


def messages_of(items: Sequence[Item]) -> list[Message]:
    """Adjacent reasoning, text and calls are one turn of the assistant's."""
    messages = []
    spoken = (item for item in items if not isinstance(item, ToolsItem))
    for is_assistants, group in itertools.groupby(spoken, _is_assistants):
        if is_assistants:
            messages.append(_assistant_turn(list(group)))
            continue
        for item in group:
            if isinstance(item, ResultItem):
                messages.append(Message(role="tool", content=_text(item.output), tool_call_id=item.call_id))
            elif isinstance(item, MessageItem):
                messages.append(Message(role=item.role, content=_text(item.content)))
    return messages


def is_unfinished(item: Item) -> bool:
    """A last message that was cut short is continued."""
    return isinstance(item, MessageItem) and item.role == "assistant" and item.status in ("incomplete", "in_progress")


def _is_assistants(item: Item) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _assistant_turn(items: Sequence[Item]) -> Message:
    return Message(
        role="assistant",
        content="\n".join(_text(item.content) for item in items if isinstance(item, MessageItem)),
        reasoning="\n".join(_text(item.content or item.summary) for item in items if isinstance(item, ReasoningItem)),
        tool_calls=[item.call() for item in items if isinstance(item, CallItem)],
    )


def _text(content: str | Sequence[ContentPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)
