"""The fields and routes that vLLM's clients use, under the `openai` conventions."""

import pytest

from replies import CHAT_TOOLS, CITY, EVERYTHING, engine_request

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture
def chat(agent_server):
    return lambda text, **fields: agent_server.ok(CHAT, asking(text, **fields))


def test_streamed_reasoning_text_and_calls_join_to_the_whole_message(chat):
    whole = chat(EVERYTHING, tools=CHAT_TOOLS)
    *chunks, usage, _ = chat(EVERYTHING, tools=CHAT_TOOLS, stream=True, stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    message = whole["choices"][0]["message"]

    for key, text in ("reasoning", "Hm, é."), ("reasoning_content", "Hm, é."), ("content", "Let me look."):
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key] == text
    assert len(message["tool_calls"]) == 2
    for index, call in enumerate(message["tool_calls"]):
        first, *rest = (each for delta in deltas for each in delta.get("tool_calls", ()) if each["index"] == index)
        assert first["function"]["name"] == call["function"]["name"] and "id" in first
        assert all(each.keys() == {"index", "function"} and "name" not in each["function"] for each in rest)
        assert "".join(each["function"]["arguments"] for each in (first, *rest)) == call["function"]["arguments"]
    assert chunks[-1]["choices"][0]["finish_reason"] == whole["choices"][0]["finish_reason"] == "tool_calls"
    assert usage["usage"] == whole["usage"]
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 11}


@pytest.mark.parametrize(
    ("fields", "message", "reason"),
    [
        ({"max_tokens": 4}, {"content": None, "reasoning": "Hm", "reasoning_content": "Hm"}, "length"),
        ({"include_reasoning": False}, {"content": "Yes. No."}, "stop"),
        ({"stop": "."}, {"content": "Yes", "reasoning": "Hm.", "reasoning_content": "Hm."}, "stop"),
    ],
)
def test_reasoning_can_be_cut_or_hidden_and_no_stop_string_ends_it(chat, fields, message, reason):
    (choice,) = chat("say(<think>\nHm.\n</think>\n\nYes. No.)", **fields)["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant"} | message, reason)


def test_tokens_that_show_nothing_send_nothing(agent_server):
    request = asking(f"say(<think>{'x' * 200}</think>.)", include_reasoning=False, stream=True)
    assert agent_server.request(CHAT, request).text.count("\n\n") == 4  # The role, the text, the end and [DONE].


def test_fields_reach_the_engine_and_unset_ones_come_from_the_checkpoint(agent_server):
    fields = {
        "min_p": 0.1,
        "min_tokens": 2,
        "stop_token_ids": [1],
        "allowed_token_ids": [2, 3],
        "cache_salt": "s",
        "priority": -1,
    }
    request = engine_request(agent_server, top_k=-1, bad_words=["a"], **fields)
    assert {name: request[name] for name in fields} == fields
    assert (request["temperature"], request["top_p"], request["top_k"]) == (0.6, 0.95, 0)
    assert (request["bad_words"], request["raw_logprobs"]) == ([[32, 97], [97]], True)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_json": CITY}, '{"city": "Oslo"}'),
        ({"guided_regex": "[0-9]+"}, "12"),
        ({"guided_choice": ["ye", "yes"]}, "yes"),
        ({"guided_grammar": 'root ::= "1" [0-9]'}, "12"),
        ({"structured_outputs": {"json": CITY}}, '{"city": "Oslo"}'),
        ({"structured_outputs": {"json_object": True}}, '{"a": 1}'),
        ({"structured_outputs": {"regex": "y.*"}}, "yes"),
        ({"structured_outputs": {"choice": ["12"]}}, "12"),
        ({"structured_outputs": {"grammar": 'start: "y" /[a-z]+/'}}, "yes"),
        (
            {
                "response_format": {
                    "type": "structural_tag",
                    "triggers": ["<"],
                    "structures": [{"begin": "<c>", "schema": CITY, "end": "!"}],
                }
            },
            'In <c>{"city": "Oslo"}!',
        ),
    ],
)
def test_each_spelling_of_a_constraint_binds_chats_and_completions(agent_server, chat, fields, text):
    script = 'say(<c>?) say(In <c>{"city": "Oslo"}!) say({"a": 1}) say({"city": "Oslo"}) say(12) say(yes)'
    assert chat(script, **fields)["choices"][0]["message"]["content"] == text
    assert agent_server.ok(COMPLETE, {"prompt": script, **fields})["choices"][0]["text"] == text


def test_token_ids_and_prompt_logprobs_are_where_vllm_puts_them(agent_server, chat):
    fields = {"return_token_ids": True, "prompt_logprobs": 2, "seed": 0}
    reply = chat("say(hi)", **fields)
    (choice,) = agent_server.ok(COMPLETE, {"prompt": "say(hi)", **fields})["choices"]
    assert reply["choices"][0]["token_ids"] == choice["token_ids"] == [104, 105, 258]
    assert len(reply["prompt_logprobs"]) == len(reply["prompt_token_ids"]) == reply["usage"]["prompt_tokens"]
    assert choice["prompt_token_ids"] == list(b"say(hi)")
    assert choice["prompt_logprobs"][:2] == [
        None,
        {
            "97": {"logprob": -0.125, "rank": 1, "decoded_token": "a"},
            "98": {"logprob": -1.125, "rank": 2, "decoded_token": "b"},
        },
    ]


def test_the_end_of_a_reply_and_its_special_tokens_can_be_shown(agent_server):
    def complete(**fields):
        (choice,) = agent_server.ok(COMPLETE, {"prompt": "say(a<|im_start|>b.c)", **fields})["choices"]
        return choice["text"], choice.get("stop_reason")

    assert complete(stop=".") == ("ab", ".")
    assert complete(stop=".", include_stop_str_in_output=True, skip_special_tokens=False) == ("a<|im_start|>b.", ".")
    assert complete(stop=".", min_tokens=4) == ("ab.c", None)


def test_a_tokens_bytes_are_its_own_even_if_they_are_a_part_of_a_character(chat):
    entries = chat("say(Ç)", logprobs=True, top_logprobs=1)["choices"][0]["logprobs"]["content"]
    assert [(each["bytes"], each["top_logprobs"][0]["bytes"]) for each in entries] == [([195], [195]), ([135], [135])]


def test_the_prompts_ending_and_length_follow_the_request(agent_server):
    begun = [{"role": "user", "content": "report()"}, {"role": "assistant", "content": "So"}]
    for fields, ending in [
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nSo"),
        ({"add_generation_prompt": False}, "So<|im_end|>\n"),
        ({"add_generation_prompt": True}, "So<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": True, "chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n"),
    ]:
        assert engine_request(agent_server, begun, **fields)["text"].endswith(ending)
    assert engine_request(agent_server, truncate_prompt_tokens=21)["text"].startswith("report()")


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"prompt_embeds": "AAAA"},
        {"kv_transfer_params": {"do_remote_decode": True}},
        {"chat_template": "{{ messages }}"},
        {"best_of": 2},
        {"functions": [{"name": "f"}]},
        {"documents": [{"text": "x"}]},
        {"stop_token_ids": [9999]},
        {"min_tokens": 5, "max_tokens": 4},
        {"guided_regex": "a", "guided_choice": ["a"]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(agent_server, fields):
    reply = agent_server.request(CHAT, asking("say(x)", stream=True, **fields))
    error = reply.json["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", next(iter(fields)))


def test_an_unknown_field_is_logged_once_and_a_full_context_has_the_words_that_agents_look_for(agent_server, chat):
    for _ in range(2):
        chat("say(x)", novel_field=1, use_beam_search=False, user="someone")
    assert (agent_server.log.count("`novel_field`"), agent_server.log.count("`user`")) == (1, 0)
    assert "maximum context length" in agent_server.request(CHAT, asking("x" * 5000)).json["error"]["message"]


def test_the_token_routes_agree_with_each_other_and_with_a_chat(agent_server, chat):
    request = asking("say(é) <|im_end|>", tools=CHAT_TOOLS)
    counted = agent_server.ok("/tokenize", request)
    listed = agent_server.ok("/chat_tokenize", request)
    text = listed["templated_text"]

    assert counted["tokens"] == agent_server.ok(CHAT, request | {"return_token_ids": True})["prompt_token_ids"]
    assert [token["id"] for token in listed["tokenize_response"]] == counted["tokens"]
    assert (counted["count"], counted["max_model_len"], counted["tokens"].count(258)) == (
        len(counted["tokens"]),
        4096,
        2,
    )
    assert agent_server.ok("/detokenize", {"tokens": counted["tokens"]}) == {"prompt": text}
    assert all(
        text.encode()[each["start"] : each["stop"]].decode() == each["text"] for each in listed["tokenize_response"]
    )
    assert agent_server.ok("/tokenize", {"prompt": "a<|im_end|>"})["tokens"] == [97, 258]


def test_invocations_answers_in_the_form_of_its_body(agent_server):
    assert agent_server.ok("/invocations", asking("say(hi)"))["choices"][0]["message"]["content"] == "hi"
    assert agent_server.ok("/invocations", {"prompt": "say(hi)"})["choices"][0]["text"] == "hi"
    assert agent_server.ok("/invocations", {"inputs": "say(hi)"}) == [{"generated_text": "say(hi)hi"}]
