import asyncio
import itertools
import json
import socket
import statistics
import subprocess
import sys

import pytest
from aiohttp import test_utils, web

from checkpoints import CHECKPOINTS
from fp8_server.cli import bench as command
from fp8_server.cli.benchmark import client, workloads
from fp8_server.cli.benchmark.bodies import Call, Writer
from servers import Server

SIZES = "--clients", "3", "--requests", "5", "--prompt-tokens", "7", "--new-tokens", "300"


def bench(url, *flags):
    arguments = [sys.executable, "-m", "fp8_server", "bench", "--url", url, *flags]
    return subprocess.run(arguments, capture_output=True, text=True)


def test_bench_sends_the_load_that_it_reports(scripted_server):
    before = scripted_server.metric("tgi_request_generated_tokens_sum")
    report = json.loads(bench(f"{scripted_server.url}/v1/", *SIZES, "--repeat-prompt", "--json").stdout)
    result = report["workloads"]["custom"]

    assert scripted_server.metric("tgi_request_generated_tokens_sum") - before == 5 * 300 + 3 * 8  # With the warm-up.
    assert report["version"] == 1
    assert result["output_tokens_per_second"] == pytest.approx(5 * 300 / result["seconds"], rel=0.02)
    assert 0 < result["ms_per_token"]["median"] <= result["ms_per_token"]["p99"] < result["seconds"] * 1000 / 299


def test_the_table_has_a_row_for_each_named_workload(scripted_server):
    lines = bench(
        scripted_server.url, "single", "prefill", "--prompt-tokens", "9", "--new-tokens", "1"
    ).stdout.splitlines()
    assert [line.split()[:5] for line in lines if "9 + 1" in line] == [
        [name, "1", "9", "+", "1"] for name in ("single", "prefill")
    ]


def test_a_refusal_or_an_absent_server_is_an_error_not_a_figure(scripted_server):
    refused = bench(scripted_server.url, "prefill")
    with socket.socket() as shut:
        shut.bind(("127.0.0.1", 0))
        absent = bench(f"http://127.0.0.1:{shut.getsockname()[1]}")
    assert [(each.returncode, each.stdout) for each in (refused, absent)] == [(1, "")] * 2
    assert "answered 422" in refused.stderr
    assert "Is the server ready" in absent.stderr


@pytest.mark.parametrize(
    ("last", "complaint"),
    [('{"usage": {"prompt_tokens": 512, "completion_tokens": 9}}', "ignore_eos"), ('{"error": "died"}', "died")],
)
def test_a_stream_that_ends_early_is_an_error(last, complaint):
    with pytest.raises(ValueError, match=complaint):
        client._checked_usage(bytearray(f"data: {last}\n\ndata: [DONE]\n\n".encode()), Call("", b"", 512, 256))


@pytest.mark.parametrize("url", ["127.0.0.1:3000", "http://", "http://127.0.0.1:99999", "http://[::1"])
def test_an_address_that_is_not_one_is_refused(url):
    with pytest.raises(ValueError, match="Give a server's address"):
        command.bench(url=url)


def test_five_presets_run_by_default_and_an_unknown_one_is_refused():
    assert list(workloads.choose([], clients=None)) == ["single", "chat", "batch", "prefill", "long"]
    with pytest.raises(ValueError, match="Choose from single"):
        workloads.choose(["chats"])


def prompts_of(name, repeat=False):
    load = workloads.PRESETS[name]
    calls = Writer({}, 1000, repeat).calls(load, workloads.sessions_of(load, 20))
    return [[json.loads(call.body)["prompt"] for call in session] for session in calls]


def test_agents_share_a_preamble_and_each_turn_extends_the_last_and_no_run_repeats_another():
    sessions = prompts_of("agent")
    firsts = [session[0] for session in sessions]

    assert [len(session) for session in sessions] == [10] * 16
    assert len({tuple(prompt[:6000]) for prompt in firsts}) == 1
    assert len({tuple(prompt[:6020]) for prompt in firsts}) == 16
    for before, after in (pair for session in sessions for pair in itertools.pairwise(session)):
        assert after[: len(before)] == before and 200 <= len(after) - len(before) <= 1000
    again = prompts_of("agent")[0][0]
    assert len(again) == len(firsts[0]) and again[:20] != firsts[0][:20]
    assert len({tuple(prompt) for (prompt,) in prompts_of("single", repeat=True)}) == 1


def test_traffic_arrives_at_its_rate_with_lengths_around_its_medians():
    sessions = workloads.sessions_of(workloads.PRESETS["traffic"]._replace(requests=5000), 50)
    prompts, outputs = zip(*(turn for session in sessions for turn in session.turns), strict=True)

    found = sessions[-1].start_seconds, statistics.median(prompts), statistics.median(outputs)
    assert found == pytest.approx((100, 400, 150), rel=0.05)
    assert (max(prompts), max(outputs)) == (6000, 600)


@pytest.mark.parametrize("piece_bytes", [3, 10_000])
def test_each_token_is_timed_once_however_the_stream_is_cut(piece_bytes):
    usage = {"prompt_tokens": 4, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
    events = [*['{"text": "data: x"}'] * 3, json.dumps({"usage": usage}), "[DONE]"]
    data = "".join(f":\n\ndata: {each}\n\n" for each in events).encode()

    async def respond(request):
        await (reply := web.StreamResponse()).prepare(request)
        for start in range(0, len(data), piece_bytes):
            await reply.write(data[start : start + piece_bytes])
            await asyncio.sleep(0.001)
        return reply

    async def run():
        app = web.Application()
        app.router.add_post("/", respond)
        async with test_utils.TestClient(test_utils.TestServer(app)) as http:
            return await client._Client(http, "", None, 1)._send(Call("/", b"", 4, 3))

    timing = asyncio.run(run())
    assert len(timing.tokens_at) == 3
    assert client._figures(2, [timing]).items() >= {"output_tokens_per_second": 1.5, "cached_share": 0.25}.items()


@pytest.mark.slow
def test_every_workload_runs_on_a_real_engine():
    sizes = "--clients", "2", "--requests", "6", "--prompt-tokens", "12", "--new-tokens", "10", "--rate", "3"
    with Server(CHECKPOINTS / "ct-static", "--max-batch-total-tokens", 2048) as server:
        results = json.loads(bench(server.url, *workloads.PRESETS, *sizes, "--json").stdout)["workloads"]
        hits = server.metric("vllm:prefix_cache_hits_total", model_name=str(CHECKPOINTS / "ct-static"))

    assert list(results) == list(workloads.PRESETS)
    assert all(each["ms_between_tokens"]["p99"] > 0 for each in results.values())
    last_arrival = workloads.sessions_of(workloads.PRESETS["traffic"]._replace(requests=6), 3)[-1].start_seconds
    assert results["traffic"]["seconds"] > last_arrival
    assert hits >= 4 * 96  # Each later turn of `agent` finds the whole pages of its preamble, at least.
