"""A user's file of plain text or JSON Lines, however it was saved, as documents."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from fp8_server.text.conversation import Conversation
from fp8_server.text.errors import ChatTemplateError
from fp8_server.text.prompts.fitting import fitter_for
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import ChatTemplates

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD = 'Each line must be a JSON object with "text", a string, or "messages", a list.'


class Document(NamedTuple):
    text: str
    is_chat: bool = False  # Its template has written the special tokens.


def read_documents(path: Path, templates: ChatTemplates) -> list[Document]:
    """Plain text is one document, and each line of JSON Lines another."""
    text = read_text(path)
    # Not splitlines, which also breaks at characters that a JSON string may hold. Joined files keep their marks.
    lines = (line.strip().lstrip("\N{BYTE ORDER MARK}") for line in text.split("\n"))
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise ValueError(f"{path} holds no text. Name a file of plain text or JSON Lines.")
    # Two lines are looked at, so that a fault in the first is reported and not taken for prose.
    if path.suffix.lower() not in _JSON_SUFFIXES and not any(_is_record(line) for _, line in numbered[:2]):
        return [Document(text)]
    documents = []
    for number, line in numbered:
        try:
            documents.append(_document(line, templates))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return documents


def read_text(path: Path) -> str:
    """Any Unicode encoding and line ends. No code page is guessed: statistical detectors also misread valid UTF-8."""
    try:
        content = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}. Name a text file.") from None
    except UnicodeDecodeError as error:
        line = len(re.split(r"\r\n?|\n", error.object[: error.start].decode(error.encoding, "replace")))
        raise ValueError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save the file as UTF-8, and unpack it "
            "if it is compressed."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: this is binary data, not text. Save the file as UTF-8.")
    return text


def _is_record(line: str) -> bool:
    try:
        return isinstance(record := json.loads(line), dict) and ("text" in record or "messages" in record)
    except (ValueError, RecursionError):
        return False


def _document(line: str, templates: ChatTemplates) -> Document:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error.msg}: column {error.colno}). {_RECORD}") from None
    except RecursionError:
        raise ValueError(f"this is nested too deeply. {_RECORD}") from None
    match record:
        case {"messages": [_, *_] as messages}:
            tools = record.get("tools")
            document = Document(_render(messages, tools if isinstance(tools, list) else None, templates), is_chat=True)
        case {"text": str(text)}:
            document = Document(text)
        case _:
            raise ValueError(f"there is neither text nor a message. {_RECORD}")
    if re.search("[\ud800-\udfff]", document.text):
        raise ValueError("an escape stands for half a character. Complete or remove it.")
    return document


def _render(messages: Any, tools: list[Any] | None, templates: ChatTemplates) -> str:
    """As the chat route would, so that the model sees what it will see in service."""
    try:
        parsed = [Message.model_validate(message) for message in messages]
        fitter = fitter_for(templates.get(for_tools=bool(tools)))
        return fitter.template.render(fitter.fit(parsed, tools), tools, Conversation(parsed).resolved_ending())
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "form"
        raise ValueError(
            f'a message\'s {field} is wrong ({first["msg"]}). Write {{"role": "user", "content": "..."}}.'
        ) from None
    except ChatTemplateError as error:
        raise ValueError(f'Template error: {str(error).rstrip(".")}. Correct the messages, or give "text".') from None
