"""Fitting a conversation to what its template accepts, so that no message is refused for its place, or lost.

Templates are asked, by rendering samples at start-up. A conversation that a template takes as it is stays as it is.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json

from fp8_server.text.errors import ChatTemplateError, quoted
from fp8_server.text.prompts.ids import CallIds, IdStyle
from fp8_server.text.prompts.messages import CalledFunction, Message, call_of
from fp8_server.text.prompts.templates import MAX_RENDER_SECONDS, SAMPLE_SECONDS, ChatTemplate, Ending, Json
from fp8_server.text.tools import Tool

SAMPLE_NAME = "sample_function"
SAMPLE_ARGUMENTS = {"sample_key": "sample value"}

_SAMPLE_PARAMETERS = {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}}
_ROLES = {"developer": "system", "function": "tool"}


class _CallStyle(NamedTuple):
    """How a template wants earlier calls."""

    no_content: bool  # None, not an empty string.
    text_arguments: bool
    ids: IdStyle


class Fitter:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.knows_tools = "tools" in template.variables
        self._tools = (
            [Tool.of(SAMPLE_NAME, "A sample.", _SAMPLE_PARAMETERS).for_template()] if self.knows_tools else None
        )
        self._style: _CallStyle | None = None
        self.sample_call = ""  # A conversation that ends in a call, if the template shows calls.
        self._find_call_style()
        self._takes_system = self._shows("system", "user")
        self._takes_later_system = self._shows("user", "assistant", "system", "user")
        self._takes_twice = {
            "system": self._shows("system", "system", "user"),
            "user": self._shows("user", "user"),
            "assistant": self._shows("user", "assistant", "assistant", "user"),
        }
        self._takes_results = self._shows("user", "call", "tool")
        self._takes_user_after_result = self._shows("user", "call", "tool", "user")
        self._takes_parallel_calls = self._shows("user", "calls", "tool", "tool")
        self._takes_text_arguments = self._shows("user", "cut call")
        self._parts_text_from_calls = not self._shows("user", "text and call", "tool") and self._shows(
            "user", "assistant", "call", "tool", "assistant", "user"
        )
        self._wants_thinking_parts = self._reads_only_thinking_parts()
        bare_tool = {"type": "function", "function": {"name": SAMPLE_NAME}}
        self._takes_bare_tools = self._try(self._sample("user"), [bare_tool]) is not None

    def tools(self, tools: Sequence[Tool]) -> list[Json]:
        listed = [tool.for_template() for tool in tools]
        if not self._takes_bare_tools:
            for entry, tool in zip(listed, tools, strict=True):
                entry["function"].setdefault("description", "")
                entry["function"].setdefault("parameters", tool.function.parameters)
        return listed

    def fit(self, messages: Sequence[Message], tools: list[Json] | None) -> list[Json]:
        fitted = self._arranged(self._with_known_roles(self._all_plain(messages)))
        if lost := self._lost(fitted, tools):
            for index in lost:
                if fitted[index]["role"] in ("system", "tool"):
                    fitted[index] = {"role": "user", "content": fitted[index]["content"]}
            fitted = self._merged(fitted)
            for index in self._lost(fitted, tools):
                raise ChatTemplateError(
                    f"the template would leave out a message with the role {quoted(fitted[index]['role'])}. "
                    "Use the roles system, user, assistant and tool."
                )
        return [*map(_with_thinking_part, fitted[:-1]), *fitted[-1:]] if self._wants_thinking_parts else fitted

    def _all_plain(self, messages: Sequence[Message]) -> list[Json]:
        ids = CallIds(self._style.ids if self._style else IdStyle.AS_SENT)
        return [self._plain(message, ids) for message in messages]

    def _plain(self, message: Message, ids: CallIds) -> Json:
        plain: Json = {"role": _ROLES.get(message.role, message.role), "content": message.text}
        if message.name is not None:
            plain["name"] = message.name
        if message.tool_call_id is not None:
            plain["tool_call_id"] = ids.of_result(message.tool_call_id)
        if message.reasoning:
            plain |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if not message.tool_calls:
            return plain
        plain["tool_calls"] = [
            {"id": ids.of_call(call), "type": "function", "function": self._function(call.function)}
            for call in message.tool_calls
        ]
        if self._style is None:
            plain["content"] += "\n".join(_to_json(call["function"]) for call in plain.pop("tool_calls"))
        elif self._style.no_content:
            plain["content"] = message.text or None
        return plain

    def _function(self, function: CalledFunction) -> Json:
        arguments = function.arguments or "{}"
        if self._style and self._style.text_arguments:
            return {
                "name": function.name,
                "arguments": arguments if isinstance(arguments, str) else _to_json(arguments),
            }
        parsed = _parsed(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(parsed, dict):  # The call was cut short.
            parsed = arguments if self._takes_text_arguments else {"arguments": arguments}
        return {"name": function.name, "arguments": parsed}

    def _with_known_roles(self, messages: list[Json]) -> list[Json]:
        """What the template has no place for, the user says, at the same point of the conversation."""
        is_leading = True
        for message in messages:
            is_leading = is_leading and message["role"] == "system"
            takes_system = self._takes_system if is_leading else self._takes_later_system
            if not {"system": takes_system, "tool": self._takes_results}.get(message["role"], True):
                message["role"] = "user"
        return messages

    def _arranged(self, messages: list[Json]) -> list[Json]:
        messages = self._merged(messages)
        if not self._takes_parallel_calls and self._takes_results:
            messages = list(_one_call_a_turn(messages))
        return list(self._text_before_calls(messages)) if self._parts_text_from_calls else messages

    def _merged(self, messages: list[Json]) -> list[Json]:
        groups: list[list[Json]] = []
        for message in messages:
            if groups and self._must_join(groups[-1], message):
                groups[-1].append(message)
            else:
                groups.append([message])
        return [_joined(group) for group in groups]

    def _must_join(self, group: list[Json], message: Json) -> bool:
        if (group[0]["role"], message["role"]) == ("tool", "user"):
            return not self._takes_user_after_result
        is_repeat = group[0]["role"] == message["role"] and "tool_calls" not in group[-1]
        return is_repeat and not self._takes_twice.get(message["role"], True)

    def _text_before_calls(self, messages: list[Json]) -> Iterator[Json]:
        for message in messages:
            if message["content"] and "tool_calls" in message:
                yield {key: value for key, value in message.items() if key != "tool_calls"}
                yield self._without_text(message["tool_calls"])
            else:
                yield message

    def _without_text(self, calls: list[Json]) -> Json:
        return {
            "role": "assistant",
            "content": None if self._style and self._style.no_content else "",
            "tool_calls": calls,
        }

    def _lost(self, messages: list[Json], tools: list[Json] | None) -> list[int]:
        """The messages whose text the template would drop. If it refuses them all, rendering them will say why."""
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return []
        missing = self._missing(messages, tools and tools[:1], MAX_RENDER_SECONDS) or []
        return [index for index in missing if "tool_calls" not in messages[index]]

    def _missing(self, messages: list[Json], tools: list[Json] | None, seconds: float) -> list[int] | None:
        """Which messages do not show, when each one's text is a mark. None if the template refuses them."""
        marks = {index: f"mark{index}mark" for index, message in enumerate(messages) if message["content"]}
        marked = [each | {"content": marks.get(index, each["content"])} for index, each in enumerate(messages)]
        text = self._try(marked, tools, seconds)
        if text is None:
            return None
        shown = set(re.findall(r"mark\d+mark", text.lower()))
        return [index for index, mark in marks.items() if mark not in shown]

    def _try(self, messages: list[Json], tools: list[Json] | None, seconds: float = SAMPLE_SECONDS) -> str | None:
        try:
            return self.template.render(messages, tools, Ending.NOTHING, seconds=seconds)
        except ChatTemplateError:
            return None

    def _shows(self, *kinds: str) -> bool:
        uses_tools = any("call" in kind for kind in kinds)
        return self._missing(self._sample(*kinds), self._tools if uses_tools else None, SAMPLE_SECONDS) == []

    def _sample(self, *kinds: str) -> list[Json]:
        first, second = (call_of(f"call_{index}", SAMPLE_NAME, SAMPLE_ARGUMENTS) for index in range(2))
        results = (Message(role="tool", content="x", tool_call_id=call.id) for call in (first, second))
        calls = {"call": [first], "cut call": [first], "text and call": [first], "calls": [first, second]}
        messages = []
        for kind in kinds:
            if kind in calls:
                message = Message(role="assistant", content="x" if "text" in kind else "", tool_calls=calls[kind])
            else:
                message = next(results) if kind == "tool" else Message(role=kind, content="x")
            messages.append(message)
        sample = self._all_plain(messages)
        if kinds[-1] == "cut call" and self._style:
            sample[-1]["tool_calls"][0]["function"]["arguments"] = "{"
        return sample

    def _find_call_style(self) -> None:
        styles = itertools.product((False, True), (False, True), (IdStyle.AS_SENT, IdStyle.SHORT))
        (value,) = SAMPLE_ARGUMENTS.values()
        for style in itertools.starmap(_CallStyle, styles) if "tool_calls" in self.template.source else ():
            text = self._sample_call_in(style)
            if value in text and repr(SAMPLE_ARGUMENTS) not in text:
                self.sample_call = self._sample_call_in(style._replace(ids=self._find_ids(style, text)))
                return
        self._style = None

    def _sample_call_in(self, style: _CallStyle) -> str:
        self._style = style
        return self._try(self._sample("user", "call"), self._tools) or ""

    def _find_ids(self, style: _CallStyle, sample_call: str) -> IdStyle:
        listing = self._try(self._sample("user"), self._tools) or ""
        if sample_call.count(SAMPLE_NAME) == listing.count(SAMPLE_NAME) or f"functions.{SAMPLE_NAME}:" in sample_call:
            return IdStyle.NAMED  # The id stands in the name's place.
        for ids in style.ids, IdStyle.SHORT:  # Some templates check only the ids of results.
            self._style = style._replace(ids=ids)
            if self._shows("user", "call", "tool"):
                return ids
        return style.ids

    def _reads_only_thinking_parts(self) -> bool:
        sample = self._all_plain(
            [Message(role="user", content="x"), Message(role="assistant", content="x", reasoning=SAMPLE_NAME)]
        )
        in_parts = self._try([sample[0], _with_thinking_part(sample[1])], None) or ""
        return f"]{SAMPLE_NAME}[" in in_parts and SAMPLE_NAME not in (self._try(sample, None) or "")


@lru_cache(maxsize=2)  # A checkpoint has at most two templates.
def fitter_for(template: ChatTemplate) -> Fitter:
    return Fitter(template)


def _with_thinking_part(message: Json) -> Json:
    """Mistral's way to hand reasoning back."""
    if "reasoning" not in message:
        return message
    parts = [{"type": "thinking", "thinking": message["reasoning"]}, {"type": "text", "text": message["content"] or ""}]
    return message | {"content": parts}


def _joined(group: list[Json]) -> Json:
    if len(group) == 1:
        return group[0]
    content = "\n\n".join(message["content"] for message in group if message["content"])
    return group[0] | group[-1] | {"role": group[0]["role"], "content": content}


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    """Each further call of a turn becomes a turn of its own, just before its result."""
    waiting: dict[Any, Json] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        elif (call_id := message.get("tool_call_id")) in waiting:
            yield waiting.pop(call_id)
        first, *others = message.get("tool_calls") or [None]
        for index, call in enumerate(others):
            key = (call["id"], index) if call["id"] in waiting else call["id"]
            waiting[key] = {"role": "assistant", "content": "", "tool_calls": [call]}
        yield message | {"tool_calls": [first]} if others else message
    yield from waiting.values()


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
