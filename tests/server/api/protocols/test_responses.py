import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from replies import CHAT_TOOLS, CITY, EVERYTHING, HISTORY, WEATHER, call, engine_request

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture
def respond(agent_server):
    return lambda items, **fields: agent_server.ok(PATH, {"input": items, **fields})


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def text_in(response):
    return response["output"][-1]["content"][0]["text"]


def test_a_response_has_reasoning_text_and_calls_as_the_official_types_describe_them(respond):
    reply = respond(f"cached(5){EVERYTHING}", tools=TOOLS)
    response = Response.model_validate(reply)
    reasoning, _, *calls = response.output

    assert (response.status, response.model, response.output_text) == ("completed", "tiny", "Let me look.")
    assert reasoning.content[0].text == "Hm, é."
    assert [(each.name, each.arguments) for each in calls] == [
        ("get_weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Zürich")
    ]
    assert len({each.id for each in response.output} | {each.call_id for each in calls}) == 6
    usage = response.usage
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (5, 11)
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_stream_is_in_order_and_its_pieces_join_to_the_whole_response(respond):
    events = respond(EVERYTHING, tools=TOOLS, stream=True)
    final = events[-1]["response"]
    kinds = [event["type"].removeprefix("response.") for event in events]

    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [kind for kind in kinds if not kind.endswith(".delta")] == [
        *("created", "in_progress"),
        *("output_item.added", "reasoning_text.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done") * 2,
        "completed",
    ]
    assert (events[0]["response"]["id"], events[0]["response"]["output"]) == (final["id"], [])
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == final["output"]
    assert without_ids(final["output"]) == without_ids(respond(EVERYTHING, tools=TOOLS)["output"])
    for index, item in enumerate(final["output"]):
        added, *own = (event for event in events if event.get("output_index") == index)
        pieces = [event["delta"] for event in own if event.get("item_id") == item["id"] and "delta" in event]
        assert not added["item"].get("content") and not added["item"].get("arguments")
        assert len(pieces) > 3
        assert "".join(pieces) == (item.get("arguments") or item["content"][0]["text"])


def test_items_make_the_same_prompt_as_the_chat_that_they_stand_for(respond, agent_server):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "report()"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {
            "type": "message",
            "id": "1",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Let me look."}],
        },
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call", "call_id": "b", "name": "get_weather", "arguments": '{"city":"Bern"}'},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Sun"}]},
    ]
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    request = json.loads(text_in(respond(items, instructions="Be brief.", tools=TOOLS, **codex)))
    assert request["text"] == engine_request(agent_server, HISTORY, tools=CHAT_TOOLS)["text"]


def test_codexs_kinds_of_tool_are_functions_to_the_model_and_come_back_as_they_were_declared(respond, agent_server):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "namespace", "name": "sky", "tools": TOOLS}],
    }
    tools = [patch, {"type": "web_search", "external_web_access": False}]
    script = "say(" + call("patch", input='a "b"\n') + call("sky__get_weather", city="Oslo") + ")"

    events = respond([added, {"role": "user", "content": script}], tools=tools, stream=True)
    output = events[-1]["response"]["output"]
    prompt = json.loads(text_in(respond([added, {"role": "user", "content": "report()"}, *output], tools=tools)))[
        "text"
    ]

    TypeAdapter(list[ResponseStreamEvent]).validate_python([event for event in events if "response" not in event])
    assert without_ids(output) == [
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": 'a "b"\n'},
        {
            "type": "function_call",
            "status": "completed",
            "name": "get_weather",
            "namespace": "sky",
            "arguments": '{"city": "Oslo"}',
        },
    ]
    assert script[4:-1].replace("><", ">\n<") in prompt
    assert "start: X" in prompt and "web_search" not in prompt
    assert agent_server.log.count("hosted tool `web_search`") == 1


def test_a_limit_makes_the_response_incomplete_and_its_message_can_be_continued(respond):
    last = respond("say(Hello)", max_output_tokens=3, stream=True)[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == ("response.incomplete", {"reason": "max_output_tokens"})
    request = json.loads(text_in(respond([{"role": "user", "content": "report()"}, *response["output"]])))
    assert request["text"].endswith("assistant\nHel")


def test_settings_reach_the_engine_and_the_template(respond):
    fields = {"reasoning": {"effort": "none"}, "temperature": 0.5, "min_p": 0.25, "max_output_tokens": 10**6}
    request = json.loads(text_in(respond("report()", **fields)))
    assert request["text"].endswith("<think>\n\n</think>\n\n")
    assert (request["temperature"], request["min_p"]) == (0.5, 0.25)
    assert request["max_new_tokens"] == 4096 - request["prompt"]


def test_a_format_and_a_choice_of_tool_bind_the_reply(respond):
    script = f'say(No.) say({call(city="Oslo")}) say({{"city": "Oslo"}})'
    wanted = {"format": {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}}
    assert text_in(respond(script, text=wanted)) == '{"city": "Oslo"}'
    named = {"type": "function", "name": "get_weather"}
    for choice in "required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        assert respond(script, tools=TOOLS, tool_choice=choice)["output"][0]["type"] == "function_call"


def test_logprobs_are_those_of_the_texts_tokens(respond):
    (part,) = respond("say(<think>\nHm\n</think>é!)", top_logprobs=2)["output"][1]["content"]
    assert [(each["bytes"], len(each["top_logprobs"])) for each in part["logprobs"]] == [
        ([195], 2),
        ([169], 2),
        ([33], 2),
    ]


def test_a_full_context_and_a_failure_end_a_stream_as_codex_expects(respond, agent_server):
    for text, code in ("x" * 5000, "context_length_exceeded"), ("fail(2)", "server_error"):
        first, *_, last = respond(text, stream=True)
        assert (first["type"], last["type"]) == ("response.created", "response.failed")
        assert last["response"]["error"]["code"] == code
    reply = agent_server.request(PATH, {"input": "x" * 5000})
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ({"background": True}, "`background`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"prompt_logprobs": 0}, "`prompt_logprobs`"),
        ({"input": []}, "`input`"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "text only"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "call_id` is required"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "no message"),
        ({"text": {"format": {"type": "json_schema"}}}, "`text.format.schema`"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "`tool_choice"),
    ],
)
def test_a_bad_request_gets_openais_error_under_either_conventions(scripted_server, fields, complaint):
    reply = scripted_server.request(PATH, {"input": "say(x)", "stream": True} | fields)
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert complaint in reply.json["error"]["message"]
