import json

import pytest

from servers import Reply

WEATHER = {
    "name": "weather",
    "parameters": {"properties": {"days": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "clock"}}]
PICK = {name: f'say({{"name": "{name}", "arguments":)' for name in ("weather", "clock", "no_tool")}
ARGUMENTS = 'say( {"days": "x"}}) say( {"days": 3}}) say( {}})'


@pytest.fixture
def chat(scripted_server):
    def send(*messages, **fields):
        listed = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
        return scripted_server.ok("/v1/chat/completions", {"messages": listed, **fields})

    return send


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_reply_is_an_assistant_message_streamed_or_not(chat):
    reply, events = chat("say(hi)"), chat("say(hi)", stream=True)
    message = {"role": "assistant", "content": "hi"}
    assert reply["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    deltas = [event["choices"][0]["delta"] for event in events[:-1]]
    assert deltas == [{"role": "assistant", "content": "h"}, {"content": "i"}, {"content": ""}]
    assert (reply["object"], events[0]["object"], events[-1]) == ("chat.completion", "chat.completion.chunk", "[DONE]")


def test_streamed_logprobs_join_to_the_unstreamed_ones(chat):
    asked = {"top_logprobs": 4, "top_k": 3, "seed": 1}
    script = 'say(Ç "😀\\ Paris)'
    whole = chat(script, **asked)["choices"][0]["logprobs"]["content"]
    events = chat(script, **asked, stream=True)[:-1]
    assert [entry for event in events for entry in event["choices"][0]["logprobs"]["content"]] == whole
    assert [rival["logprob"] for rival in whole[1]["top_logprobs"]] == [-0.25, -1.25, -2.25, -9999]


def test_the_template_gets_joined_parts_and_a_generation_prompt(chat):
    parts = [{"type": "text", "text": "rep"}, {"type": "text", "text": "ort()"}]
    messages = {"role": "developer", "content": "Be brief.", "name": None}, {"role": "user", "content": parts, "x": 1}
    request = json.loads(content(chat(*messages, max_completion_tokens=999)))
    wanted = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nreport()<|im_end|>\n<|im_start|>assistant\n"
    assert (request["text"], request["max_new_tokens"]) == (wanted, 999)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "file"])
def test_a_part_that_is_not_text_is_refused_since_only_text_is_served(scripted_server, kind, stream):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"url": "data:image/png;base64,AAAA"}}]
    body = {"messages": [{"role": "user", "content": parts}], "stream": stream}
    reply = scripted_server.request("/v1/chat/completions", body)
    assert (reply.status, reply.json["error_type"]) == (422, "validation")
    assert "`messages.0.content.1.type`: this model is served for its text only" in reply.json["error"]
    assert kind in reply.json["error"]


def test_a_final_assistant_message_is_continued(chat):
    request = json.loads(content(chat("report()", {"role": "assistant", "content": "It is "})))
    assert request["text"].endswith("<|im_start|>assistant\nIt is ")


def test_logprobs_list_exactly_as_many_alternatives_as_asked(chat):
    entries = chat("say(hi)", logprobs=True, top_logprobs=3, top_k=1, seed=0)["choices"][0]["logprobs"]["content"]
    assert [(each["token"], each["logprob"]) for each in entries] == [("h", -0.125), ("i", -0.125)]
    assert [each["token"] for each in entries[0]["top_logprobs"]] == ["h", "i", "j"]
    first = chat("say(hi)", logprobs=True, stream=True)[0]["choices"][0]["logprobs"]["content"]
    assert [(each["token"], each["top_logprobs"]) for each in first] == [("h", [])]


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("response_format", "text"),
    [
        ({"type": "text"}, "12"),
        ({"type": "regex", "value": "[a-z]+"}, "word"),
        ({"type": "json_object"}, '{"any": [1]}'),
        ({"type": "json_object", "value": SCHEMA}, '{"n": 1}'),
        ({"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}}, '{"n": 1}'),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}, '{"n": 1}'),
    ],
)
def test_response_format_constrains_the_reply_in_either_spelling(chat, response_format, text):
    assert content(chat('say(12) say(word) say({"any": [1]}) say({"n": 1})', response_format=response_format)) == text


@pytest.mark.parametrize(
    ("choice", "picks", "name", "arguments"),
    [
        ("auto", PICK["weather"], "weather", '{"days": 3}'),
        (None, PICK["clock"], "clock", "{}"),
        ("required", PICK["no_tool"] + PICK["clock"], "clock", "{}"),
        ("weather", PICK["clock"], "weather", '{"days": 3}'),
        ({"type": "function", "function": {"name": "weather"}}, "", "weather", '{"days": 3}'),
    ],
)
def test_a_tool_call_fits_its_schema_streamed_or_not(chat, choice, picks, name, arguments):
    (whole,) = chat(picks + ARGUMENTS, tools=TOOLS, tool_choice=choice, stop=['"'])["choices"]
    chunks = [
        event["choices"][0] for event in chat(picks + ARGUMENTS, tools=TOOLS, tool_choice=choice, stream=True)[:-1]
    ]

    (call,) = whole["message"]["tool_calls"]
    assert (call["type"], call["function"]) == ("function", {"name": name, "arguments": arguments})
    assert (whole["message"]["content"], whole["finish_reason"], chunks[-1]["finish_reason"]) == (
        None,
        *["tool_calls"] * 2,
    )
    deltas = [chunk["delta"]["tool_calls"][0] for chunk in chunks]
    joined = {key: "".join(delta["function"].get(key, "") for delta in deltas) for key in ("name", "arguments")}
    assert joined == call["function"]
    assert [("id" in delta, delta["index"]) for delta in deltas] == [(True, 0)] + [(False, 0)] * (len(deltas) - 1)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_model_that_needs_no_tool_answers_in_words(chat, choice):
    (reply,) = chat("say(hello)" + PICK["no_tool"], tools=TOOLS, tool_choice=choice)["choices"]
    assert (reply["message"], reply["finish_reason"]) == ({"role": "assistant", "content": "hello"}, "stop")


def test_choices_that_call_the_same_tool_have_their_own_ids_and_count_their_prompt_once(chat):
    one, two = (chat(PICK["clock"] + ARGUMENTS, tools=TOOLS, n=n) for n in (1, 2))
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in two["choices"]}) == 2
    assert one["usage"]["prompt_tokens"] == two["usage"]["prompt_tokens"]


def test_a_call_that_is_cut_short_says_so(chat):
    (reply,) = chat(PICK["weather"] + ARGUMENTS, tools=TOOLS, max_tokens=4)["choices"]
    assert (reply["message"]["tool_calls"][0]["function"]["arguments"], reply["finish_reason"]) == ('{"d', "length")


def test_a_template_without_tools_still_shows_the_model_earlier_calls_and_their_results(chat):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days":3}'}}
    history = {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "rain"}
    text = json.loads(content(chat("report()", *history)))["text"]
    assert 'assistant\n{"name": "weather", "arguments": {"days": 3}}<|im_end|>\n<|im_start|>tool\nrain' in text


@pytest.mark.slow
def test_chats_whose_template_does_not_end_get_an_error_and_hold_up_no_other(launch_scripted):
    endless = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    template = "{% if 'loop' in messages[0].content %}" + endless + "{% endif %}{{ messages[0].content }}"
    server = launch_scripted("--chat-template", template).wait_until_ready()
    path = "/v1/chat/completions"
    stuck = [server.send(path, {"messages": [{"role": "user", "content": "loop"}]}) for _ in range(2)]

    assert content(server.ok(path, {"messages": [{"role": "user", "content": "say(hi)"}]})) == "hi"
    assert server.metric("tgi_request_failure", err="template") == 0
    for connection in stuck:
        assert "limit of 10 s" in Reply.read(connection.getresponse()).json["error"]
