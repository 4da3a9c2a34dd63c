"""Grammars for replies that hold calls in a model's own format."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from fp8_server.text import grammars
from fp8_server.text.errors import InputError
from fp8_server.text.replies.arguments import QuotedRules, TaggedRules
from fp8_server.text.replies.formats import CallFormat, Envelope, JsonCall, ObjectCall, TaggedCall
from fp8_server.text.replies.lark import ANY_TEXT, Lark, spelled, without
from fp8_server.text.schema import Items, Schema
from fp8_server.text.tools import Function, Toolbox


def for_calls(calls: CallFormat, toolbox: Toolbox, answer: str | None, added_tokens: Mapping[str, int]) -> str | None:
    """`answer` is the grammar of a reply without calls. None means that the model may write freely."""
    is_free = toolbox.may_decline and answer is None
    if is_free and not any(function.strict for function in toolbox.functions):
        return None
    lark = Lark(used_in(calls.fixed_texts(), added_tokens))
    one_call = lark.rule([_call(lark, calls, function, toolbox.may_decline) for function in toolbox.functions])
    one_call = lark.rule([f"{one_call} {lark.fixed(calls.after_call)}"])
    # In free text, calls that each have their own marker need no separator.
    repeats = toolbox.parallel and calls.marker and (calls.closing or not is_free)
    more = f"({lark.fixed(calls.separator + calls.before_call)} {one_call})*" if repeats else ""
    ending = f"({lark.fixed(calls.ending)})?" if calls.ending else ""
    rest = f"{one_call} {more} {lark.fixed(calls.closing)} {ending}"
    head = calls.opening + calls.before_call
    if not is_free:
        start = f"{lark.fixed(head)} {rest}"
        if answer and toolbox.may_decline:
            return grammars.around(lark.text(f"{start} | @answer"), answer, "answer")
        return grammars.checked(lark.text(start))
    if not calls.marker:
        return grammars.checked(lark.text(f"{rest} | {lark.terminal(r'/[^{](?s:.*)/')}"))
    text_and_calls = f"{lark.up_to(ANY_TEXT, calls.marker)} {lark.fixed(head.removeprefix(calls.marker))} {rest}"
    return grammars.checked(lark.text(f"({text_and_calls})* {lark.terminal(without(ANY_TEXT, calls.marker))}"))


def for_messages(
    envelope: Envelope, calls: CallFormat | None, toolbox: Toolbox, answer: str | None, added_tokens: Mapping[str, int]
) -> str | None:
    """As `for_calls`, where the answer and each call are messages of their own."""
    is_free = (calls is None or toolbox.may_decline) and answer is None
    if is_free and not (calls and any(function.strict for function in toolbox.functions)):
        return None
    lark = Lark(used_in([*envelope.fixed_texts(), *(calls.fixed_texts() if calls else ())], added_tokens))
    to_user, between = lark.fixed(envelope.header(envelope.user)), lark.fixed(envelope.between)
    replies = []
    if calls:
        one_call = lark.rule(
            [
                f"{lark.fixed(envelope.header(function.name) + calls.opening + calls.before_call)} "
                f"{_call(lark, calls, function, toolbox.may_decline)} {lark.fixed(calls.after_call + calls.closing)}"
                for function in toolbox.functions
            ]
        )
        replies.append(f"{one_call} ({between} {one_call})*" if toolbox.parallel else one_call)
    if is_free:
        replies.append(f"{to_user} {lark.terminal(ANY_TEXT)} ({between} {replies[0]})?")
    elif answer and (calls is None or toolbox.may_decline):
        return grammars.around(lark.text(" | ".join([*replies, f"{to_user} @answer"])), answer, "answer")
    return grammars.checked(lark.text(" | ".join(replies)))


def _call(lark: Lark, calls: CallFormat, function: Function, is_optional: bool) -> str:
    """One function's name and arguments."""
    build = partial(_checked_call, lark, calls, function.name)
    return build({"type": "object"}, True) if is_optional and not function.strict else function.enforce(build)


def _checked_call(outer: Lark, calls: CallFormat, name: str, schema: dict[str, Any], lenient: bool) -> str:
    lark = Lark(outer.added_tokens, prefix=outer.new_name())  # Its rules are kept only if they compile.
    match calls.call:
        case JsonCall(arguments_key=key):
            # With an id of its own, the schema's `$ref`s go on pointing into it.
            members = {"name": {"const": name}, key: schema | {"$id": "urn:arguments"}}
            whole = {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
            call = grammars.json_rule(whole, lenient)
        case ObjectCall(quote=str(quote)) as shape:
            arguments = QuotedRules(lark, schema, lenient, quote).arguments()
            call = f"{spelled(name)} {lark.fixed(shape.after_name)} {arguments}"
        case ObjectCall() as shape:
            number = '":" /[0-9]{1,6}/' if shape.numbered else ""
            call = f"{spelled(name)} {number} {lark.fixed(shape.after_name)} {grammars.json_rule(schema, lenient)}"
        case TaggedCall() as shape:
            arguments = TaggedRules(lark, schema, lenient).arguments(shape)
            call = f"{spelled(name)} {lark.fixed(shape.after_name)} {arguments}"
    grammars.checked(lark.text(call))
    outer.lines += lark.lines
    return outer.rule([call])


def used_in(texts: list[str], added_tokens: Mapping[str, int]) -> dict[str, int]:
    """The tokens that some fixed texts hold."""
    joined = "\0".join(texts)
    return {text: token_id for text, token_id in added_tokens.items() if text.strip() and text in joined}


class Structure(Schema):
    begin: str = Field(max_length=1024)
    content: dict[str, Any] = Field(alias="schema")
    end: str = Field(max_length=1024)


class StructuralTag(Schema):
    """Free text, in which a trigger must go on as one of the structures that begin with it."""

    structures: Items[Structure] = Field(min_length=1, max_length=128)
    triggers: Items[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(min_length=1, max_length=16)

    def grammar(self, added_tokens: Mapping[str, int]) -> str:
        lark = Lark(used_in([f"{each.begin}\0{each.end}" for each in self.structures], added_tokens))
        alternatives = []
        for structure in self.structures:
            trigger = next(filter(structure.begin.startswith, self.triggers), None)
            if trigger is None:
                raise InputError("in `structural_tag`, each `begin` must start with one of the `triggers`")
            begin = f"{lark.up_to(ANY_TEXT, trigger)} {lark.fixed(structure.begin.removeprefix(trigger))}"
            content = grammars.json_rule(grammars.read_schema(structure.content))
            alternatives.append(f"{begin} {content} {lark.fixed(structure.end)}")
        text = lark.terminal(without(ANY_TEXT, *self.triggers))
        return grammars.checked(lark.text(f"{lark.rule(alternatives)}* {text}"))
