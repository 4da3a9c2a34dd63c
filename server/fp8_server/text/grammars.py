"""Regular expressions, JSON schemas and other constraints on an answer, as llguidance grammars."""

import functools
import json
import re
import sys
from collections.abc import Iterable
from typing import Any

import pydantic_core
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from fp8_server.text.errors import InputError, quoted

MAX_SCHEMA_CHARACTERS = 100_000
MAX_REGEX_CHARACTERS = 10_000
MAX_CHOICE_CHARACTERS = 200_000
MAX_SCHEMA_OBJECTS = 2000  # Bounds the compiler's time, and how deep a chain of `$ref`s can make it recurse.
REMEMBERED_GRAMMARS = 512
MOST_REMEMBERED_BYTES = 100_000  # Of each.

# One line with fixed spacing: given the choice, a small model may write whitespace for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_COMBINING_KEYWORDS = ("anyOf", "oneOf", "$ref", "patternProperties", "minProperties")


def from_tgi(kind: str, value: Any) -> str:
    """The grammar for TGI's `{type, value}`."""
    if kind == "regex":
        return from_regex(value)
    if kind == "json_schema":
        if not isinstance(value, dict) or "schema" not in value:
            raise InputError("a grammar of type `json_schema` takes {name, schema} as its `value`")
        value = value["schema"]
    return from_schema(value)


def from_regex(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise InputError(f"a regex must be a string. Given: {quoted(pattern)}")
    if len(pattern) > MAX_REGEX_CHARACTERS:
        raise InputError(f"a regex may have {MAX_REGEX_CHARACTERS} characters. Given: {len(pattern)}")
    return checked(LLMatcher.grammar_from_regex(pattern))


def from_schema(schema: Any, before: str = "", after: str = "", lenient: bool = False) -> str:
    """JSON that fits the schema, between two fixed texts."""
    return checked(f"start: {_literal(before)} {json_rule(read_schema(schema), lenient)} {_literal(after)}")


def from_ebnf(text: str) -> str:
    """Lark, or the EBNF of llama.cpp and vLLM."""
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"a grammar may have {MAX_SCHEMA_CHARACTERS} characters. Given: {len(text)}")
    try:
        lark = text if is_lark_syntax(text) else gbnf_to_lark(text)
    except Exception as error:  # The converter raises the base class.
        raise InputError(f"the grammar cannot be compiled: {str(error)[:500]}") from None
    return checked(f"\n{lark}")  # A brace at the very start would be taken for llguidance's JSON.


def one_of(texts: Iterable[str]) -> str:
    alternatives = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    if len(alternatives) > MAX_CHOICE_CHARACTERS:
        raise InputError(f"the choices may have {MAX_CHOICE_CHARACTERS} characters. Given: {len(alternatives)}")
    return checked(f"start: CHOICE\nCHOICE: {alternatives}")  # As one terminal, so that a text may begin with another.


def after_newlines(grammar: str) -> str:
    """Models leave a line or two between their reasoning and what follows it."""
    return around('start: "\\n"? "\\n"? @after_newlines', grammar, "after_newlines")


def around(lark: str, inner: str, name: str) -> str:
    """A Lark grammar in which `@name` stands for another grammar."""
    first, *others = json.loads(inner)["grammars"] if inner.startswith("{") else [{"lark_grammar": inner}]
    return checked(json.dumps({"grammars": [{"lark_grammar": lark}, first | {"name": name}, *others]}))


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """For use in a Lark rule. A lenient one passes over the keywords that cannot be enforced."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS | {'lenient': lenient}}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def read_schema(schema: Any) -> dict[str, Any]:
    """A copy of a schema or of its JSON text, within the limits."""
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"a JSON schema may have {MAX_SCHEMA_CHARACTERS} characters. Given: {len(text)}")
    try:
        schema = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"a JSON schema must be an object. Given: {quoted(schema)}")
    if (objects := _count_objects(schema)) > MAX_SCHEMA_OBJECTS:
        raise InputError(f"a JSON schema may hold {MAX_SCHEMA_OBJECTS} objects. Given: {objects}")
    if '"allOf"' not in json.dumps(schema):
        _close_objects(schema)
    return schema


def _count_objects(node: Any) -> int:
    if isinstance(node, dict):
        return 1 + sum(map(_count_objects, node.values()))
    return sum(map(_count_objects, node)) if isinstance(node, list) else 0


def _close_objects(schema: Any) -> None:
    """Read a list of properties as TGI does: an object with those and no others, unless the schema says otherwise."""
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict):
        if any(keyword in schema for keyword in _COMBINING_KEYWORDS):
            return
        schema.setdefault("type", "object")
        if isinstance(required, list) and all(isinstance(name, str) and name in properties for name in required):
            schema.setdefault("additionalProperties", False)
    _close_objects(schema.get("items"))
    for keyword in ("properties", "$defs", "definitions", "anyOf", "oneOf", "prefixItems"):
        children = schema.get(keyword)
        if isinstance(children, dict | list):
            for child in children.values() if isinstance(children, dict) else children:
                _close_objects(child)


def checked(grammar: str) -> str:
    """Find a bad grammar here, where the request can still be refused and has cost the engine nothing."""
    (_check_once if sys.getsizeof(grammar) <= MOST_REMEMBERED_BYTES else _check)(grammar)
    return grammar


@functools.lru_cache(REMEMBERED_GRAMMARS)
def _check_once(grammar: str) -> None:
    """Clients send the same schemas and tools again and again, and each takes a millisecond or more to compile."""
    _check(grammar)


def _check(grammar: str) -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LLParserLimits(verbose_errors=False))
    if failed:
        # Positions and numbered lines point into our translation, not into what the client sent.
        reason = re.sub(r"^at \d+\(\d+\): |^ *\d+ \| .*|^[ |]*\^+$", "", messages[0], flags=re.MULTILINE)
        raise InputError(f"the grammar cannot be compiled: {' '.join(reason.split())[:500]}")
