"""The real engine behind the real server, with a cache far too small for what it admits."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys

import aiohttp
import pytest
from safetensors.torch import load_file, save_file

from checkpoints import CHECKPOINTS
from servers import Reply, Server, has_ended

LIMIT = 8
EXACT = "--device", "cpu", "--dtype", "float32", "--weight-only"  # Rounding cannot change a greedy token here.
POISON = "~"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint in which one token's embedding is NaN."""
    folder = shutil.copytree(CHECKPOINTS / "ct-static", tmp_path_factory.mktemp("load") / "model")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.embed_tokens.weight"][ord(POISON)] = float("nan")
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    limits = "--max-concurrent-requests", LIMIT, "--max-batch-total-tokens", 512, "--max-batch-prefill-tokens", 64
    with Server("--model-id", folder, *EXACT, *limits) as server:
        yield server


def completion(prompt, max_tokens, **fields):
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **fields}


def all_at_once(server, calls):
    async def send(http, path, body):
        async with http.request("POST" if body else "GET", path, json=body) as reply:
            return Reply(reply.status, reply.headers, await reply.text())

    async def send_all():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            return await asyncio.gather(*(send(http, *call) for call in calls))

    return asyncio.run(send_all())


def test_at_ten_times_the_limit_each_request_is_answered_in_full_or_refused_and_all_pages_return(server):
    calls = [("/v1/completions", completion(f"Number {i}", 60, stream=bool(i % 2))) for i in range(10 * LIMIT)]

    *replies, health = all_at_once(server, [*calls, ("/health", None)])

    assert health.status == 200
    assert {reply.status for reply in replies} == {200, 429}
    for (_, body), reply in zip(calls, replies, strict=True):
        if reply.status == 429:
            assert reply.json["error_type"] == "overloaded"
        elif body["stream"]:
            assert (len(reply.events), reply.events[-1]) == (61, "[DONE]")
        else:
            assert reply.json["usage"]["completion_tokens"] == 60
    server.wait_until_idle()


def test_requests_that_outgrow_the_cache_together_all_finish_with_the_text_they_get_alone(server):
    bodies = [completion(f"The {word} statement", 150) for word in ("if", "for", "while", "with", "try", "del")]
    alone = [server.ok("/v1/completions", body)["choices"] for body in bodies]

    together = all_at_once(server, [("/v1/completions", body) for body in bodies])  # Twice what the cache holds.

    assert [reply.json["choices"] for reply in together] == alone
    server.wait_until_idle()


def test_non_finite_logits_or_a_failing_grammar_end_that_request_alone(server):
    good = completion("The class", 80)
    alone, failures = server.ok("/v1/completions", good), server.metric("tgi_request_failure", err="generation")
    dead_end = {"inputs": "x", "parameters": {"grammar": {"type": "json", "value": {"$ref": "#"}}}}

    neighbour, poisoned, stuck = all_at_once(
        server, [("/v1/completions", good), ("/generate", {"inputs": f"a{POISON}b"}), ("/generate", dead_end)]
    )

    assert neighbour.json["choices"] == alone["choices"]
    assert (poisoned.status, stuck.status) == (424, 424)
    assert "not finite" in poisoned.json["error"]
    assert "grammar" in stuck.json["error"]
    assert server.metric("tgi_request_failure", err="generation") == failures + 2
    assert server.ok("/v1/completions", good)["choices"] == alone["choices"]  # On pages that held NaN.


def test_clients_that_leave_stop_their_work_and_return_their_pages(server):
    steps = server.metric("tgi_batch_inference_count", method="decode")
    connections = [server.send("/v1/completions", completion(f"{i}" * 100, 400, stream=True)) for i in range(LIMIT)]
    connections[0].getresponse().readline()  # The others are in prefill, or queued behind the small cache.
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    assert server.metric("tgi_batch_inference_count", method="decode") - steps < 400 * LIMIT / 2  # One fits at a time.


def test_a_prompt_of_the_full_context_is_scored_the_same_when_its_prefix_is_cached(server):
    prompt = list(b"The assert statement is a convenient way to debug. " * 11)[:511]
    server.ok("/v1/completions", completion(prompt, 1))
    cached, short = (
        server.ok("/v1/completions", completion(ids, 1, echo=True, logprobs=1))["choices"][0]["logprobs"]
        for ids in (prompt, prompt[:10])
    )
    assert len(cached["token_logprobs"]) == len(cached["top_logprobs"]) == 512
    assert cached["token_logprobs"][1:10] == pytest.approx(short["token_logprobs"][1:10], abs=1e-3)  # float32 sums


def test_the_generate_command_prints_what_the_server_answers(server, folder):
    command = [sys.executable, "-m", "fp8_server", "generate", "--model-id", folder, *EXACT, "--max-new-tokens", "9"]
    printed = subprocess.run([*command, "--json", "The if", "-"], input=b"A class", capture_output=True, check=True)
    served = server.ok("/v1/completions", completion(["The if", "A class"], 9))["choices"]
    assert [result["text"] for result in json.loads(printed.stdout)["results"]] == [each["text"] for each in served]


def test_sigterm_lets_a_running_stream_finish_and_leaves_no_process(start_server, folder):
    server = start_server("--model-id", folder, *EXACT)
    engine = server.engine
    response = server.send("/v1/completions", completion("The", 300, stream=True)).getresponse()
    os.killpg(server.process.pid, signal.SIGTERM)
    assert Reply.read(response).events[-2]["choices"][0]["finish_reason"] == "length"
    assert server.exit_status() == 0
    assert has_ended(engine)
