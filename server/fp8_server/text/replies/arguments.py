"""Lark rules that hold a call's arguments to a JSON schema, for the formats that do not write them as JSON."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from fp8_server.text import grammars
from fp8_server.text.errors import InputError
from fp8_server.text.replies.formats import TaggedCall
from fp8_server.text.replies.lark import ANY_TEXT, Lark, spelled
from fp8_server.text.replies.values import resolved

Schema = dict[str, Any]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_OPTIONS = 200  # Of one value, however its `$ref`s loop or branch.
_MAX_DEPTH = 32
_UNENFORCED = {
    "string": ("format", "allOf"),
    "array": ("prefixItems", "allOf"),
    "object": ("patternProperties", "minProperties", "maxProperties", "allOf", "anyOf", "oneOf"),
}


class _Rules:
    def __init__(self, lark: Lark, root: Schema, lenient: bool) -> None:
        # From here on, keywords have their right types.
        grammars.checked(f"start: {grammars.json_rule(root, lenient)}")
        self._lark = lark
        self._root = root
        self._lenient = lenient

    def _options(self, schema: Any) -> list[Schema]:
        """A value's alternatives, each with a `const` or a single `type`."""
        options: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_OPTIONS):
            if not pending:
                return options
            schema = resolved(pending.pop(), self._root)
            if "const" in schema:
                options.append(schema)
            elif "enum" in schema:
                options += ({"const": value} for value in schema["enum"])
            elif keyword := next((each for each in ("anyOf", "oneOf") if each in schema), None):
                shared = {key: value for key, value in schema.items() if key != keyword}
                pending += (shared | resolved(each, self._root) for each in schema[keyword])
            else:
                types = schema.get("type", _TYPES)
                options += (schema | {"type": each} for each in ([types] if isinstance(types, str) else types))
        raise InputError(f"`anyOf` may have {_MAX_OPTIONS} alternatives in this model's tool calls")

    def _check(self, schema: Schema, kind: str) -> None:
        for keyword in _UNENFORCED[kind]:
            if keyword in schema and not self._lenient:
                raise InputError(f"`{keyword}` cannot be enforced on this {kind} in this model's tool calls")

    def _json(self, schema: Schema) -> str:
        definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        return grammars.json_rule(definitions | schema, self._lenient)

    def _string_regex(self, schema: Schema) -> str:
        self._check(schema, "string")
        regex = ANY_TEXT
        if "minLength" in schema or "maxLength" in schema:
            regex = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if re.search(r"(?<!\\)\$$", pattern) else "(?s:.*)"
            inner = pattern.removeprefix("^") if after else pattern.removeprefix("^")[:-1]
            regex += f" & /{before}({regex_to_lark(inner)}){after}/"
        return regex

    def _members(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """An object's keys, each with its schema and whether it is required."""
        self._check(schema, "object")
        required = schema.get("required", [])
        properties = dict.fromkeys(required, schema.get("additionalProperties", {})) | schema.get("properties", {})
        keys = dict.fromkeys([*schema.get("properties", {}), *required])
        return [(key, properties[key], key in required) for key in keys if properties[key] is not False]


class TaggedRules(_Rules):
    def arguments(self, call: TaggedCall) -> str:
        lark = self._lark
        schema = resolved(self._root, self._root)
        before_key = lark.fixed(call.before_key)
        terms = [
            lark.rule([f"{before_key} {spelled(key)} {self._value(call, value)}"]) + ("" if required else "?")
            for key, value, required in self._members(schema)
        ]
        if not terms and (others := schema.get("additionalProperties", True)):
            key = lark.terminal(r'/[^<>"\n]+/')
            terms.append(f"({before_key} {key} {self._value(call, others)})*")
        return " ".join(terms)

    def _value(self, call: TaggedCall, schema: Any) -> str:
        """From the end of the key to the end of the line."""
        lark = self._lark
        before_string = lark.fixed(call.after_key + call.padding)
        before_json = lark.fixed((call.after_json_key or call.after_key) + call.padding)
        ending = call.padding + call.after_value
        options = self._options(schema)
        alternatives = []
        for option in options:
            if "const" in option:
                value = option["const"]
                is_string = isinstance(value, str)
                text = value if is_string else json.dumps(value, ensure_ascii=False)
                alternatives.append(
                    f"{before_string if is_string else before_json} {spelled(text)} {lark.fixed(ending)}"
                )
            elif option["type"] == "string":
                regex = self._string_regex(option)
                alternatives.append(f"{before_string} {lark.up_to(regex, ending)}")
                if regex == ANY_TEXT and call.after_json_key is None:  # It can spell all the others.
                    alternatives = alternatives[-1:]
                    break
            elif option["type"] == "boolean" and call.padding:
                words = lark.rule(map(spelled, ("true", "false", "True", "False")))
                alternatives.append(f"{before_json} {words} {lark.fixed(ending)}")
            else:
                value = spelled("null") if option["type"] == "null" else self._json(option)
                alternatives.append(f"{before_json} {value} {lark.fixed(ending)}")
        return f"{lark.rule(alternatives)} {lark.fixed(call.line_end)}"


class QuotedRules(_Rules):
    """For objects with bare keys, in sorted order, whose strings lie between two quote markers."""

    def __init__(self, lark: Lark, root: Schema, lenient: bool, quote: str) -> None:
        super().__init__(lark, root, lenient)
        self._quote = quote
        self._named: dict[str, str] = {}  # A schema that holds itself needs its rule's name before the rule.

    def arguments(self) -> str:
        return self._object(resolved(self._root, self._root), depth=0)

    def _value(self, schema: Any, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise InputError(f"`properties` and `items` may nest {_MAX_DEPTH} deep in this model's tool calls")
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = self._lark.new_name()
            self._lark.rule([self._option(option, depth + 1) for option in self._options(schema)], self._named[key])
        return self._named[key]

    def _option(self, schema: Schema, depth: int) -> str:
        match schema:
            case {"const": value}:
                return self._constant(value)
            case {"type": "string"}:
                return f"{self._lark.fixed(self._quote)} {self._lark.up_to(self._string_regex(schema), self._quote)}"
            case {"type": "object"}:
                return self._object(schema, depth)
            case {"type": "array"}:
                self._check(schema, "array")
                item = self._value(schema.get("items", {}), depth)
                return f'"[" {_repeated(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        return self._json(schema)

    def _constant(self, value: Any) -> str:
        comma = ' "," '
        match value:
            case str():
                return f"{self._lark.fixed(self._quote)} {spelled(value)} {self._lark.fixed(self._quote)}"
            case list():
                return f'"[" {comma.join(map(self._constant, value))} "]"'
            case dict():
                members = (f'{spelled(key)} ":" {self._constant(value[key])}' for key in sorted(value))
                return f'"{{" {comma.join(members)} "}}"'
        return spelled(json.dumps(value))

    def _object(self, schema: Schema, depth: int) -> str:
        lark = self._lark
        members = sorted(self._members(schema), key=lambda member: member[0].lower())
        if not members and (others := schema.get("additionalProperties", True)):
            key = lark.terminal(r"/[\w.-]+/")
            member = lark.rule([f'{key} ":" {self._value(others, depth)}'])
            return f'"{{" {_repeated(member, 0, None)} "}}"'
        # From the last member back: the members from here on, after an earlier one and without one.
        after_comma = at_start = ""
        for key, value, required in reversed(members):
            member = f'{spelled(key)} ":" {self._value(value, depth)} {after_comma}'
            after_comma = lark.rule([f'"," {member}'] + ([] if required else [after_comma or '""']))
            at_start = lark.rule([member] + ([] if required else [at_start or '""']))
        return f'"{{" {at_start} "}}"'


def _repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
    return f"({item} {more}){'' if least else '?'}"
