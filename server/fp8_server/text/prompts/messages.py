"""A conversation's messages, in the form of OpenAI's chat API. The other protocols translate to it."""

from typing import Annotated, Any

from pydantic import AliasChoices, Field

from fp8_server.text.schema import Items, Schema, only_types, refused
from fp8_server.text.tools import FunctionName


class TextPart(Schema):
    without_effect = ("cache_control",)

    type: Annotated[str, only_types("text")] = Field(json_schema_extra={"const": "text"})
    text: str


class CalledFunction(FunctionName):
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Schema):
    without_effect = ("type", "index")

    id: str | int = ""
    function: CalledFunction


class Message(Schema):
    without_effect = ("annotations", "cache_control", "parsed")

    role: str = Field(max_length=256)
    content: str | Items[TextPart] = ""
    reasoning: str = Field(default="", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    name: str | None = None
    tool_calls: Items[ToolCall] = Field(default=[])
    tool_call_id: str | int | None = None
    function_call: Annotated[Any, refused("Send `tool_calls`")] = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


def call_of(call_id: str, name: str, arguments: str | dict[str, Any]) -> ToolCall:
    return ToolCall(id=call_id, function=CalledFunction(name=name, arguments=arguments))
