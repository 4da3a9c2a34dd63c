"""The tools of a request, and how a model calls them if its template shows no format that we know.

Such a call is written as `{"name": "...", "arguments": {...}}`, in two generations. The first picks a name, or
`no_tool` if the model may answer in words. The second writes the arguments under that tool's schema.
"""

import contextlib
import json
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from fp8_server.text import grammars
from fp8_server.text.errors import InputError, ToolError, quoted
from fp8_server.text.events import Kind, Part
from fp8_server.text.replies.formats import CallFormat
from fp8_server.text.replies.values import parameter_types
from fp8_server.text.schema import Items, Schema

MAX_TOOLS = 512
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Built = TypeVar("Built")

_NO_TOOL = "no_tool"
_INSTRUCTION = 'Reply with a call to the most suitable of these tools, as {"name": ..., "arguments": ...}.'
_NO_PARAMETERS = {"type": "object", "properties": {}}


class FunctionName(Schema):
    name: ToolName


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] = Field(default=_NO_PARAMETERS, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool = False

    def enforce(self, build: Callable[[dict[str, Any], bool], Built]) -> Built:
        """`build(schema, lenient)` for the fullest schema that it takes. Only a strict tool's may be refused."""
        schema = {"type": "object"} | self.parameters
        if self.strict:
            try:
                return build(grammars.read_schema(schema), False)
            except InputError as error:
                raise InputError(f"the strict tool {quoted(self.name)}: {error}") from None
        for attempt in schema, _types_only(schema):
            with contextlib.suppress(InputError):
                return build(grammars.read_schema(attempt), True)
        return build({"type": "object"}, True)


def _types_only(schema: dict[str, Any]) -> dict[str, Any]:
    properties = {key: {"type": sorted(types)} if types else {} for key, types in parameter_types(schema).items()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        if isinstance(data, dict):
            tool._as_sent = data
        return tool

    @classmethod
    def of(cls, name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool = False) -> Self:
        function = {"name": name, "description": description, "parameters": parameters or _NO_PARAMETERS}
        tool = cls.model_validate({"type": "function", "function": function})
        tool.function.strict = strict
        return tool

    def for_template(self) -> dict[str, Any]:
        """With its keys as they were sent, so that the prompt is the one that transformers renders."""
        sent = self._as_sent["function"].items()
        function = {"parameters" if key == "arguments" else key: value for key, value in sent if value is not None}
        return self._as_sent | {"type": "function", "function": function}


class NamedTool(Schema):
    without_effect = ("type",)

    function: FunctionName


class ToolSubset(Schema):
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = str | NamedTool | AllowedTools


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def named_tool(name: str) -> NamedTool:
    return NamedTool(function=FunctionName(name=name))


class Toolbox:
    """The tools that one request shows to the model, and the functions among them that it may call."""

    def __init__(self, tools: list[Tool], choice: ToolChoice = "auto", parallel: bool = False) -> None:
        if isinstance(choice, AllowedTools):
            allowed = {each.function.name for each in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool.function.name in allowed]
            choice = choice.allowed_tools.mode
        by_name = {tool.function.name: tool.function for tool in tools}
        if len(tools) > MAX_TOOLS:
            raise ToolError(f"a request may have {MAX_TOOLS} tools. Given: {len(tools)}")
        if len(by_name) < len(tools):
            raise ToolError("two tools have the same name")
        if choice == "required" and not tools:
            raise ToolError("`tool_choice` is `required`, but `tools` is empty")
        self.tools = [] if choice == "none" else tools
        self.functions = [tool.function for tool in self.tools]
        self.may_decline = choice == "auto"
        self.parallel = parallel
        if choice not in ("auto", "none", "required"):
            name = choice if isinstance(choice, str) else choice.function.name
            if name not in by_name:
                raise ToolError(f"`tool_choice` names {quoted(name)}, which is not in `tools`")
            self.functions = [by_name[name]]
            self.parallel = False

    def options(self) -> list[Tool]:
        """What a model without a format of its own picks from."""
        if any(function.name == _NO_TOOL for function in self.functions):
            raise ToolError(f"the name `{_NO_TOOL}` is reserved. Rename that tool.")
        options = [Tool.of(each.name, each.description, each.parameters) for each in self.functions]
        decline = Tool.of(_NO_TOOL, "Use this to answer in words, when no other tool is needed.", None)
        return [*options, decline] if self.may_decline else options

    def openings(self) -> dict[str, Function | None]:
        """How each of the options begins, and the function that it calls."""
        openings: dict[str, Function | None] = {_opening(each.name): each for each in self.functions}
        return openings | {_opening(_NO_TOOL): None} if self.may_decline else openings


def in_words(tools: list[Tool], wording: str | None, calls: CallFormat | None) -> str:
    """The tools, for a template that has no place for them."""
    if calls and not wording:
        example = f"{calls.head('NAME')}ARGUMENTS{calls.after_call}{calls.closing}"
        wording = f"You may call the tools below. A call is written like this:\n{example}"
    listed = (json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
    return "\n".join([wording or _INSTRUCTION, *listed])


def _opening(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments":'


class OpenedCall:
    """Cuts a call's arguments, as they come, out of the space before them and the call's own closing brace."""

    is_reasoning = False
    done = False
    whole_calls = 1

    def __init__(self, name: str) -> None:
        self._unsent_name: str | None = name
        self._begun = False
        self._held = ""

    def push(self, text: str) -> list[Part]:
        text = self._held + (text if self._begun else text.lstrip())
        self._begun = self._begun or bool(text)
        self._held = "}" if text.endswith("}") else ""
        piece = Part(Kind.CALL, text.removesuffix("}"), self._unsent_name)
        self._unsent_name = None
        return [piece]

    def passes(self, text: str) -> Kind | None:
        return None

    def close(self, cut: bool) -> list[Part]:
        return []
