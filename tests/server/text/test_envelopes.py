"""Replies whose reasoning, answer and calls are messages with recipients, as Muse Glimmer writes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from formats import ATEM_CALL, Family
from fp8_server.engine.messages import FinishReason, Sampling, Token
from fp8_server.engine.run.reasoning import Phase, ReasoningTracker
from fp8_server.text.conversation import Conversation
from fp8_server.text.events import Kind, Part, join, joined_parts
from fp8_server.text.fields.answers import json_answer
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import Ending
from fp8_server.text.replies.parser import ReplyParser, Shown
from fp8_server.text.tools import Tool, Toolbox
from replies import CITY

EOS, NEXT = 258, "<|eom|><|start|>assistant"
TEMPLATE = (
    "{% macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}"
    "{% if tools %}<|start|>system<|message|>{{ tools | tojson }}<|im_end|>{% endif %}{% for message in messages %}"
    "{% if message.reasoning_content %}<|start|>assistant to=self<|message|>{{ message.reasoning_content }}<|eom|>"
    "{% endif %}{% for call in message.tool_calls or [] %}"
    "{% set name = call.function.name %}{% set args = call.function.arguments %}"
    "<|start|>assistant to={{ name }}<|message|><atem:function_calls>\n" + ATEM_CALL + "\n</atem:function_calls>"
    "{{ '<|im_end|>' if loop.last else '<|eom|>' }}"
    "{% else %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|im_end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
USER = Message(role="user", content="Hello")
TOOLS = [Tool.of("weather", None, CITY)]
THOUGHT = f" to=self<|message|>Hm, <é>.{NEXT}"


def answer(text):
    return f" to=user<|message|>{text}"


def call(city):
    argument = f'<atem:parameter name="city">{city}</atem:parameter>\n'
    block = f'<atem:function_calls>\n<atem:invoke name="weather">\n{argument}</atem:invoke>\n</atem:function_calls>'
    return f" to=weather<|message|>{block}"


EVERYTHING = THOUGHT + NEXT.join((answer("Let me look."), call("Oslo"), call("Zürich")))


class Model:
    def __init__(self, folder):
        self.chat, self.vocabulary = Family("", markers=("<|start|>", "<|message|>", "<|eom|>")).model(folder, TEMPLATE)

    def job(self, toolbox=None, messages=(USER,), **options):
        turn = self.chat.turn(Conversation(list(messages), toolbox or Toolbox([]), **options))
        return turn.reply_job(lambda prompt, _: Job(prompt, 1000, Sampling()), None)

    def read(self, text, job, cut=False):
        choice = Choice(0, job, self.vocabulary)
        *token_ids, last = [*self.vocabulary.encode(text), *([] if cut else [EOS])]
        deltas = []
        ending = FinishReason.LENGTH if cut else FinishReason.EOS_TOKEN
        for token in [*(Token(0, each) for each in token_ids), Token(0, last, ending)]:
            if not (deltas and deltas[-1].finish_reason):
                deltas.append(choice.push(token))
        return joined_parts(deltas), deltas[-1].finish_reason

    def allows(self, job, text):
        tokenizer = LLTokenizer(self.vocabulary.tokenizer.to_str(), eos_token=EOS)
        matcher = LLMatcher(tokenizer, job.sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.vocabulary.encode(text)) and matcher.is_accepting()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("muse"))


def test_each_message_goes_to_its_recipient(model):
    parts, reason = model.read(EVERYTHING, model.job(Toolbox(TOOLS, parallel=True)))

    calls = [Part(Kind.CALL, f'{{"city": "{city}"}}', "weather") for city in ("Oslo", "Zürich")]
    assert parts == [Part(Kind.REASONING, "Hm, <é>."), Part(Kind.TEXT, "Let me look."), *calls]
    assert reason == "tool_calls"
    assert model.read(EVERYTHING, model.job(Toolbox(TOOLS))) == (parts[:-1], "tool_calls")


@pytest.mark.parametrize(
    ("written", "shown", "text"),
    [
        (answer("42\n"), Shown.APART, "42\n"),
        ("<|message|>42", Shown.APART, "42"),
        (" to=be or not", Shown.APART, " to=be or not"),
        (answer("One.") + NEXT + answer("Two."), Shown.APART, "One.\n\nTwo."),
        (THOUGHT + THOUGHT + answer("42"), Shown.NOWHERE, "42"),
        (THOUGHT + answer("42"), Shown.IN_TEXT, "Hm, <é>.\n\n42"),
    ],
)
def test_no_header_reaches_the_text(model, written, shown, text):
    assert model.read(written, model.job(shown=shown)) == ([Part(Kind.TEXT, text)], "eos_token")


@pytest.mark.parametrize("end", ["<|eom|>", "<|eom|><|start|>ass", f"{NEXT} t", f"{NEXT} to=us"])
def test_a_header_that_a_limit_cuts_is_left_out(model, end):
    assert model.read(f" to=self<|message|>Hm.{end}", model.job(), cut=True)[0] == [Part(Kind.REASONING, "Hm.")]


def test_a_call_that_is_shown_to_the_user_is_text(model):
    block = call("Oslo").partition("<|message|>")[2]

    assert model.read(answer(block), model.job(Toolbox(TOOLS))) == ([Part(Kind.TEXT, block)], "eos_token")


def test_however_a_reply_is_damaged_and_cut_into_pieces_they_join_to_the_same_parts(model):
    shape, places = model.job(Toolbox(TOOLS, parallel=True)).shape, st.integers(0, len(EVERYTHING))

    def parse(pieces, cut):
        parser, parts = ReplyParser(shape), []
        for piece in pieces:
            parts += [Part(kind, piece)] if (kind := parser.passes(piece)) else parser.push(piece)
        return join(parts + parser.close(cut))

    @given(places, places, st.booleans())
    def check(start, end, cut):
        text = EVERYTHING[:start] + EVERYTHING[end:]
        assert parse(text, cut) == parse([text], cut)

    check()


def test_a_format_binds_the_message_to_the_user_and_leaves_the_reasoning_free(model):
    job = model.job(answer=json_answer(CITY))
    tracker = ReasoningTracker(job.reasoning)
    for token in model.vocabulary.encode(THOUGHT):
        tracker.advance(token)

    assert tracker.phase is Phase.CLOSED
    assert model.allows(job, answer('{"city": "Oslo"}'))
    assert not model.allows(job, answer('{"city": "Bern"}'))
    assert not model.allows(job, '{"city": "Oslo"}')


def test_a_continued_message_has_its_header_already(model):
    messages = (USER, Message(role="assistant", content="It is "))
    job = model.job(messages=messages, ending=Ending.CONTINUED, answer=json_answer(CITY))

    assert model.allows(job, '{"city": "Oslo"}')
    assert model.read('{"city": "Oslo"}', job)[0] == [Part(Kind.TEXT, '{"city": "Oslo"}')]


def test_forced_and_strict_calls_are_messages_to_their_tools(model):
    forced = model.job(Toolbox(TOOLS, "required", parallel=True))
    strict = model.job(Toolbox([Tool.of("weather", None, CITY, strict=True)], parallel=True))
    either = model.job(Toolbox(TOOLS), answer=json_answer(CITY))

    assert model.allows(forced, call("Oslo") + NEXT + call("Zürich"))
    assert not any(model.allows(forced, each) for each in (call("Bern"), answer("No.")))
    assert all(model.allows(strict, each) for each in (answer("No."), EVERYTHING.removeprefix(THOUGHT)))
    assert not model.allows(strict, answer("So.") + NEXT + call("Bern"))
    assert all(model.allows(either, each) for each in (call("Oslo"), answer('{"city": "Oslo"}')))
