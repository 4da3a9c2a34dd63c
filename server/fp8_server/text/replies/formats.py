"""The formats of tool calls and reasoning, as data. A new one is an entry in one of the two tables here.

Fixed texts are spelled as the model's template writes them. The parser is lenient about their white space.
"""

# ruff: noqa: RUF001

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

from fp8_server.text.errors import quoted


@dataclass(frozen=True, slots=True)
class JsonCall:
    """The name and the arguments are members of one JSON object."""

    arguments_key: str = "arguments"


@dataclass(frozen=True, slots=True)
class ObjectCall:
    """The name, and then the arguments as an object."""

    after_name: str
    quote: str | None = None  # None for JSON. Otherwise keys are bare, and strings lie unescaped between two of these.
    before_id: str = ""  # Introduces an id of the model's own after the name, which is skipped.
    numbered: bool = False  # A colon and a number follow the name.


@dataclass(frozen=True, slots=True)
class TaggedCall:
    """The name, and then each argument between tags. Strings are bare, so a value's type comes from the schema."""

    after_name: str
    before_key: str
    after_key: str
    after_value: str
    after_json_key: str | None = None  # If set, this marks a value as JSON, and `after_key` marks it as a string.
    padding: str = ""  # On each side of a value.
    line_end: str = ""  # After each argument.


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are `opening`, then `before_call` `call` `after_call` for each, parted by `separator`, then `closing`."""

    names: tuple[str, ...]  # For --tool-call-parser, as vLLM has them.
    signature: str  # Only templates of this format, or of one above it in the table, hold this.
    call: JsonCall | ObjectCall | TaggedCall
    before_call: str = ""
    after_call: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    preamble: str = ""  # May come before a call that has no marker.
    ending: str = ""  # After a call, this ends the reply.

    @property
    def marker(self) -> str:
        """What begins the calls. Without one, a call is the whole reply."""
        return next(iter(words_of(self.opening + self.before_call)), "")

    def head(self, name: str) -> str:
        """A first call, up to its arguments."""
        if isinstance(self.call, JsonCall):
            return f'{self.opening}{self.before_call}{{"name": "{name}", "{self.call.arguments_key}": '
        number = ":0" if isinstance(self.call, ObjectCall) and self.call.numbered else ""
        return f"{self.opening}{self.before_call}{name}{number}{self.call.after_name}"

    def fixed_texts(self) -> list[str]:
        own = [self.opening, self.before_call, self.after_call, self.closing, self.ending]
        match self.call:
            case ObjectCall() as call:
                return [*own, call.after_name, call.quote or "", call.before_id]
            case TaggedCall() as call:
                return [*own, call.after_name, call.before_key, call.after_key, call.after_value]
        return own


@dataclass(frozen=True, slots=True)
class Envelope:
    """A reply is a run of messages, each to a recipient: the model itself, which is reasoning, the user or a tool."""

    start: str  # Of a message. The prompt holds the first one's.
    before_recipient: str
    after_recipient: str
    end: str  # Of a message that another follows.
    reasoner: str = "self"
    user: str = "user"

    def header(self, recipient: str) -> str:
        return f"{self.before_recipient}{recipient}{self.after_recipient}"

    @property
    def between(self) -> str:
        return self.end + self.start

    def fixed_texts(self) -> list[str]:
        return [self.start, self.after_recipient, self.end]


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    names: tuple[str, ...]  # For --reasoning-parser, as vLLM has them.
    opening: str
    closing: str
    label: str = ""  # Follows the opening marker.
    envelope: Envelope | None = None


@cache
def words_of(fixed_text: str) -> tuple[str, ...]:
    """The parts of a fixed text between which white space may come."""
    return tuple(word for word in re.split(r"\s+|(?=<)|(?<=[>\]])", fixed_text) if word)


def _dsml(name: str, block: str, space: str = "") -> CallFormat:
    tag = f"｜DSML｜{space}"
    return CallFormat(
        (name,),
        signature=f"{tag}{block}",
        call=TaggedCall(
            after_name='">\n',
            before_key=f'<{tag}parameter name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            after_value=f"</{tag}parameter>",
            line_end="\n",
        ),
        opening=f"<{tag}{block}>\n",
        before_call=f'<{tag}invoke name="',
        after_call=f"</{tag}invoke>",
        separator="\n",
        closing=f"\n</{tag}{block}>",
    )


_GLM_45 = CallFormat(
    ("glm45", "poolside_v1"),
    signature="</arg_key>\n",
    call=TaggedCall("\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", line_end="\n"),
    before_call="<tool_call>",
    after_call="</tool_call>",
    separator="\n",
)
_DEEPSEEK_31 = CallFormat(
    ("deepseek_v31",),
    signature="<｜tool▁calls▁begin｜>",
    call=ObjectCall("<｜tool▁sep｜>"),
    opening="<｜tool▁calls▁begin｜>",
    before_call="<｜tool▁call▁begin｜>",
    after_call="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)

CALL_FORMATS = (
    CallFormat(
        ("qwen3_coder", "qwen3_xml"),
        signature="<function=",
        call=TaggedCall(">\n", "<parameter=", ">", "</parameter>", padding="\n", line_end="\n"),
        before_call="<tool_call>\n<function=",
        after_call="</function>\n</tool_call>",
        separator="\n",
    ),
    _GLM_45,
    replace(
        _GLM_45,
        names=("glm47", "poolside_v1"),
        signature="<arg_key>",
        call=TaggedCall("", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
        separator="",
    ),
    CallFormat(
        ("minimax_m2",),
        signature="<minimax:tool_call>",
        call=TaggedCall('">\n', '<parameter name="', '">', "</parameter>", line_end="\n"),
        opening="<minimax:tool_call>\n",
        before_call='<invoke name="',
        after_call="</invoke>",
        separator="\n",
        closing="\n</minimax:tool_call>",
    ),
    CallFormat(
        ("muse_glimmer",),
        signature="<atem:function_calls>",
        call=TaggedCall('">\n', '<atem:parameter name="', '">', "</atem:parameter>", line_end="\n"),
        opening="<atem:function_calls>\n",
        before_call='<atem:invoke name="',
        after_call="</atem:invoke>",
        separator="\n",
        closing="\n</atem:function_calls>",
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v41", "calls", space=" "),
    replace(
        _DEEPSEEK_31,
        names=("deepseek_v3",),
        signature="```<｜tool▁call▁end｜>",
        call=ObjectCall("\n```json\n"),
        before_call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_call="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    _DEEPSEEK_31,
    CallFormat(
        ("kimi_k2",),
        signature="<|tool_calls_section_begin|>",
        call=ObjectCall("<|tool_call_argument_begin|>", numbered=True),
        opening="<|tool_calls_section_begin|>",
        before_call="<|tool_call_begin|>functions.",
        after_call="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    CallFormat(
        ("gemma4",),
        signature="<|tool_call>",
        call=ObjectCall("", quote='<|"|>'),
        before_call="<|tool_call>call:",
        after_call="<tool_call|>",
        ending="<|tool_response>",
    ),
    CallFormat(
        ("mistral",), signature="[ARGS]", call=ObjectCall("[ARGS]", before_id="[CALL_ID]"), before_call="[TOOL_CALLS]"
    ),
    CallFormat(
        ("mistral_list", "mistral"), "[TOOL_CALLS]", JsonCall(), opening="[TOOL_CALLS][", separator=", ", closing="]"
    ),
    CallFormat(
        ("nemotron_json",), "<TOOLCALL>", JsonCall(), opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"
    ),
    CallFormat(
        ("minimax",), "<tool_calls>", JsonCall(), opening="<tool_calls>\n", separator="\n", closing="\n</tool_calls>"
    ),
    CallFormat(
        ("hermes",), "<tool_call>", JsonCall(), before_call="<tool_call>\n", after_call="\n</tool_call>", separator="\n"
    ),
    CallFormat(
        ("llama3_json",), signature="Environment: ipython", call=JsonCall("parameters"), preamble="<|python_tag|>"
    ),
)

_THINK_NAMES = (
    "qwen3",
    "deepseek_r1",
    "deepseek_v3",
    "deepseek_v4",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "nemotron_v3",
    "poolside_v1",
)
_MUSE = Envelope("<|start|>assistant", " to=", "<|message|>", "<|eom|>")
REASONING_FORMATS = (
    ReasoningFormat(("muse_glimmer",), _MUSE.header(_MUSE.reasoner), _MUSE.between, envelope=_MUSE),
    ReasoningFormat(("gemma4",), "<|channel>", "<channel|>", label="thought\n"),
    ReasoningFormat(("mistral",), "[THINK]", "[/THINK]"),
    ReasoningFormat(("minimax_m3",), "<mm:think>", "</mm:think>"),
    ReasoningFormat(_THINK_NAMES, "<think>", "</think>"),
)

Format = TypeVar("Format", CallFormat, ReasoningFormat)


def named(formats: tuple[Format, ...], name: str, flag: str) -> list[Format]:
    """The formats that a parser's name stands for."""
    if found := [each for each in formats if name in each.names]:
        return found
    known = ", ".join(sorted({name for each in formats for name in each.names}))
    raise ValueError(f"{flag} is {quoted(name)}. Leave it out to go by the chat template, or use one of: {known}.")
