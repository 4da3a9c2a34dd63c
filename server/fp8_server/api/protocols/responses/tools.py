"""The tools of a Responses request. The model sees each of them as a plain function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Discriminator, Field, Tag

from fp8_server.api.http.service import loggable
from fp8_server.text import tools
from fp8_server.text.errors import ToolError, quoted
from fp8_server.text.schema import Items, Schema
from fp8_server.text.tools import Tool

CUSTOM_KEY = "input"  # The one parameter of a tool that takes free text.

_Name = Annotated[str, Field(min_length=1, max_length=127)]  # Two of them must fit in a function's name.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}


class ToolReference(Schema):
    name: _Name
    namespace: _Name | None = None

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class FunctionTool(Schema):
    without_effect = ("defer_loading", "output_schema")

    type: Literal["function"]
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def as_function(self, name: str) -> Tool:
        return Tool.of(name, self.description, self.parameters, self.strict)


class CustomFormat(Schema):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Schema):
    without_effect = ("defer_loading",)

    type: Literal["custom"]
    name: _Name
    description: str | None = None
    format: CustomFormat | None = None

    def as_function(self, name: str) -> Tool:
        description = self.description or ""
        if self.format and self.format.definition:
            description += f"\n`{CUSTOM_KEY}` must fit this grammar:\n{self.format.definition}"
        return Tool.of(name, description, _CUSTOM_PARAMETERS)


class NamespaceTool(Schema):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(Schema):
    """One that the server would have to run, such as `web_search`."""

    model_config = ConfigDict(extra="allow")

    type: str


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in ("function", "custom", "namespace") else "hosted"


DeclaredTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class ChosenTool(ToolReference):
    type: Literal["function", "custom"]


class ChosenTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool]


ToolChoice = Literal["auto", "none", "required"] | Annotated[ChosenTool | ChosenTools, Field(discriminator="type")]


class Offered(NamedTuple):
    """A function that the model sees, and what the client calls it."""

    function: Tool
    reference: ToolReference
    is_custom: bool


def offered_tools(declared: Sequence[DeclaredTool], warn: Callable[[str], None]) -> dict[str, Offered]:
    """By the name that the model writes."""
    offered: dict[str, Offered] = {}
    for reference, tool in _flattened(declared, warn):
        name = reference.flat_name
        if name in offered:
            raise ToolError(f"two tools have the name {quoted(name)}")
        offered[name] = Offered(tool.as_function(name), reference, isinstance(tool, CustomTool))
    return offered


def _flattened(
    declared: Sequence[DeclaredTool], warn: Callable[[str], None]
) -> Iterator[tuple[ToolReference, FunctionTool | CustomTool]]:
    for tool in declared:
        match tool:
            case HostedTool():  # Codex sends some unasked, so they cannot be refused.
                warn(f"A request has the hosted tool {loggable(tool.type)}, which is left out of the prompt.")
            case NamespaceTool():
                yield from ((ToolReference(name=each.name, namespace=tool.name), each) for each in tool.tools)
            case _:
                yield ToolReference(name=tool.name), tool


def chat_choice(choice: ToolChoice) -> tools.ToolChoice:
    match choice:
        case ChosenTool():
            return tools.named_tool(choice.flat_name)
        case ChosenTools():
            subset = tools.ToolSubset(
                mode=choice.mode, tools=[tools.named_tool(each.flat_name) for each in choice.tools]
            )
            return tools.AllowedTools(type="allowed_tools", allowed_tools=subset)
    return choice
