import json

import pytest

from replies import CHAT_TOOLS, CITY, EVERYTHING, HISTORY, call, engine_request

PATH = "/v1/messages?beta=true"
TOOLS = [{"name": "get_weather", "description": "The weather.", "input_schema": CITY}]


def body(*messages, **fields):
    listed = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return {"model": "claude-any", "max_tokens": 32000, "messages": listed, **fields}


@pytest.fixture
def send(agent_server):
    return lambda *messages, **fields: agent_server.ok(PATH, body(*messages, **fields))


def reported(message):
    return json.loads(message["content"][0]["text"])


def assembled(events):
    """The message that a stream tells of."""
    start, *middle, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks = start["message"]["content"]
    is_open = False
    for event in middle:
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        for key in event.get("delta", {}).keys() - {"type"}:
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        if not is_open and "partial_json" in blocks[-1]:
            assert blocks[-1]["input"] == {}
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    assert not is_open
    return start["message"] | ending["delta"] | {"usage": ending["usage"]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_has_thinking_text_and_tool_use_blocks(send, agent_server, stream):
    reply = send(f"cached(5){EVERYTHING}", tools=TOOLS, stream=stream)
    message = assembled(reply) if stream else reply
    counted = agent_server.ok("/v1/messages/count_tokens", body(f"cached(5){EVERYTHING}", tools=TOOLS, max_tokens=None))

    assert len({block.pop("id") for block in message["content"][2:]}) == 2
    assert message["content"][0].pop("signature")
    assert message["content"] == [
        {"type": "thinking", "thinking": "Hm, é."},
        {"type": "text", "text": "Let me look."},
        *({"type": "tool_use", "name": "get_weather", "input": {"city": city}} for city in ("Oslo", "Zürich")),
    ]
    assert (message["stop_reason"], message["stop_sequence"], message["role"]) == ("tool_use", None, "assistant")
    assert message["usage"]["cache_read_input_tokens"] == 5
    assert message["usage"]["input_tokens"] + 5 == counted["input_tokens"]


def test_claude_codes_blocks_make_the_same_prompt_as_the_chat_that_they_stand_for(send, agent_server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "Be brief."} | cached,
    ]
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "Let me look."},
        *(
            {"type": "tool_use", "id": city, "name": "get_weather", "input": {"city": city}}
            for city in ("Oslo", "Bern")
        ),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "Oslo", "content": "Rain"},
        {"type": "tool_result", "tool_use_id": "Bern", "content": [{"type": "text", "text": "Sun"}]} | cached,
    ]
    later = [{"role": "user", "content": "Go on."}, {"role": "system", "content": "Mind the time."}]
    extras = {"system": system, "tools": TOOLS, "metadata": {"user_id": "u"}, "context_management": {"edits": []}}

    for blocks, more in (results, []), ([{"type": "text", "text": "Go on."}, *results], later):
        messages = "report()", {"role": "assistant", "content": turn}, {"role": "user", "content": blocks}, *more[1:]
        assert (
            reported(send(*messages, **extras))["text"]
            == engine_request(agent_server, HISTORY + more, tools=CHAT_TOOLS)["text"]
        )


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_that_is_omitted_still_reaches_the_next_turn(send, stream):
    reply = send(EVERYTHING, tools=TOOLS, thinking={"type": "adaptive", "display": "omitted"}, stream=stream)
    content = (assembled(reply) if stream else reply)["content"]
    failed = {"type": "tool_result", "tool_use_id": content[2]["id"], "content": "No sky", "is_error": True}
    prompt = reported(
        send("report()", {"role": "assistant", "content": content}, {"role": "user", "content": [failed]})
    )
    assert content[0]["thinking"] == ""
    assert "<think>\nHm, é.\n</think>" in prompt["text"] and "Error: No sky" in prompt["text"]


def test_a_deferred_tool_is_shown_once_the_clients_search_has_found_it(send):
    tools = [{"name": "search", "input_schema": {}}, TOOLS[0] | {"defer_loading": True}]
    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
    found = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "get_weather"}],
    }
    before = reported(send("report()", tools=tools))["text"]
    after = reported(send("report()", search, {"role": "user", "content": [found]}, tools=tools))["text"]
    assert "get_weather" not in before
    assert "The weather." in after and "get_weather is available" in after


def test_thinking_is_switched_and_capped_and_max_tokens_is_lowered_to_the_room(send):
    off = reported(send("report()", thinking={"type": "disabled"}, output_config={"effort": "high"}))
    capped = reported(send("report()", thinking={"type": "enabled", "budget_tokens": 7}))
    assert off["text"].endswith("</think>\n\n") and off["reasoning"] is None
    assert (capped["reasoning"]["budget"], capped["max_new_tokens"]) == (7, 4096 - capped["prompt"])


@pytest.mark.parametrize(
    ("fields", "text", "ending"),
    [
        ({}, "one two", ("end_turn", None)),
        ({"max_tokens": 2}, "on", ("max_tokens", None)),
        ({"stop_sequences": ["x", " t"]}, "one", ("stop_sequence", " t")),
    ],
)
def test_a_message_says_why_it_ended(send, fields, text, ending):
    for message in send("say(one two)", **fields), assembled(send("say(one two)", stream=True, **fields)):
        assert (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]) == (text, *ending)


def test_a_format_and_a_choice_of_tool_bind_the_reply(send):
    script = f'say(No.) say({call(city="Oslo")}) say({{"city": "Oslo"}})'
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    assert reported(send(script, output_config=wanted)) == {"city": "Oslo"}
    for choice, kind in (
        ({"type": "any"}, "tool_use"),
        ({"type": "tool", "name": "get_weather"}, "tool_use"),
        ({"type": "none"}, "text"),
    ):
        assert send(script, tools=TOOLS, tool_choice=choice)["content"][0]["type"] == kind
    single = send(EVERYTHING, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block["type"] for block in single["content"]] == ["thinking", "text", "tool_use"]


def test_a_failure_is_a_streams_last_event(send):
    last = send("fail(2)", stream=True)[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("request_body", "complaint"),
    [
        (body("x", max_tokens=None), "`max_tokens` is required"),
        (body("x" * 5000, stream=True), "prompt is too long: 5019 tokens > 4095 maximum"),
        (body({"role": "user", "content": [IMAGE]}), "text only"),
        (
            body({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}]}),
            "text only",
        ),
        (body({"role": "tool", "content": "x"}), "`messages.0.role`"),
        (body("x", tools=[{"type": "web_search_20250305", "name": "web_search"}]), "runs no tools"),
        (body("x", tools=TOOLS, tool_choice={"type": "tool"}), "`tool_choice.name`"),
        (body("x", mcp_servers=[{}]), "`mcp_servers`"),
        (b"{", "not valid JSON"),
    ],
)
def test_a_bad_request_gets_anthropics_error_under_either_conventions(scripted_server, request_body, complaint):
    reply = scripted_server.request(PATH, request_body)
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (400, "error", "invalid_request_error")
    assert complaint in reply.json["error"]["message"]
    assert reply.headers["request-id"]


def test_an_unknown_route_below_messages_gets_anthropics_error(scripted_server):
    reply = scripted_server.request("/v1/messages/batches", {})
    assert (reply.status, reply.json["error"]["type"]) == (404, "not_found_error")
