"""Chat templates, rendered as transformers renders them. Importing transformers for this would take seconds."""

import json
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fp8_loaders.files.settings import read_optional_json
from fp8_server.text.errors import ChatTemplateError

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
        )
        environment.filters["tojson"] = _to_json
        tree = environment.parse(source)
        self.knows_tools = "tools" in meta.find_undeclared_variables(tree)
        self.knows_tool_calls = "tool_calls" in source
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self._template: Template = environment.from_string(tree, globals=helpers | special_tokens)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """The prompt for the assistant's next message, or for the rest of it if the last message is its own."""
        last = messages[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            return self._render(messages, tools, add_generation_prompt=True)
        # Cut at a marker. The space after it shows whether this template trims messages.
        marker = secrets.token_hex(16)
        marked = [*messages[:-1], last | {"content": f"{last['content']}{marker} "}]
        prompt, found, rest = self._render(marked, tools, add_generation_prompt=False).rpartition(marker)
        if not found:
            raise ChatTemplateError("the template drops the last assistant message, so it cannot be continued")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None, add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ChatTemplateError(str(error)[:500] or type(error).__name__) from None


class ChatTemplates:
    """A checkpoint's templates, compiled on first use: a fault in them should not cost the other routes."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        self._compiled: dict[bool, ChatTemplate] = {}

    def get(self, for_tools: bool) -> ChatTemplate:
        if for_tools not in self._compiled:
            try:
                self._compiled[for_tools] = self._load(for_tools)
            except ChatTemplateError:
                raise
            except (TemplateError, OSError, ValueError, KeyError, TypeError) as error:
                raise ChatTemplateError(f"this model's chat template cannot be loaded: {error}") from None
        return self._compiled[for_tools]

    def _load(self, for_tools: bool) -> ChatTemplate:
        folder = self._folder
        config = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
            folder / "tokenizer_config.json"
        )
        stored = config.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template")
        sources = (
            {each["name"]: each["template"] for each in stored} if isinstance(stored, list) else {"default": stored}
        )
        for name, path in ("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja"):
            if (folder / path).is_file():
                sources[name] = (folder / path).read_text(encoding="utf-8-sig")
        source = (for_tools and sources.get("tool_use")) or sources.get("default")
        if not source:
            raise ChatTemplateError("this model has no chat template. Use /v1/completions, or add chat_template.jinja.")
        tokens = {name: token for name, token in config.items() if name.endswith("_token")}
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
        return ChatTemplate(source, {name: text for name, text in texts.items() if isinstance(text, str)})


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
