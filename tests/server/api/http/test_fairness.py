"""No client harms another, and none is harmed for being slow."""

import asyncio
import http.client
import json
import resource
import shutil
import socket
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

import scripted
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.workers import Workers
from numerics import slow_except
from servers import PATIENCE, Reply

HELLO = {"messages": [{"role": "user", "content": "say(Hello)"}]}


def settings(**values):
    return {"SCRIPTED_SETTINGS": json.dumps(values)}


def post(server, path, body, withheld=0):
    """A client with a small window, as a slow link has."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", server.port))
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
    client.sendall(head.encode() + data[: len(data) - withheld])
    return client, data[len(data) - withheld :]


def response_to(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


@pytest.fixture
def impatient(launch_scripted):
    flags = "--max-top-n-tokens", 100, "--max-concurrent-requests", 4
    return launch_scripted(*flags, env=settings(stall_seconds=0.5)).wait_until_ready()


LARGE_REPLY = HELLO | {"ignore_eos": True, "n": 4, "max_tokens": 150, "logprobs": True, "top_logprobs": 100}


@pytest.mark.parametrize("stream", slow_except([False, True], True))
def test_a_slow_but_steady_reader_gets_all_of_a_large_reply(impatient, stream):
    client, _ = post(impatient, "/v1/chat/completions", LARGE_REPLY | {"stream": stream})
    with client:
        response = response_to(client)
        data = b""
        for _ in range(60):  # For three times the server's patience, too slowly for the kernel to take more from it.
            data += response.read(2048)
            time.sleep(0.025)
        reply = Reply(response.status, None, (data + response.read()).decode())
    choices = [each for chunk in reply.events[:-1] for each in chunk["choices"]] if stream else reply.json["choices"]
    assert len(reply.text) > 2_000_000
    assert [each["finish_reason"] for each in choices if each["finish_reason"]] == ["length"] * 4


@pytest.mark.slow
def test_a_reply_that_is_not_read_holds_its_slots_until_it_is(launch_scripted):
    flags = "--max-top-n-tokens", 100, "--max-concurrent-requests", 4
    server = launch_scripted(*flags).wait_until_ready()
    client, _ = post(server, "/v1/chat/completions", LARGE_REPLY)
    with client:
        response = response_to(client)
        assert server.request("/v1/chat/completions", HELLO).status == 429
        response.read()
    server.ok("/v1/chat/completions", HELLO)


@pytest.mark.slow
def test_a_slow_but_steady_sender_is_heard_out(impatient):
    client, rest = post(impatient, "/generate", {"inputs": "say(x)", "junk": "x" * 40_000}, withheld=40_000)
    with client:
        for start in range(0, len(rest), 1000):
            client.sendall(rest[start : start + 1000])
            time.sleep(0.025)
        assert Reply.read(response_to(client)).json == {"generated_text": "x"}


@pytest.mark.slow
def test_large_bodies_share_a_budget_that_small_ones_are_outside_of(launch_scripted, tmp_path):
    server = launch_scripted("--payload-limit", 300_000, env=settings(max_held_bytes=300_000)).wait_until_ready()
    large = {"inputs": f"say(done) gate({tmp_path}/open)", "junk": "x" * 200_000}
    first = server.send("/generate", large)
    server.wait_for_metric("tgi_batch_current_size", 1)
    assert server.request("/generate", large).status == 429
    server.ok("/generate", {"inputs": "say(x)", "junk": "x" * 120_000})
    (tmp_path / "open").touch()
    assert Reply.read(first.getresponse()).status == server.request("/generate", large).status == 200


def test_a_short_chat_is_answered_while_huge_ones_are_being_refused(scripted_server):
    huge = {"messages": [{"role": "user", "content": "word " * 200_000}]}
    refused = scripted_server.metric("tgi_request_failure", err="validation")
    connections = [scripted_server.send("/v1/chat/completions", huge) for _ in range(12)]
    while scripted_server.metric("tgi_request_failure", err="validation") == refused:
        time.sleep(0.01)  # By the first refusal, all the others are waiting for a worker.
    scripted_server.ok("/v1/chat/completions", HELLO)
    refused_meanwhile = scripted_server.metric("tgi_request_failure", err="validation") - refused
    for connection in connections:
        connection.close()
    assert refused_meanwhile <= 6


@pytest.mark.slow
def test_templates_that_loop_for_ever_hold_up_no_chat_and_end_with_their_work(
    launch_scripted, scripted_folder, tmp_path
):
    folder = shutil.copytree(scripted_folder, tmp_path / "model")
    loops = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'loop' %}" + loops + "{% endif %}{{ messages[0].content }}"
    (folder / "chat_template.jinja").write_text(template)
    server = launch_scripted(model=folder).wait_until_ready()
    endless = [server.send("/v1/chat/completions", {"messages": [{"role": "user", "content": "loop"}]}) for _ in "ab"]
    server.wait_for_metric("tgi_request_count", 2)

    server.ok("/v1/chat/completions", HELLO)

    assert server.metric("tgi_request_failure", err="template") == 0
    for connection in endless:
        assert "limit of 10 s" in Reply.read(connection.getresponse()).json["error"]
    assert psutil.Process(server.process.pid).cpu_percent(1) < 10


@pytest.mark.parametrize("blocked_bytes", [100, 100_000, 2_000_000])
def test_small_work_passes_work_that_does_not_end_whatever_its_size(blocked_bytes):
    async def run():
        workers = Workers(2)
        release = threading.Event()
        blocked = [asyncio.create_task(workers.run(blocked_bytes, release.wait)) for _ in range(40)]
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(PATIENCE):
                assert await workers.run(100, lambda: "answer") == "answer"
            assert not any(each.done() for each in blocked)
        finally:
            release.set()
        assert await asyncio.gather(*blocked) == [True] * 40
        workers.close()

    asyncio.run(run())


@pytest.mark.parametrize(("body_bytes", "others_ran"), [(100, False), (10_000, True)])
def test_only_the_smallest_work_is_finished_before_other_tasks_have_a_turn(monkeypatch, body_bytes, others_ran):
    monkeypatch.setattr("fp8_server.api.http.workers._STANDSTILL_SECONDS", PATIENCE)  # However busy the machine is.

    async def run():
        workers = Workers(2)
        others = []
        asyncio.get_running_loop().call_soon(others.append, None)
        assert await workers.run(body_bytes, lambda: "answer") == "answer"
        assert bool(others) == others_ran
        with pytest.raises(ZeroDivisionError):
            await workers.run(body_bytes, lambda: 1 / 0)
        workers.close()

    asyncio.run(run())


def test_a_backlog_comes_out_in_order_and_other_tasks_run_between_its_pieces():
    async def run():
        generation = Generation()
        for number in range(1000):
            generation.put(SimpleNamespace(text=str(number), finish_reason=None))
        pieces = []
        others = []
        while not generation.done:
            asyncio.get_running_loop().call_soon(others.append, None)
            pieces.append(await generation.take())
            assert generation.done or len(others) == len(pieces)
        assert [int(delta.text) for piece in pieces for delta in piece] == list(range(1000))
        assert max(map(len, pieces)) <= 32

    asyncio.run(run())


@pytest.mark.slow
def test_the_openai_conventions_queue_thousands_of_connections_under_the_usual_limit_on_files(
    launch_scripted, scripted_folder
):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    limited = ("sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh", *scripted.SERVE)
    server = launch_scripted(scripted_folder, model=None, command=limited).wait_until_ready()
    connections = [server.send("/v1/completions", {"prompt": ["queue()"] * 2}) for _ in range(2048)]
    server.wait_for_metric("tgi_queue_size", 4096)
    assert server.request("/v1/chat/completions", HELLO).status == 429
    for connection in connections:
        connection.close()
    server.wait_until_idle()
