"""Tool calls for any model, whatever format it was trained on.

A call is written as `{"name": "...", "arguments": {...}}`, in two generations. The first picks a name, or `no_tool`
if the model may answer in words. The second writes the arguments under that tool's schema.
"""

import json
from typing import Any, Literal

from pydantic import AliasChoices, Field

from fp8_server.text import grammars
from fp8_server.text.errors import ToolError, quoted
from fp8_server.text.events import CallDelta
from fp8_server.text.schema import Schema

_NO_TOOL = "no_tool"
_INSTRUCTION = 'Reply with a call to the most suitable of these tools, as {"name": ..., "arguments": ...}.'


class FunctionName(Schema):
    name: str = Field(min_length=1, max_length=256)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] = Field(
        default={"type": "object", "properties": {}}, validation_alias=AliasChoices("parameters", "arguments")
    )

    def arguments_grammar(self) -> str:
        return grammars.from_schema({"type": "object"} | self.parameters, before=" ", after="}")


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Schema):
    function: FunctionName


class Toolbox:
    """The functions that one request may call."""

    def __init__(self, tools: list[Tool], choice: str | NamedTool) -> None:
        by_name = {tool.function.name: tool.function for tool in tools}
        if len(by_name) < len(tools):
            raise ToolError("two tools have the same name")
        if _NO_TOOL in by_name:
            raise ToolError(f"the name `{_NO_TOOL}` is reserved. Rename that tool.")
        self.may_decline = choice == "auto"
        self.functions = [] if choice == "none" else list(by_name.values())
        if choice == "required" and not tools:
            raise ToolError("`tool_choice` is `required`, but `tools` is empty")
        if choice not in ("auto", "none", "required"):
            name = choice if isinstance(choice, str) else choice.function.name
            if name not in by_name:
                raise ToolError(f"`tool_choice` names {quoted(name)}, which is not in `tools`")
            self.functions = [by_name[name]]

    def descriptions(self) -> list[dict[str, Any]]:
        """The tools as chat templates take them."""
        return [Tool(function=function).model_dump(exclude_none=True) for function in self._options()]

    def instruction(self, wording: str | None) -> str:
        """The tools in words, for a template that knows nothing of them."""
        listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in self.descriptions())
        return "\n".join(["", "", wording or _INSTRUCTION, *listed])

    def openings(self) -> dict[str, Function | None]:
        """How each possible reply begins, and the function that it calls."""
        return {_opening(each.name): None if each.name == _NO_TOOL else each for each in self._options()}

    def _options(self) -> list[Function]:
        decline = Function(name=_NO_TOOL, description="Use this to answer in words, when no other tool is needed.")
        return [*self.functions, decline] if self.may_decline else self.functions


def _opening(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments":'


class CallParser:
    """Cuts a call's arguments, as they come, out of the space before them and the call's own closing brace."""

    def __init__(self, name: str) -> None:
        self._unsent_name: str | None = name
        self._begun = False
        self._held = ""

    def push(self, text: str) -> CallDelta:
        text = self._held + (text if self._begun else text.lstrip())
        self._begun = self._begun or bool(text)
        self._held = "}" if text.endswith("}") else ""
        call = CallDelta(0, self._unsent_name, text.removesuffix("}"))
        self._unsent_name = None
        return call
