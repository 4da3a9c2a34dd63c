"""Agents' own clients against a real server, whose model gives known replies."""

import asyncio
import json

import anthropic
import openai
import pytest

from formats import SCRIPTED
from replies import CHAT_TOOLS, CITY, WEATHER
from servers import Server

EVENT = {"title": 'Tea "東京" 🍵', "when": {"day": 3, "tags": ["a", "b"]}, "remind": True}
FUNCTIONS = [WEATHER, {"name": "add_event", "parameters": {"type": "object"}}]
# What each client must see when the user says CALLS and then MIXED, and every call gets a result.
LOOP = [
    ("I need two tools.", "", [("get_weather", {"city": "Zürich"}), ("add_event", EVENT)]),
    ("The tool replied.", "It is 21 °C there.", []),
    ("", "Let me look.", [("get_weather", {"city": "Oslo"})]),
    ("The tool replied.", "It is 21 °C there.", []),
]
ANSWER = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
FLAGS = "--api-key", "key", "--max-model-len", 4096, "--max-batch-total-tokens", 16384


@pytest.fixture(scope="module")
def server():
    with Server(SCRIPTED, *FLAGS) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
        yield client


def run_loop(take_turn):
    """`take_turn(history)` adds the reply, and results for its calls. It returns the reasoning, text and calls."""
    history, turns = [], []
    for trigger in "CALLS", "MIXED":
        history.append({"role": "user", "content": trigger})
        turns.append(take_turn(history))
        turns.append(take_turn(history))
    return turns


def ask(client, trigger, **fields):
    messages = [{"role": "user", "content": trigger}]
    return client.chat.completions.create(model="any", messages=messages, extra_body=fields)


def test_openais_client_finishes_a_streamed_tool_loop_in_chat(client):
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]

    def take_turn(history):
        with client.chat.completions.stream(model="any", messages=history, tools=tools) as stream:
            (choice,) = stream.get_final_completion().choices
        calls = choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        history += [choice.message, *({"role": "tool", "tool_call_id": call.id, "content": "21"} for call in calls)]
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return getattr(choice.message, "reasoning", ""), choice.message.content or "", made

    assert run_loop(take_turn) == LOOP


def test_openais_client_finishes_a_streamed_tool_loop_in_responses(client):
    tools = [{"type": "function", **function} for function in FUNCTIONS]

    def take_turn(history):
        with client.responses.stream(model="any", input=history, tools=tools) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        history += response.output
        history += [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in calls]
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        return reasoning, response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]

    assert run_loop(take_turn) == LOOP


def test_anthropics_client_finishes_a_streamed_tool_loop(server):
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    cached = []

    def take_turn(history):
        request = {"model": "claude-any", "messages": history, "tools": tools}
        with client.messages.stream(max_tokens=32000, **request) as stream:
            message = stream.get_final_message()
        cached.append(message.usage.cache_read_input_tokens)
        assert message.usage.input_tokens + cached[-1] == client.messages.count_tokens(**request).input_tokens
        calls = [block for block in message.content if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls]
        history.append({"role": "assistant", "content": message.content})
        history += [{"role": "user", "content": results}] if results else []
        thinking, text = ("".join(getattr(block, key, "") for block in message.content) for key in ("thinking", "text"))
        return thinking, text, [(call.name, call.input) for call in calls]

    with anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0) as client:
        assert run_loop(take_turn) == LOOP
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.count_tokens(model="any", messages=[])
    assert cached[1] > 0


@pytest.mark.parametrize(
    "model", ["OpenAIResponsesModel", pytest.param("OpenAIChatCompletionsModel", marks=pytest.mark.slow)]
)
def test_the_agents_sdk_finishes_a_streamed_tool_loop_with_strict_tools(server, monkeypatch, model):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents
    import pydantic

    agents.set_tracing_disabled(True)
    made = []

    class When(pydantic.BaseModel):
        day: int
        tags: list[str]

    @agents.function_tool
    def get_weather(city: str) -> str:
        made.append(("get_weather", {"city": city}))
        return "21"

    @agents.function_tool
    def add_event(title: str, when: When, remind: bool) -> str:
        made.append(("add_event", {"title": title, "when": when.model_dump(), "remind": remind}))
        return "Done"

    async def converse():
        history, answers = [], []
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
            agent = agents.Agent("helper", model=getattr(agents, model)("any", client), tools=[get_weather, add_event])
            for trigger in "CALLS", "MIXED":
                run = agents.Runner.run_streamed(agent, [*history, {"role": "user", "content": trigger}])
                async for _ in run.stream_events():
                    pass
                history = run.to_input_list()
                answers.append(run.final_output)
        return answers

    assert asyncio.run(converse()) == ["It is 21 °C there."] * 2
    assert sorted(made, key=str) == sorted((call for *_, calls in LOOP for call in calls), key=str)


def test_a_grammar_binds_the_answer_and_leaves_the_reasoning_free_even_beside_tools(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}
    message = ask(client, "SHAPE", response_format=wanted, tools=CHAT_TOOLS).choices[0].message
    assert (message.reasoning, message.content) == ("JSON is wanted.", '{"answer": 42}')


def test_reasoning_can_be_capped_or_switched_off(client):
    capped = ask(client, "THINK", thinking_token_budget=4, max_tokens=8)
    off = ask(client, "THINK", reasoning_effort="none")
    assert (capped.choices[0].message.reasoning, capped.usage.completion_tokens_details.reasoning_tokens) == ("Six", 6)
    assert (off.choices[0].message.content, off.usage.completion_tokens_details.reasoning_tokens) == (
        "The answer is 42.",
        0,
    )


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_keyword_that_cannot_be_enforced_refuses_no_ordinary_tool(client, choice):
    odd = {"name": "odd", "parameters": {"type": "object", "propertyNames": {"pattern": "^[A-Z]+$"}}}
    tools = [*CHAT_TOOLS, {"type": "function", "function": odd}]
    reply = ask(client, "CALLS", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ['{"city": "Zürich"}']
    odd["strict"] = True
    with pytest.raises(openai.BadRequestError, match="propertyNames"):
        ask(client, "CALLS", tools=tools, tool_choice=choice)


def test_a_named_tool_is_called_after_the_reasoning_though_the_model_would_answer(client):
    reply = ask(
        client, "THINK", tools=CHAT_TOOLS, tool_choice={"type": "function", "function": {"name": "get_weather"}}
    )
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("Six sevens: 6 \N{MULTIPLICATION SIGN} 7.", None)
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in CITY["properties"]["city"]["enum"]


@pytest.mark.parametrize("text", ["<tool_call>", "x<|im_end|>y"])
def test_a_grammar_may_spell_the_text_of_an_added_token(client, text):
    schema = {"properties": {"a": {"const": text}}, "required": ["a"]}
    assert json.loads(ask(client, "PLAIN", guided_json=schema).choices[0].message.content) == {"a": text}


def test_logprobs_are_the_models_own_however_tokens_are_drawn(client):
    def second_best(**fields):
        reply = ask(client, "PLAIN", logprobs=True, top_logprobs=3, max_tokens=1, **fields)
        return reply.choices[0].logprobs.content[0].top_logprobs[1].logprob

    assert second_best(temperature=0) == second_best(temperature=2) == second_best(top_p=0.5) < -20


@pytest.mark.slow
def test_asking_for_token_ids_changes_nothing_else_in_a_stream_with_logprobs(client):
    def choices(**fields):
        request = {"model": "any", "messages": [{"role": "user", "content": "CALLS"}], "tools": CHAT_TOOLS}
        stream = client.chat.completions.create(**request, top_logprobs=2, stream=True, extra_body=fields)
        without_ids = {"token_ids": True, "delta": {"tool_calls": {"__all__": {"id"}}}}
        return [chunk.choices[0].model_dump(exclude=without_ids, exclude_unset=True) for chunk in stream]

    # A cached prefix would change the last bits.
    assert choices(cache_salt="a") == choices(cache_salt="b", return_token_ids=True)


@pytest.mark.slow
def test_drafts_change_no_call_no_constrained_answer_and_no_cap(client, start_server):
    def replies(client):
        asked = [
            ask(client, "CALLS", tools=CHAT_TOOLS),
            ask(client, "CALLS", tools=CHAT_TOOLS, tool_choice="required", parallel_tool_calls=False),
            ask(client, "SHAPE", guided_json=ANSWER),
            ask(client, "THINK", thinking_token_budget=4, max_tokens=6),
        ]
        without_ids = {"tool_calls": {"__all__": {"id"}}}
        return [
            (each.choices[0].message.model_dump(exclude=without_ids), each.usage.completion_tokens) for each in asked
        ]

    server = start_server(SCRIPTED, *FLAGS, "--speculate", 3, "--drafter", "ngram", "--fixed-drafts")
    assert replies(client.with_options(base_url=f"{server.url}/v1")) == replies(client)


@pytest.mark.slow
def test_under_model_id_reasoning_stays_in_the_text_and_a_reply_has_one_call(start_server):
    server = start_server("--model-id", SCRIPTED, *FLAGS)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
        thought = ask(client, "SHAPE").choices[0].message
        bound = ask(client, "PLAIN", response_format={"type": "regex", "value": "Hello!"}).choices[0].message
        calling = ask(client, "CALLS", tools=CHAT_TOOLS).choices[0]
        with pytest.raises(openai.UnprocessableEntityError):
            ask(client, "PLAIN", top_logprobs=6)
    assert (thought.content, thought.model_extra) == ('<think>\nJSON is wanted.\n</think>\n\n{"answer": 42}', {})
    assert bound.content == "Hello!"
    assert (len(calling.message.tool_calls), calling.finish_reason) == (1, "tool_calls")
