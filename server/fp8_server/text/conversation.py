"""From a conversation to the jobs that answer it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError, from_json

from fp8_server.text import grammars
from fp8_server.text.errors import InputError
from fp8_server.text.jobs import Job
from fp8_server.text.schema import Items, Schema
from fp8_server.text.templates import ChatTemplates
from fp8_server.text.tools import FunctionName, Toolbox
from fp8_server.text.vocabulary import Vocabulary

# Makes one choice's job from a prompt and the most tokens to generate, which is None for the room that is left.
MakeJob = Callable[[list[int], int | None], Job]


class TextPart(Schema):
    type: str = Field(json_schema_extra={"const": "text"})
    text: str

    @field_validator("type")
    @classmethod
    def _refuse_other_media(cls, kind: str) -> str:
        if kind != "text":
            raise PydanticCustomError("text_only", "this model is served for its text only. Send only `text` parts")
        return kind


class CalledFunction(FunctionName):
    arguments: str | dict[str, Any] = "{}"

    def parsed(self) -> dict[str, Any]:
        """Templates expect an object where the API has JSON text. A call that was cut short stays text."""
        try:
            arguments = from_json(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except ValueError:
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Schema):
    id: str | int = ""
    function: CalledFunction


class Message(Schema):
    role: str
    content: str | Items[TextPart] = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)

    def for_template(self, knows_tool_calls: bool) -> dict[str, Any]:
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message |= {"role": "system" if self.role == "developer" else self.role, "content": self.text}
        calls = [{"id": call.id, "type": "function", "function": call.function.parsed()} for call in self.tool_calls]
        if calls:
            message["tool_calls"] = calls
            if not knows_tool_calls:
                message["content"] += "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
        return message


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    toolbox: Toolbox
    tool_prompt: str | None = None  # Introduces the tools, if the template does not.

    def encode(self, templates: ChatTemplates, vocabulary: Vocabulary, with_tools: bool = False) -> list[int]:
        template = templates.get(for_tools=with_tools)
        messages = [message.for_template(template.knows_tool_calls) for message in self.messages]
        tools = self.toolbox.descriptions() if with_tools and template.knows_tools else None
        if with_tools and not template.knows_tools:
            asker = next((message for message in reversed(messages) if message["role"] != "assistant"), messages[-1])
            asker["content"] += self.toolbox.instruction(self.tool_prompt)
        return vocabulary.encode(template.render(messages, tools), add_special_tokens=False)


class ToolTurn:
    """A reply that may call a tool. Run `picking_job` if there are several `openings`, and then `reply_job`."""

    def __init__(self, conversation: Conversation, templates: ChatTemplates, vocabulary: Vocabulary) -> None:
        # All are checked now, so that a bad schema is refused whichever tool the model would pick.
        self._grammars = {each.name: each.arguments_grammar() for each in conversation.toolbox.functions}
        self.openings = conversation.toolbox.openings()
        self.prompt = conversation.encode(templates, vocabulary, with_tools=True)
        self._picking_grammar = grammars.one_of(self.openings)
        # Choices with the same opening share one list, so that their prompt is counted once.
        self._plain_prompt = cache(lambda: conversation.encode(templates, vocabulary))
        self._call_prompt = cache(lambda opening: self.prompt + vocabulary.encode(opening, add_special_tokens=False))

    def picking_job(self, make_job: MakeJob) -> Job:
        """Its text is one of the openings."""
        return replace(_held_to(self._picking_grammar, make_job(self.prompt, None)), logprobs=None)

    def reply_job(self, make_job: MakeJob, opening: str, max_tokens: int | None) -> Job:
        if opening not in self.openings:
            raise InputError("the prompt leaves no room for a tool call. Shorten it, or raise --max-total-tokens.")
        function = self.openings[opening]
        if function is None:
            return make_job(self._plain_prompt(), max_tokens)
        job = _held_to(self._grammars[function.name], make_job(self._call_prompt(opening), None))
        budget = min(job.max_new_tokens, max_tokens or job.max_new_tokens)
        return replace(job, max_new_tokens=budget, tool_name=function.name)


def _held_to(grammar: str, job: Job) -> Job:
    return replace(job, sampling=replace(job.sampling, grammar=grammar), stop=())  # A stop would cut the JSON.
