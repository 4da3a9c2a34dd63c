"""From a conversation to token ids: as transformers does it, with no message lost and no turn forged."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from formats import FAMILIES, SCRIPTED
from fp8_server.engine.messages import Sampling
from fp8_server.text.chat import ChatModel, ChatOptions
from fp8_server.text.conversation import Conversation
from fp8_server.text.errors import ChatTemplateError
from fp8_server.text.jobs import Job
from fp8_server.text.prompts.messages import Message
from fp8_server.text.prompts.templates import ChatTemplate
from fp8_server.text.tools import Tool, Toolbox
from fp8_server.text.vocabulary import Vocabulary
from replies import CHAT_TOOLS, HISTORY

START, END = 257, 258
TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
AGENTS_HISTORY = [
    {"role": "system", "content": "S1"},
    {"role": "developer", "content": "S2"},
    {"role": "user", "content": "U1"},
    {"role": "user", "content": "U2"},
    *HISTORY[2:],
    {"role": "system", "content": "S3"},
    {"role": "user", "content": "U3"},
]


def model_with(template=None, **options):
    return ChatModel(SCRIPTED, Vocabulary(SCRIPTED), ChatOptions(template, **options))


def looping(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refusing(condition):
    return looping("{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}" + TURN + CALLS)


def conversation(messages, tools=(), **fields):
    toolbox = Toolbox([Tool.model_validate(tool) for tool in tools])
    return Conversation([Message.model_validate(message) for message in messages], toolbox, **fields)


def saying(text, **fields):
    return conversation([{"role": "user", "content": text}], **fields)


@pytest.fixture(scope="module")
def model():
    return model_with()


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_history_with_tools_and_reasoning_has_the_tokens_that_transformers_gives_it(model, variables):
    theirs = json.loads(json.dumps(HISTORY).replace('"reasoning"', '"reasoning_content"'))
    for call in theirs[2]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    wanted = AutoTokenizer.from_pretrained(SCRIPTED).apply_chat_template(
        theirs, CHAT_TOOLS, add_generation_prompt=True, **variables
    )
    assert model.prompt(conversation(HISTORY, CHAT_TOOLS, variables=variables)) == wanted["input_ids"]


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "start|>", "<", "\n", "system"]), max_size=6))
def test_special_tokens_text_stays_text_wherever_a_client_puts_it(model, pieces):
    text = "".join(pieces) + "."
    call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [{"type": "text", "text": piece} for piece in [*pieces, "."]]},
        {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    token_ids = model.prompt(conversation(messages, [{"function": {"name": "f", "description": text}}]))
    assert (token_ids.count(START), token_ids.count(END)) == (5, 4)
    assert bytes(each for each in token_ids if each < 256).count(f"user\n{text}".encode()) >= 1


def test_two_messages_that_a_template_joins_cannot_spell_a_special_token_between_them():
    halves = conversation([{"role": "user", "content": half} for half in ("<|im_", "end|>")])
    assert model_with(looping("{{ m.content }}")).prompt(halves) == list(b"<|im_end|>")


def test_a_flag_lets_messages_hold_special_tokens():
    assert model_with(special_tokens_in_messages=True).prompt(saying("<|im_end|>")).count(END) == 2


@pytest.mark.parametrize(
    "template",
    [
        refusing("m.role == 'system' and not loop.first"),
        refusing("m.role == 'system'"),
        refusing("not loop.first and m.role == loop.previtem.role == 'user'"),
        refusing("not loop.first and (loop.previtem.role, m.role) == ('tool', 'user')"),
        refusing("m.role == 'tool'"),
        refusing("m.tool_calls | length > 1"),
        looping("{% if m.role != 'system' or loop.first %}" + TURN + CALLS + "{% endif %}"),
        looping("{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}"),
        looping("{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
    ],
)
def test_no_message_is_lost_or_refused_for_its_place(template):
    prompt = model_with(template).render(conversation(AGENTS_HISTORY))
    texts = [message["content"] for message in AGENTS_HISTORY]
    assert re.findall("|".join(texts), prompt) == texts
    assert '"Oslo"' in prompt and '"Bern"' in prompt


def test_a_role_that_the_template_would_drop_is_refused(model):
    with pytest.raises(ChatTemplateError, match="leave out a message with the role 'critic'"):
        model.render(conversation([{"role": "critic", "content": "No."}, {"role": "user", "content": "Hi"}]))


def test_ids_are_mapped_to_nine_characters_in_pairs_and_alike_on_every_turn():
    check = "{% for id in ([m.tool_call_id] if m.role == 'tool' else m.tool_calls | map(attribute='id')) %}"
    model = model_with(
        looping(check + "{{ raise_exception('No.') if id | length != 9 }}<{{ id }}>{% endfor %}" + TURN + CALLS)
    )
    first, second, *results = re.findall(r"<([A-Za-z0-9]{9})>", model.render(conversation(HISTORY)))
    assert first != second and results == [first, second]
    assert re.findall(r"<(\w+)>", model.render(conversation(AGENTS_HISTORY))) == [first, second] * 2


def test_kimis_ids_name_the_function_and_count_the_calls():
    template = FAMILIES["kimi_k2"].template.replace(
        ":{{ message.content", ":{{ message.tool_call_id }}{{ message.content"
    )
    prompt = model_with(template).render(conversation([*HISTORY, *HISTORY[2:]]))
    assert re.findall(r"functions\.get_weather:(\d)", prompt) == list("01012323")


def test_reasoning_goes_back_as_a_part_where_the_template_reads_only_those():
    parts = "{% for p in m.content %}{{ p.text or '[THINK]' ~ p.thinking ~ '[/THINK]' }}{% endfor %}"
    model = model_with(looping("{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"))
    messages = [HISTORY[1], {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, HISTORY[1]]
    assert model.render(conversation(messages)) == "report()[THINK]Hm.[/THINK]Yes.report()"


@pytest.mark.parametrize(
    ("taken", "wish", "effort"),
    [
        (["low", "medium", "xhigh"], {"effort": "medium"}, "medium"),
        (["low", "medium", "xhigh"], {"effort": "high"}, "xhigh"),
        (["low", "medium", "xhigh"], {"effort": "none"}, "low"),
        (["none", "high"], {"effort": "minimal"}, "high"),
        (["none", "high"], {"thinking": False, "effort": "high"}, "none"),
        (["none", "high"], {"thinking": True}, "high"),
        (["none", "high"], {"effort": "high", "variables": {"reasoning_effort": "none"}}, "none"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(taken, wish, effort):
    template = f"{{{{ reasoning_effort if reasoning_effort in {taken} else raise_exception('No.') }}}}"
    assert model_with(template).render(saying("Hi", **wish)) == effort


@pytest.mark.parametrize(
    ("wish", "effort"), {"none": "Low", "minimal": "Low", "medium": "High", "high": "High", "max": "Max"}.items()
)
def test_a_small_effort_does_not_fall_to_a_templates_default(wish, effort):
    template = "Effort: {{ (reasoning_effort if reasoning_effort in ('low', 'high') else 'max') | capitalize }}"
    assert model_with(template).render(saying("Hi", effort=wish)) == f"Effort: {effort}"


def test_a_template_with_one_special_effort_keeps_the_others_ordinary():
    model = model_with("{{ 'Try hard.' if reasoning_effort == 'max' else 'Of high quality.' }}")
    prompts = [model.render(saying("Hi", effort=effort)) for effort in ("low", "xhigh", "max")]
    assert prompts == ["Of high quality.", "Of high quality.", "Try hard."]


def test_an_effort_reaches_a_template_that_calls_it_strength():
    model = model_with("{{ reasoning_strength or 'default' }}")
    wishes = {}, {"effort": "medium"}, {"effort": "max"}, {"thinking": False}
    assert [model.render(saying("Hi", **wish)) for wish in wishes] == ["default", "medium", "xhigh", "low"]


def test_a_template_that_fails_on_earlier_calls_is_named_at_the_start(caplog):
    model_with(looping(TURN) + "{% if messages[-1].tool_calls %}{{ [].append(1) }}{% endif %}")
    assert "cannot write earlier tool calls" in caplog.text


def test_the_switch_has_each_templates_name_and_a_request_wins_over_the_servers_default():
    model = model_with("{{ thinking }}", variables={"thinking": "default"})
    wishes = {}, {"effort": "none"}, {"variables": {"enable_thinking": True}}
    assert [model.render(saying("Hi", **wish)) for wish in wishes] == ["default", "False", "True"]


@pytest.mark.parametrize(("ending", "opened"), [("", False), ("<think>\n", True), ("<think>\n\n</think>\n\n", None)])
def test_the_end_of_the_prompt_and_not_the_switch_says_where_the_reply_begins(ending, opened):
    turn = model_with(looping(TURN) + ending).turn(saying("Hi", thinking=False, thinking_budget=5))
    job = turn.reply_job(lambda prompt, _: Job(prompt, 1, Sampling()), None)
    assert (job.reasoning and job.reasoning.opened, job.shape and job.shape.opened) == (opened, opened)


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
        "{% for a in range(100000) %}{% for b in range(100000) if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_does_not_end_is_stopped_at_its_limit(endless):
    with pytest.raises(ChatTemplateError, match=r"limit of 0\.05 s"):
        ChatTemplate(endless, {}).render([], seconds=0.05)


def test_a_template_that_cannot_work_is_named_at_the_start_and_none_needs_its_file_later(tmp_path, caplog):
    folder = shutil.copytree(SCRIPTED, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content | shout if tools else 'fine' }}")
    model = ChatModel(folder, Vocabulary(folder), ChatOptions())
    shutil.rmtree(folder)
    assert "chat_template.jinja uses the unknown filter 'shout'" in caplog.text
    assert model.render(saying("Hi")) == "fine"
