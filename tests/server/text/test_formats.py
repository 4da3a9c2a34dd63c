"""Every format of tool calls: from its template, through tokens and grammars, back to the same calls."""

import contextlib
import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from formats import FAMILIES
from fp8_server.engine.messages import FinishReason, Sampling, Token
from fp8_server.text.conversation import Conversation
from fp8_server.text.errors import InputError
from fp8_server.text.events import Kind, Part, join, joined_parts, text_of
from fp8_server.text.fields.answers import json_answer
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.prompts.messages import Message, call_of
from fp8_server.text.prompts.templates import Ending
from fp8_server.text.replies.formats import CALL_FORMATS
from fp8_server.text.replies.parser import ReplyParser
from fp8_server.text.tools import Tool, Toolbox, named_tool

EOS = 258
QUICK = ("qwen3_coder", "glm47", "deepseek_v32", "kimi_k2", "gemma4", "mistral", "hermes", "llama3_json")
WHEN = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
PROPERTIES = {
    "count": {"type": "integer"},
    "remind": {"type": "boolean"},
    "title": {"type": "string"},
    "when": {"$ref": "#/$defs/when"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["title"], "$defs": {"when": WHEN}}
TOOLS = [Tool.of("add_event", "Adds.", SCHEMA), Tool.of("add", None, None)]
STRICT = [Tool.of("add_event", "Adds.", SCHEMA, strict=True), TOOLS[1]]
EVENT = {"count": 3, "remind": True, "title": '  Tea "東京"\n🍵\n', "when": {"tags": ["a", "1984"]}}
USER = Message(role="user", content="Hello")

TEXTS = st.lists(st.sampled_from([*' \n"\\<>{}:,é🍵a', "1984", "true", "null", "</", "[1]"]), max_size=6).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {"title": TEXTS},
    optional={
        "count": st.integers(-99, 99),
        "remind": st.booleans(),
        "when": st.fixed_dictionaries({}, optional={"tags": st.lists(TEXTS, max_size=2)}),
    },
)
CALLS = st.lists(st.tuples(st.just("add_event"), ARGUMENTS) | st.just(("add", {})), min_size=1, max_size=3)


class Model:
    def __init__(self, name, folder):
        self.chat, self.vocabulary = FAMILIES[name].model(folder)
        self.name = name
        self.most_calls = 1 if name == "llama3_json" else 3
        self.auto = self.job(Toolbox(TOOLS, parallel=True))
        self._tokenizer = LLTokenizer(self.vocabulary.tokenizer.to_str(), eos_token=EOS)

    def job(self, toolbox, answer=None):
        turn = self.chat.turn(Conversation([USER], toolbox, answer))
        return turn.reply_job(lambda prompt, _: Job(prompt, 1000, Sampling()), None)

    def written(self, *calls):
        """The reply that holds these calls, as the template writes it."""
        listed = [call_of(f"id{index}", *call) for index, call in enumerate(calls[: self.most_calls])]
        conversation = Conversation([USER, Message(role="assistant", tool_calls=listed)], ending=Ending.NOTHING)
        text = self.chat.escaper.unescape(self.chat.render(conversation))
        return text.partition("<|im_start|>assistant:")[2].removesuffix("<|im_end|>")

    def read(self, text, job=None, cut=False):
        """The parts and the finish reason of a reply that arrives a token at a time."""
        choice = Choice(0, job or self.auto, self.vocabulary)
        *token_ids, last = [*self.vocabulary.encode(text), *([] if cut else [EOS])]
        tokens = [Token(0, each) for each in token_ids]
        deltas = []
        for token in [*tokens, Token(0, last, FinishReason.LENGTH if cut else FinishReason.EOS_TOKEN)]:
            deltas.append(choice.push(token))
            if deltas[-1].finish_reason:
                break
        return joined_parts(deltas), deltas[-1].finish_reason

    def allows(self, job, text, in_bytes=False):
        matcher = LLMatcher(self._tokenizer, job.sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        token_ids = list(text.encode()) if in_bytes else self.vocabulary.encode(text)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: Model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def model(request, model_of):
    return model_of(request.param)


def calls_in(parts):
    return [(part.name, part.arguments()) for part in parts if part.kind is Kind.CALL]


def test_every_format_has_a_template_here():
    assert list(FAMILIES) == [each.names[0] for each in CALL_FORMATS]


def test_a_format_is_recognised_from_its_template(model):
    assert model.auto.shape.calls.names[0] == model.name


@pytest.mark.parametrize("examples", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_calls_that_a_template_renders_parse_back_to_themselves(model, examples):
    @settings(max_examples=examples)
    @given(CALLS)
    def check(calls):
        parts, reason = model.read(model.written(*calls))
        assert (calls_in(parts), text_of(parts, Kind.TEXT), reason) == (calls[: model.most_calls], "", "tool_calls")

    check()


@pytest.mark.parametrize("examples", [10, pytest.param(500, marks=pytest.mark.slow)])
def test_however_a_reply_is_damaged_and_cut_into_pieces_they_join_to_the_same_parts(model, examples):
    whole = f"<think>\nHm.\n</think>\n\n{'So.' * bool(model.auto.shape.calls.marker)}"
    whole += model.written(("add_event", EVENT), ("add", {})) + "\nDone."
    places = st.integers(0, len(whole))

    def parse(pieces, cut):
        parser = ReplyParser(model.auto.shape)
        parts = []
        for piece in pieces:
            parts += [Part(kind, piece)] if (kind := parser.passes(piece)) else parser.push(piece)
        return join(parts + parser.close(cut))

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(places, places, TEXTS), max_size=2), st.lists(places, max_size=8), st.booleans())
    def check(damages, cuts, cut):
        text = whole
        for start, end, filler in damages:
            text = text[:start] + filler + text[end:]
        edges = [0, *sorted(cuts), None]
        pieces = [text[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]
        assert parse(pieces, cut) == parse(text, cut) == parse([text], cut)

    check()


def test_reasoning_and_text_come_apart_from_the_calls(model):
    before = "" if model.name == "llama3_json" else "Let me look."
    parts, _ = model.read(f"<think>\nNo <tool_call> yet.\n</think>\n\n{before}\n{model.written(('add', {}))}")
    wanted = [Part(Kind.REASONING, "No <tool_call> yet."), Part(Kind.TEXT, before), Part(Kind.CALL, "{}", "add")]
    assert parts == [part for part in wanted if part.text]


def test_a_call_without_a_usable_name_comes_back_as_text(model):
    text = model.written(("add", {})).replace("add", "{ oops").removesuffix("<|tool_response>")
    assert model.read(text) == ([Part(Kind.TEXT, text)], "eos_token")


def test_a_call_that_breaks_after_its_name_was_sent_comes_back_as_text_too(model):
    text = model.written(("add_event", EVENT)).partition("東")[0]
    parts, reason = model.read(text)
    assert (calls_in(parts), text_of(parts, Kind.TEXT), reason) == ([("add_event", None)], text, "eos_token")


def test_arguments_are_sent_as_they_are_written_and_a_limit_cuts_them(model):
    (part,), reason = model.read(
        model.written(("add_event", {"title": "A long title"})).partition(" title")[0], cut=True
    )
    assert (part, reason) == (Part(Kind.CALL, '{"title": "A long', "add_event"), "length")


def test_without_parallel_calls_the_reply_ends_with_the_first(model):
    parts, reason = model.read(model.written(("add", {}), ("add_event", EVENT)), model.job(Toolbox(TOOLS)))
    assert (calls_in(parts), reason) == ([("add", {})], "tool_calls")


def test_a_forced_call_is_held_to_its_schema_in_the_models_own_spelling(model):
    required = model.job(Toolbox(TOOLS, "required", parallel=True))
    named = model.job(Toolbox(TOOLS, named_tool("add")))
    assert model.allows(required, model.written(("add_event", EVENT), ("add", {})))
    assert model.allows(named, "\n\n" + model.written(("add", {})))
    assert not model.allows(named, model.written(("add_event", EVENT)))
    for wrong in {}, {"count": "three", "title": "x"}, {"other": 1, "title": "x"}:
        assert not model.allows(required, model.written(("add_event", wrong)))
    assert not model.allows(required, "No.")


def test_a_strict_tool_binds_its_calls_and_leaves_the_text_free(model):
    job = model.job(Toolbox(STRICT, parallel=True))
    before = "" if model.name == "llama3_json" else "Let me <look>.\n"
    assert model.auto.sampling.grammar is None
    assert model.allows(job, "No tool is <needed>.")
    assert model.allows(job, before + model.written(("add_event", EVENT), ("add", {})))
    assert not model.allows(job, before + model.written(("add_event", {"count": 1})))


def test_with_a_response_format_the_reply_is_calls_or_an_answer_that_fits(model):
    marker = model.auto.shape.calls.marker
    answer = json.dumps({"name": "x" if model.auto.shape.markers else marker}, ensure_ascii=False)
    job = model.job(Toolbox(TOOLS, parallel=True), json_answer({"properties": {"name": {"type": "string"}}}))
    assert model.allows(job, answer, in_bytes=True)
    assert model.allows(job, model.written(("add_event", EVENT)))
    assert not model.allows(job, "No.")
    assert model.read(answer, job) == ([Part(Kind.TEXT, answer)], "eos_token")


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("title", "1984", "1984"),
        ("title", "\n    indented\n", "\n    indented\n"),
        ("title", "a </parameter> b", "a </parameter> b"),
        ("count", "1984", 1984),
        ("count", "many", "many"),
        ("count", "1e999", "1e999"),
        ("remind", "False", False),
        ("when", "{'tags': ['a', None]}", {"tags": ["a", None]}),
        ("when", "{1, 2}", "{1, 2}"),
        ("unlisted", "[1]", [1]),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(model_of, key, written, value):
    text = f"<tool_call>\n<function=add_event>\n<parameter={key}>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert calls_in(model_of("qwen3_coder").read(text)[0]) == [("add_event", {key: value})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"title":"a </tool_call> b"},"name":"add_event"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "add_event", "arguments": {"title": "a </tool_call> b",}}\n'),
        ("mistral", '[TOOL_CALLS]add_event[CALL_ID]a1b2c3d4e[ARGS]{"title": "a </tool_call> b"}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "add_event", "arguments": {"title": "a </tool_call> b"}, "id": "1"}]'),
        ("llama3_json", '<|python_tag|>{"name": "add_event", "parameters": {"title": "a </tool_call> b"}}'),
    ],
)
def test_the_ways_in_which_models_stray_from_their_template_are_read_too(model_of, name, text):
    (part,), reason = model_of(name).read(text)
    assert (part.name, part.arguments(), reason) == ("add_event", {"title": "a </tool_call> b"}, "tool_calls")


KEYWORDS = st.sampled_from(
    [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "const",
        "anyOf",
        "oneOf",
        "allOf",
        "$ref",
        "$defs",
        "additionalProperties",
        "pattern",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "propertyNames",
        "a",
    ]
)
VALUES = st.sampled_from(
    [None, True, False, 0, 2, -1, 1.5, "", "#", "#/$defs/a", "^a$", "(", "object", "array", "string"]
)
JUNK = st.recursive(
    VALUES, lambda each: st.lists(each, max_size=2) | st.dictionaries(KEYWORDS, each, max_size=3), max_leaves=6
)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "hermes"])
@pytest.mark.parametrize("examples", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_no_schema_refuses_an_ordinary_tool_and_a_strict_one_is_at_worst_refused(model_of, name, examples):
    model = model_of(name)

    @settings(max_examples=examples)
    @given(st.dictionaries(KEYWORDS, JUNK, max_size=2), st.dictionaries(KEYWORDS, JUNK, max_size=3))
    def check(outer, inner):
        schema = {"properties": {"a": inner}} | outer
        assert model.job(Toolbox([Tool.of("f", None, schema)], "required")).sampling.grammar
        with contextlib.suppress(InputError):
            model.job(Toolbox([Tool.of("f", None, schema, strict=True)]))

    check()
