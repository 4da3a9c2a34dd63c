import json

import pytest


@pytest.fixture
def generate(scripted_server):
    return lambda inputs, path="/generate", **given: scripted_server.ok(path, {"inputs": inputs, "parameters": given})


@pytest.fixture
def asked(generate):
    """What the engine is asked for these parameters."""
    return lambda **parameters: json.loads(generate("report()", **parameters)["generated_text"])


def test_the_root_answers_with_a_list_and_repeats_the_prompt_by_default(generate):
    assert generate("say(hi)") == {"generated_text": "hi"}
    assert generate("say(hi)", "/") == [{"generated_text": "say(hi)hi"}]
    assert generate("say(hi)", "/", return_full_text=False) == [{"generated_text": "hi"}]


def test_details_list_the_end_token_but_the_text_omits_it(generate):
    reply = generate("say( Paris)", details=True, seed=0)
    assert reply == {
        "generated_text": " Paris",
        "details": {
            "finish_reason": "eos_token",
            "generated_tokens": 2,
            "seed": None,
            "prefill": [],
            "tokens": [
                {"id": 260, "text": " Paris", "logprob": -0.125, "special": False},
                {"id": 258, "text": "<|im_end|>", "logprob": -0.125, "special": True},
            ],
        },
    }


def test_a_stream_has_one_event_per_token_and_its_summary_in_the_last(scripted_server):
    parameters = {"details": True, "do_sample": True, "seed": 0, "max_new_tokens": 4}
    reply = scripted_server.request("/", {"inputs": "say(\u2028ab)", "parameters": parameters, "stream": True})
    *early, last = reply.events

    assert reply.text.isascii()
    assert [(event["index"], event["token"]["text"]) for event in reply.events] == [
        (1, ""),
        (2, ""),
        (3, "\u2028"),
        (4, "a"),
    ]
    assert all(event["generated_text"] is None and event["details"] is None for event in early)
    assert last["generated_text"] == "say(\u2028ab)\u2028a"
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 4, "seed": 0, "input_length": 10}
    assert (reply.headers["x-accel-buffering"], reply.headers["x-compute-characters"]) == ("no", "8")


def test_a_character_that_is_never_finished_is_not_sent(generate):
    assert generate("say(a😀)", max_new_tokens=3)["generated_text"] == "a"


def test_nulls_and_unknown_fields_change_nothing(generate):
    nulls = dict.fromkeys(["stop", "do_sample", "best_of", "grammar", "details", "top_n_tokens", "temperature", "seed"])
    assert generate("say(hi)", **nulls, novel=[1], watermark=True, adapter_id="x") == {"generated_text": "hi"}


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({}, 0),
        ({"seed": 3, "repetition_penalty": 1.2, "temperature": 1}, 0),
        ({"do_sample": True}, 1),
        ({"temperature": 0.5}, 0.5),
        ({"top_k": 3}, 1),
        ({"top_p": 0.5}, 1),
        ({"typical_p": 0.5}, 1),
        ({"temperature": 1e-300}, 1e-5),
    ],
)
def test_only_a_sampling_field_turns_sampling_on(asked, parameters, temperature):
    assert asked(**parameters)["temperature"] == temperature


def test_a_request_without_parameters_samples(scripted_server):
    assert json.loads(scripted_server.ok("/generate", {"inputs": "report()"})["generated_text"])["temperature"] == 1


def test_parameters_reach_the_engine_and_the_frequency_penalty_is_tgis(asked):
    given = {"top_k": 3, "top_p": 0.5, "typical_p": 0.25, "repetition_penalty": 1.5, "seed": 2**64 - 1}
    request = asked(**given, frequency_penalty=-1)
    assert request.items() >= (given | {"share_penalty": -1, "frequency_penalty": 0}).items()


def test_a_plain_request_makes_the_engine_compute_no_logprobs(asked):
    assert asked().items() >= {"logprobs": None, "prompt_logprobs": None, "grammar": None}.items()


def test_the_token_limit_is_the_room_that_is_left_unless_a_small_one_would_not_fit(asked, scripted_server):
    assert asked()["max_new_tokens"] == asked(max_new_tokens=10**6)["max_new_tokens"] == 4096 - len("report()")
    reply = scripted_server.request("/generate", {"inputs": "x" * 4000, "parameters": {"max_new_tokens": 97}})
    assert reply.status == 422
    assert "4000 + 97" in reply.json["error"]


def test_truncate_keeps_the_last_tokens_and_the_full_text_keeps_them_all(generate):
    inputs = "x" * 5000 + "report()"
    text = generate(inputs, truncate=10, return_full_text=True)["generated_text"]
    assert json.loads(text.removeprefix(inputs))["text"] == "xxreport()"


@pytest.mark.parametrize(
    ("said", "parameters", "text", "reason"),
    [
        ("the END of it", {"stop": ["END"]}, "the END", "stop_sequence"),
        ("one.\ntwo", {"stop": ["."]}, "one.\n", "stop_sequence"),
        ("in Paris now", {"stop": ["Pari"]}, "in Paris now", "eos_token"),
        ("a<|unused|>b", {"stop": ["<|unused|>"]}, "a", "stop_sequence"),
        ("ab", {"stop": ["say", ""]}, "ab", "eos_token"),
        ("abc", {"stop": ["b"], "max_new_tokens": 2}, "ab", "length"),
        ("a", {"stop": ["<|im_end|>"]}, "a", "eos_token"),
    ],
)
def test_a_stop_fires_at_the_end_of_a_token_and_stays_in_the_text(generate, said, parameters, text, reason):
    reply = generate(f"say({said})", details=True, **parameters)
    last = generate(f"say({said})", "/generate_stream", details=True, **parameters)[-1]
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)
    assert (last["generated_text"], last["details"]["finish_reason"]) == (text, reason)


def test_top_tokens_are_best_first_and_leave_out_what_was_ruled_out(generate):
    parameters = {"top_n_tokens": 3, "top_k": 2, "seed": 0, "max_new_tokens": 1}
    listed = generate("x", details=True, **parameters)["details"]["top_tokens"]
    assert [[(token["text"], token["logprob"]) for token in top] for top in listed] == [[("a", -0.125), ("b", -1.125)]]
    assert generate("x", "/generate_stream", **parameters)[0]["top_tokens"] == listed[0]


def test_best_of_returns_the_likeliest_and_lists_the_loser_with_its_own_seed(generate):
    for _ in range(20):  # The seeds are random, and decide the scripted logprobs.
        details = generate("x", best_of=2, do_sample=True, details=True, max_new_tokens=2)["details"]
        (loser,) = details["best_of_sequences"]
        assert details["tokens"][0]["logprob"] >= loser["tokens"][0]["logprob"]
        assert loser["seed"] != details["seed"]
        assert (loser["generated_text"], loser["finish_reason"]) == ("ab", "length")


def test_prefill_details_need_their_flag(generate, launch_scripted):
    parameters = {"decoder_input_details": True, "max_new_tokens": 1, "seed": 0}
    assert generate("xy", **parameters)["details"]["prefill"] == []
    server = launch_scripted("--enable-prefill-logprobs").wait_until_ready()
    prefill = server.ok("/generate", {"inputs": "xy", "parameters": parameters})["details"]["prefill"]
    assert prefill == [{"id": 120, "text": "x", "logprob": None}, {"id": 121, "text": "y", "logprob": -0.125}]


SCHEMA = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "regex", "value": r'\{"n": \d\}'},
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}},
    ],
)
def test_every_spelling_of_a_grammar_rules_out_other_values_extra_keys_and_padding(generate, grammar):
    inputs = 'say(1) say({"n": "1"}) say({"n": 1, "m": 2}) say({"n":    1}) say({"n": 7})'
    assert generate(inputs, grammar=grammar)["generated_text"] == '{"n": 7}'


def test_a_reply_carries_tgis_headers(scripted_server):
    headers = scripted_server.request("/generate", {"inputs": "say(é)"}).headers
    wanted = {
        "compute-type": "1-scripted-card",
        "compute-characters": "6",
        "prompt-tokens": "7",
        "generated-tokens": "3",
    }
    assert {name: headers[f"x-{name}"] for name in wanted} == wanted
    parts = [int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference")]
    assert 0 <= int(headers["x-total-time"]) - sum(parts) <= 3  # Each is rounded down.
    assert int(headers["x-time-per-token"]) <= parts[2] <= float(headers["x-compute-time"]) * 1000 + 1


def test_tokenize_gives_offsets_in_bytes(scripted_server):
    tokens = scripted_server.ok("/tokenize", {"inputs": "é Paris"})
    assert tokens[-1] == {"id": 260, "text": " Paris", "start": 2, "stop": 8}
    assert [token["id"] for token in tokens] == [195, 169, 260]
