"""A call's arguments, from the model's spelling to JSON text, piece by piece."""

import ast
import json
import re
from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any

from pydantic_core import from_json

from fp8_server.text.replies.formats import TaggedCall, words_of
from fp8_server.text.replies.reader import SPACE, MalformedError, Reader, Waits, Write

Types = frozenset[str]  # JSON Schema's names of the types that a value may have. Empty if any will do.

_MAX_DEPTH = 64
_MAX_SCHEMA_VISITS = 100  # For one parameter, however its `$ref`s loop or branch.
_MAX_PYTHON_CHARACTERS = 100_000
_UNESCAPED = re.compile(r'[^"\\]*')
_WORD = re.compile(r"[\w+.-]*")
_BARE_KEY = re.compile(r"[^:{}\[\],<]*")
_TAGGED_KEY = re.compile(r'[^<>"\n]*')
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print them so, and models learn it.
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read_value(reader: Reader, write: Write, quote: str | None = None, depth: int = 0) -> Waits[None]:
    """JSON, which keeps its spacing. With `quote`, keys are bare and strings lie between two of those."""
    if depth > _MAX_DEPTH:
        raise MalformedError
    first = yield from reader.peek()
    if first in ("{", "["):
        yield from _read_members(reader, write, quote, depth)
    elif quote and (yield from reader.accept(quote)):
        yield from _read_quoted(reader, write, quote)
    elif first == '"':
        yield from _read_string(reader, write)
    else:
        word = yield from reader.span(_WORD)
        word = _PYTHON_WORDS.get(word, word)
        if not _SCALAR.fullmatch(word):
            raise MalformedError
        write(word)


def _read_members(reader: Reader, write: Write, quote: str | None, depth: int) -> Waits[None]:
    opening = reader.take(1)
    closing = "}" if opening == "{" else "]"
    space = " " if quote else ""
    write(opening)
    yield from reader.span(SPACE, write)
    while not (yield from reader.accept(closing)):
        if opening == "{":
            yield from _read_key(reader, write, quote)
            yield from reader.expect(":")
            write(f":{space}")
            yield from reader.span(SPACE, write)
        yield from read_value(reader, write, quote, depth + 1)
        yield from reader.span(SPACE, write)
        if not (yield from reader.sees(closing)):
            yield from reader.expect(",")
            gap = yield from reader.span(SPACE)
            if not (yield from reader.sees(closing)):  # JSON has no comma after the last member.
                write(f",{gap or space}")
    write(closing)


def _read_key(reader: Reader, write: Write, quote: str | None) -> Waits[None]:
    if quote and (yield from reader.accept(quote)):
        yield from _read_quoted(reader, write, quote)
    elif (yield from reader.sees('"')):
        yield from _read_string(reader, write)
    elif quote:
        write(_to_json((yield from reader.span(_BARE_KEY)).strip()))
    else:
        raise MalformedError


def _read_string(reader: Reader, write: Write) -> Waits[None]:
    write(reader.take(1))
    while True:
        yield from reader.span(_UNESCAPED, lambda text: write(_escaped(text)))  # Models write real line breaks.
        if (yield from reader.accept('"')):
            write('"')
            return
        escape = reader.take(1) + (yield from _read_one_of(reader, '"\\/bfnrtu'))
        for _ in range(4 if escape == "\\u" else 0):
            escape += yield from _read_one_of(reader, "0123456789abcdefABCDEF")
        write(escape)


def _read_one_of(reader: Reader, characters: str) -> Waits[str]:
    character = yield from reader.peek()
    if not character or character not in characters:
        raise MalformedError
    return reader.take(1)


def _read_quoted(reader: Reader, write: Write, quote: str) -> Waits[None]:
    write('"')
    yield from reader.until((quote,), lambda text: write(_escaped(text)))
    if not (yield from reader.accept(quote)):
        raise MalformedError
    write('"')


def read_tagged(
    reader: Reader, write: Write, call: TaggedCall, after_call: str, types: Mapping[str, Types]
) -> Waits[None]:
    """Arguments between tags, up to `after_call`."""
    write("{")
    separator = ""
    while not (yield from reader.comes(after_call)) and reader.text:
        yield from reader.expect(call.before_key)
        key = yield from reader.span(_TAGGED_KEY)
        allowed = yield from _read_after_key(reader, call, types.get(key, frozenset()))
        write(f"{separator}{_to_json(key)}: ")
        separator = ", "
        if allowed == {"string"}:
            write('"')
            yield from _read_bare(reader, lambda text: write(_escaped(text)), call, after_call)
            write('"')
        else:
            pieces: list[str] = []
            yield from _read_bare(reader, pieces.append, call, after_call)
            write(_to_json(_typed("".join(pieces), allowed)))
    if not reader.text and reader.cut:
        raise MalformedError  # More arguments may have been coming.
    write("}")


def _read_after_key(reader: Reader, call: TaggedCall, declared: Types) -> Waits[Types]:
    if call.after_json_key is None:
        yield from reader.expect(call.after_key)
        return declared
    if (yield from reader.accept(call.after_json_key)):
        return frozenset({*_TYPE_NAMES.values(), "null"})
    yield from reader.expect(call.after_key)
    return frozenset({"string"})


def _read_bare(reader: Reader, write: Write, call: TaggedCall, after_call: str) -> Waits[None]:
    """A value's closing tag counts only before another argument or the call's end. Elsewhere it is text."""
    yield from reader.accept(call.padding)
    while marker := (yield from reader.until((call.padding + call.after_value, call.after_value), write)):
        reader.take(len(marker))
        gap = yield from reader.span(SPACE)
        for follower in call.before_key, after_call:
            if (yield from reader.sees(words_of(follower)[0])) or reader.ended:
                return
        write(marker + gap)
    raise MalformedError


def _typed(text: str, allowed: Types) -> Any:
    """What a bare value stands for. One that is not of an allowed type stays a string."""
    try:
        value = _parsed(text, may_be_python=bool(allowed) and "string" not in allowed)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    kind = _type_name(value)
    if kind == "string":  # Quotes around a bare string are a part of it.
        return text
    is_allowed = kind in allowed or (kind == "integer" and "number" in allowed)
    is_left_out = kind == "null" and "string" not in allowed
    return value if not allowed or is_allowed or is_left_out else text


def _parsed(text: str, may_be_python: bool) -> Any:
    """Some templates print a list or an object as Python does, and their models write it so."""
    try:
        return from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        if may_be_python and len(text) <= _MAX_PYTHON_CHARACTERS and text.lstrip().startswith(("[", "{")):
            return ast.literal_eval(text.strip())
        raise


def parameter_types(schema: dict[str, Any]) -> dict[str, Types]:
    properties = resolved(schema, schema).get("properties")
    return {key: _types_of(each, schema) for key, each in properties.items()} if isinstance(properties, dict) else {}


def resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A schema, with the definition that its `$ref` names in that keyword's place."""
    if not isinstance(schema, dict):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        return schema
    return target | {keyword: value for keyword, value in schema.items() if keyword != "$ref"}


def _types_of(schema: Any, root: dict[str, Any]) -> Types:
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_SCHEMA_VISITS):
        if not pending:
            break
        match resolved(pending.pop(), root):
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"const": value}:
                types.add(_type_name(value))
            case {"enum": list(values)}:
                types.update(map(_type_name, values))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options[:_MAX_SCHEMA_VISITS]
    return frozenset(types)


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]
