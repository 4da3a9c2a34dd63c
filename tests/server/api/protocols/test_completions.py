import json

import pytest


@pytest.fixture
def complete(scripted_server):
    return lambda prompt, **fields: scripted_server.ok("/v1/completions", {"model": "tgi", "prompt": prompt, **fields})


def streamed(events, index=0):
    assert events[-1] == "[DONE]"
    return [choice for event in events[:-1] for choice in event["choices"] if choice["index"] == index]


def test_a_reply_has_every_key_that_clients_require(complete):
    reply = complete("say(hi)")
    assert reply["choices"] == [{"index": 0, "text": "hi", "logprobs": None, "finish_reason": "stop"}]
    assert reply["usage"] == {
        "prompt_tokens": 7,
        "completion_tokens": 3,
        "total_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert [type(reply[key]) for key in ("id", "model", "system_fingerprint", "created")] == [str, str, str, int]
    assert reply["object"] == "text_completion"


def test_a_stream_has_a_chunk_per_token_then_usage_then_done(complete):
    events = complete("say(é)", stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [(each["text"], each["finish_reason"]) for each in streamed(events)] == [
        ("", None),
        ("é", None),
        ("", "stop"),
    ]
    assert (events[-2]["choices"], events[-2]["usage"]["completion_tokens"]) == ([], 3)
    assert len({event["id"] for event in events[:-1]}) == 1
    assert len(complete("say(é)", stream=True)) == 4


@pytest.mark.parametrize("form", [str, lambda text: list(text.encode())], ids=["text", "ids"])
def test_prompts_and_their_n_choices_come_back_in_order(complete, form):
    assert complete(form("say(a)"))["choices"][0]["text"] == "a"
    reply = complete([form("say(long)"), form("say(b)")], n=2)
    assert [(each["index"], each["text"]) for each in reply["choices"]] == [
        (0, "long"),
        (1, "long"),
        (2, "b"),
        (3, "b"),
    ]
    assert reply["usage"]["prompt_tokens"] == len("say(long)say(b)")
    events = complete([form("say(long)"), form("say(b)")], n=2, stream=True)
    assert ["".join(each["text"] for each in streamed(events, index)) for index in range(4)] == [
        "long",
        "long",
        "b",
        "b",
    ]


def test_parameters_reach_the_engine_and_each_choice_has_its_own_seed(complete):
    given = {"top_p": 1, "top_k": 5, "frequency_penalty": 0.5, "presence_penalty": -1, "logit_bias": {"7": -100}}
    first, second = (json.loads(each["text"]) for each in complete("report()", n=2, seed=-1, **given)["choices"])
    assert first.items() >= (given | {"temperature": 1, "share_penalty": 0, "logprobs": None}).items()
    assert (first["seed"], second["seed"]) == (2**64 - 1, 0)


def test_ignore_eos_runs_to_the_limit_and_shows_no_end_token(complete):
    (choice,) = complete("say(hi)", ignore_eos=True, max_tokens=5)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("hiab", "length")


@pytest.mark.parametrize(
    ("said", "fields", "text", "reason", "tokens"),
    [
        ("in Paris now", {"stop": "Pari"}, "in ", "stop", 3),
        ("the END of it", {"stop": ["END"]}, "the ", "stop", 6),
        ("EN ENter", {"stop": ["END"]}, "EN ENter", "stop", 9),
        ("the EN", {"stop": ["END"]}, "the EN", "stop", 7),
        ("the END", {"stop": ["END"], "max_tokens": 5}, "the E", "length", 5),
        ("the END", {"stop": ["END"], "max_tokens": 6}, "the ", "stop", 6),
        ("aE<|unused|>b", {"stop": ["END", "<|unused|>"]}, "aE", "stop", 3),
        ("abc", {"stop": [*"0123456789ABCDE", "c"]}, "ab", "stop", 3),
    ],
)
def test_stop_text_is_never_sent_and_held_text_is_sent_at_the_end(complete, said, fields, text, reason, tokens):
    reply, chunks = complete(f"say({said})", **fields), streamed(complete(f"say({said})", stream=True, **fields))
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (text, reason)
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]) == (text, reason)
    assert reply["usage"]["completion_tokens"] == len(chunks) == tokens


def test_echo_scores_every_prompt_token_and_the_generated_one_even_if_it_ends_the_text(complete):
    (choice,) = complete([list(b"say()")], echo=True, logprobs=1, max_tokens=1, temperature=0, seed=0)["choices"]
    assert choice["text"] == "say()"
    assert choice["logprobs"] == {
        "tokens": [*"say()", "<|im_end|>"],
        "token_logprobs": [None, *[-0.125] * 5],
        "top_logprobs": [None, *({text: -0.125} for text in [*"ay()", "<|im_end|>"])],
        "text_offset": [0, 1, 2, 3, 4, 5],
    }


def test_alternatives_with_the_same_text_keep_the_best_logprob(complete):
    logprobs = complete("x😀", echo=True, logprobs=3, max_tokens=1, seed=0)["choices"][0]["logprobs"]
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == logprobs["token_logprobs"][1:]


def test_an_impossible_alternative_is_still_a_number(complete):
    logprobs = complete("x", logprobs=2, top_k=1, max_tokens=1, seed=0)["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"a": -0.125, "b": -9999.0}]


def test_a_stream_echoes_once_and_its_offsets_run_on(complete):
    assert [each["text"] for each in streamed(complete("xy", echo=True, max_tokens=2, stream=True))] == ["xya", "b"]
    chunks = streamed(complete("say( Paris!)", logprobs=0, stream=True))
    assert [chunk["logprobs"]["text_offset"] for chunk in chunks] == [[0], [6], [7]]
