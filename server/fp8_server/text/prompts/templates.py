"""Chat templates, rendered as transformers renders them. Importing transformers for this would take seconds."""

import json
import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fp8_loaders.files.settings import read_optional_json
from fp8_server.text.errors import ChatTemplateError

Json = dict[str, Any]

MAX_RENDER_SECONDS = 10.0
SAMPLE_SECONDS = 1.0  # For each of the samples that are rendered at start-up.
_MAX_CHARACTERS = 64_000_000
_NO_TEMPLATE = "this model has no chat template. Use /v1/completions, or pass --chat-template."
_deadline: ContextVar[float] = ContextVar("deadline")


class Ending(Enum):
    NEW_REPLY = auto()  # transformers' `add_generation_prompt`.
    CONTINUED = auto()  # Its `continue_final_message`.
    NOTHING = auto()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
        )
        environment.filters["tojson"] = _to_json
        tree = environment.parse(source)
        self.source = source
        self.variables = meta.find_undeclared_variables(tree)
        # Inside an `if`, Jinja only minds these when it gets there.
        self.unknown_filters = {node.name for node in tree.find_all(nodes.Filter)} - environment.filters.keys()
        for block in list(tree.find_all((nodes.For, nodes.Macro))):
            tick = nodes.Call(nodes.ImportedName(f"{__name__}._check_deadline"), [], [], None, None)
            block.body.insert(0, nodes.ExprStmt(tick).set_lineno(block.lineno))  # type: ignore[attr-defined]
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self._template: Template = environment.from_string(tree, globals={**helpers, **special_tokens})

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        ending: Ending = Ending.NEW_REPLY,
        variables: Mapping[str, Any] | None = None,
        seconds: float = MAX_RENDER_SECONDS,
    ) -> str:
        context = {"documents": None, **(variables or {})}
        context |= {"messages": messages, "tools": tools, "add_generation_prompt": ending is Ending.NEW_REPLY}
        if ending is not Ending.CONTINUED:
            return self._render(context, seconds)
        # Cut at a marker. The space after it shows whether this template trims messages.
        marker = secrets.token_hex(16)
        last = messages[-1] | {"content": f"{messages[-1]['content'] or ''}{marker} "}
        prompt, found, rest = self._render(context | {"messages": [*messages[:-1], last]}, seconds).rpartition(marker)
        if not found:
            raise ChatTemplateError("the template drops the last message, so it cannot be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, context: Json, seconds: float) -> str:
        _deadline.set(time.monotonic() + seconds)
        pieces = []
        length = 0
        try:
            for piece in self._template.generate(context):
                pieces.append(piece)
                length += len(piece)
                if length > _MAX_CHARACTERS:
                    raise TemplateError(f"the template wrote more than the limit of {_MAX_CHARACTERS} characters")
        except TimeoutError:
            raise ChatTemplateError(f"the template did not finish within the limit of {seconds:g} s") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ChatTemplateError(str(error)[:500] or type(error).__name__) from None
        return "".join(pieces)


class ChatTemplates:
    """A checkpoint's templates. A fault in them is kept for those who ask: it should not cost the other routes."""

    def __init__(self, folder: str | Path, replacement: str | None = None) -> None:
        self.compiled: dict[str, ChatTemplate] = {}  # By where each came from.
        self.faults: list[str] = []
        self._for_use: dict[str, ChatTemplate | str] = {}
        try:
            config = _read_config(Path(folder))
            sources = {"default": ("--chat-template", replacement)} if replacement else _sources(Path(folder), config)
        except (OSError, ValueError, KeyError, TypeError) as error:
            self._keep_fault("default", f"this model's chat template cannot be loaded: {error}")
            return
        for use, (origin, source) in sources.items():
            try:
                self._for_use[use] = self.compiled[origin] = ChatTemplate(source, _special_tokens(config))
            except (TemplateError, TypeError, SyntaxError, RecursionError) as error:
                line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
                self._keep_fault(use, f"the chat template in {origin} cannot be loaded: {line}{error}")

    def get(self, for_tools: bool) -> ChatTemplate:
        found = (for_tools and self._for_use.get("tool_use")) or self._for_use.get("default", _NO_TEMPLATE)
        if isinstance(found, str):
            raise ChatTemplateError(found)
        return found

    def _keep_fault(self, use: str, fault: str) -> None:
        self._for_use[use] = fault
        self.faults.append(fault)


def _read_config(folder: Path) -> Json:
    return read_optional_json(folder / "special_tokens_map.json") | read_optional_json(folder / "tokenizer_config.json")


def _sources(folder: Path, config: Json) -> dict[str, tuple[str, str]]:
    """For each use, where its template is and its text."""
    origin = "tokenizer_config.json" if config.get("chat_template") else "chat_template.json"
    stored = config.get("chat_template") or read_optional_json(folder / origin).get("chat_template")
    listed = {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else {"default": stored}
    sources = {}
    for use, path in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
        if (folder / path).is_file():
            sources[use] = path, (folder / path).read_text(encoding="utf-8-sig")
        elif source := listed.get(use):
            sources[use] = f"{origin} ({use})", source
    return sources


def _special_tokens(config: Json) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    tokens = {name: token for name, token in config.items() if name.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _check_deadline() -> None:
    """Begins every loop's body and every macro, since a thread cannot be stopped from outside."""
    if time.monotonic() > _deadline.get():
        raise TimeoutError


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys; models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
