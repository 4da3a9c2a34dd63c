"""Overload, clients that misbehave and processes that die, over real sockets. The script holds each stage still."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from numerics import slow_except
from servers import Reply, has_ended, wait_until

STREAMS = [("/generate_stream", {}), ("/v1/completions", {"stream": True})]


def body_for(prompt, **fields):
    return {"inputs": prompt, "prompt": prompt, "messages": [{"role": "user", "content": prompt}], **fields}


def settings(**values):
    return {"SCRIPTED_SETTINGS": json.dumps(values)}


def finish(connection):
    return Reply.read(connection.getresponse())


def test_a_full_server_refuses_at_once_stays_healthy_and_finishes_what_it_took(launch_scripted, tmp_path):
    server = launch_scripted("--max-concurrent-requests", 4).wait_until_ready()
    body = body_for(f"say(done) gate({tmp_path}/open)")
    taken = [server.send("/generate", body), server.send("/v1/completions", body | {"n": 2})]
    server.wait_for_metric("tgi_batch_current_size", 3)
    assert server.request("/v1/completions", body | {"n": 2}).status == 429
    taken.append(server.send("/generate_stream", body))
    server.wait_for_metric("tgi_batch_current_size", 4)

    refused = [server.request(path, body | fields) for path, fields in STREAMS * 20]

    assert {(reply.status, reply.json["error_type"]) for reply in refused} == {(429, "overloaded")}
    assert server.request("/health").status == 200
    (tmp_path / "open").touch()
    assert all('"done"' in finish(connection).text for connection in taken)
    assert server.ok("/v1/completions", body | {"n": 4})["usage"]["completion_tokens"] == 20
    assert server.metric("tgi_request_failure", err="overloaded") == 41


def test_queued_tokens_are_bounded_too(launch_scripted):
    server = launch_scripted("--max-queued-tokens", 100).wait_until_ready()
    waiting = server.send("/generate", body_for("queue()".ljust(200)))  # An empty queue takes any prompt.
    server.wait_for_metric("tgi_queue_size", 1)
    assert server.request("/generate", body_for("say(x)")).status == 429
    waiting.close()
    server.wait_until_idle()
    assert server.request("/generate", body_for("say(x)")).status == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [*STREAMS, ("/generate", {}), ("/v1/chat/completions", {"tools": [{"function": {"name": "f"}}]})],
)
@pytest.mark.parametrize(
    ("stage", "gauge"),
    [("queue()", "tgi_queue_size"), ("prefill()", "tgi_batch_current_size"), ("gate(/-)", "tgi_batch_current_size")],
)
def test_a_client_that_leaves_at_any_stage_frees_its_work(scripted_server, path, fields, stage, gauge):
    dropped = scripted_server.metric("tgi_request_failure", err="dropped")
    body = body_for(f'{stage} say({{"name": "f", "arguments":)', **fields)
    connection = scripted_server.send(path, body, {"origin": "https://a.test"})
    scripted_server.wait_for_metric(gauge, 1)
    connection.close()
    scripted_server.wait_until_idle()
    scripted_server.wait_for_metric("tgi_request_failure", dropped + 1, err="dropped")


def test_a_stop_string_frees_the_engines_work(scripted_server):
    scripted_server.ok("/v1/completions", body_for("gate(/-)", stop="a"))
    scripted_server.wait_until_idle()


def test_slow_clients_are_dropped_and_idle_streams_are_kept_alive(launch_scripted):
    flags = "--max-total-tokens", 10**9, "--max-concurrent-requests", 1
    server = launch_scripted(*flags, env=settings(stall_seconds=1, keep_alive_seconds=0.01)).wait_until_ready()

    never_read = server.send("/generate_stream", body_for("for ever", parameters={"top_n_tokens": 5}))
    server.wait_for_metric("tgi_request_failure", 1, err="dropped")
    server.wait_until_idle()
    never_read.close()

    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as never_done:
        never_done.sendall(b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: 10\r\n\r\n{")
        assert never_done.recv(100).startswith(b"HTTP/1.1 408")

    idle = server.send("/generate_stream", body_for("queue()"))
    assert idle.getresponse().read(6) == b":\n\n:\n\n"


def test_a_failed_request_ends_alone_with_its_apis_error(scripted_server, tmp_path):
    neighbour = scripted_server.send("/generate", body_for(f"say(fine) gate({tmp_path}/open)"))
    scripted_server.wait_for_metric("tgi_batch_current_size", 1)
    error = {"error": "Request failed during generation: failed as scripted", "error_type": "generation"}

    reply = scripted_server.request("/generate", body_for("fail(2)"))
    assert (reply.status, reply.json) == (424, error)
    events = scripted_server.ok("/generate_stream", body_for("fail(2)"))
    assert (len(events), events[-1]) == (3, error)
    events = scripted_server.ok("/v1/completions", {"prompt": ["fail(2)", "gate(/-)"], "stream": True})
    assert events[-2] == {"error": {"message": error["error"], "http_status_code": 424}}
    assert scripted_server.request("/generate", body_for("refuse()")).status == 424

    (tmp_path / "open").touch()
    assert finish(neighbour).json == {"generated_text": "fine"}
    scripted_server.wait_until_idle()


def open_two_requests(server, prompt="gate(/-)"):
    connections = [server.send(path, body_for(prompt)) for path in ("/generate", "/generate_stream")]
    server.wait_for_metric("tgi_batch_current_size", 2)
    return connections


def assert_both_were_told(connections, reason):
    whole, stream = map(finish, connections)
    error = {"error": f"Incomplete generation: {reason}.", "error_type": "incomplete_generation"}
    assert (whole.status, whole.json, stream.events[-1]) == (500, error, error)


@pytest.mark.parametrize("cause", ["SIGKILL", "crashed as scripted"])
def test_when_the_engine_dies_open_requests_get_an_error_and_the_server_exits_1(launch_scripted, cause):
    server = launch_scripted().wait_until_ready()
    connections = open_two_requests(server)
    if cause == "SIGKILL":
        server.engine.kill()
    else:
        server.request("/generate", body_for("crash(1)"))
    assert_both_were_told(connections, "the engine died")
    assert server.exit_status() == 1
    assert cause in server.log


@pytest.mark.parametrize("case", slow_except(["cpu stopped", "cuda stopped", "cuda spinning"], "cpu stopped"))
def test_a_stuck_engine_is_ended_open_requests_get_an_error_and_the_server_exits_1(launch_scripted, case):
    device, how = case.split()
    server = launch_scripted("--engine-timeout", 2, "--device", device).wait_until_ready()
    engine, connections = server.engine, open_two_requests(server)
    if how == "stopped":
        engine.suspend()
    else:
        connections.append(server.send("/generate", body_for("spin(/-)")))  # As a process does that waits for a GPU.
    assert_both_were_told(connections[:2], "the engine is stuck")
    assert server.exit_status() == 1
    assert "raise --engine-timeout" in server.log
    assert has_ended(engine)


@pytest.mark.slow
def test_neither_a_long_step_on_a_cpu_nor_idling_nor_a_pause_of_both_processes_is_a_hang(launch_scripted, tmp_path):
    server = launch_scripted("--engine-timeout", 2, "--device", "cpu").wait_until_ready()
    slow = server.send("/generate", body_for(f"say(done) spin({tmp_path}/open)"))
    time.sleep(4)
    assert server.request("/health").status == 200
    (tmp_path / "open").touch()
    assert finish(slow).json == {"generated_text": "done"}
    os.killpg(server.process.pid, signal.SIGSTOP)
    time.sleep(4)
    os.killpg(server.process.pid, signal.SIGCONT)
    time.sleep(4)
    assert server.ok("/generate", body_for("say(x)")) == {"generated_text": "x"}


@pytest.mark.slow
def test_requests_that_give_up_on_a_stopped_engine_leave_nothing_behind(launch_scripted):
    server = launch_scripted("--max-total-tokens", 200_000, "--engine-timeout", 0).wait_until_ready()
    body = json.dumps({"prompt": [256] * 100_000, "n": 10, "stream": True}).encode()  # 300 kB for the engine.

    def give_up(times):
        for _ in range(times):
            connection = server.send("/v1/completions", body)
            assert connection.getresponse().status == 200
            dropped = server.metric("tgi_request_failure", err="dropped")
            connection.close()
            server.wait_for_metric("tgi_request_failure", dropped + 1, err="dropped")
        return psutil.Process(server.process.pid).memory_info().rss

    server.engine.suspend()
    before = give_up(40)  # The allocator's own reserves fill first.
    assert give_up(60) - before < 60 * 300_000 / 2
    patient = server.send("/generate", body_for("say(done)"))
    server.wait_for_metric("tgi_request_count", 101)
    server.engine.resume()
    assert finish(patient).json == {"generated_text": "done"}
    server.wait_until_idle()


def test_sigterm_to_the_whole_group_stops_accepting_drains_and_exits_0(launch_scripted, tmp_path):
    server = launch_scripted().wait_until_ready()
    engine, (whole, stream) = server.engine, open_two_requests(server, f"say(done) gate({tmp_path}/open)")

    os.killpg(server.process.pid, signal.SIGTERM)
    wait_until(lambda: not server.accepts_connections(), "the port is shut")
    (tmp_path / "open").touch()

    assert finish(whole).json["generated_text"] == finish(stream).events[-1]["generated_text"] == "done"
    assert server.exit_status() == 0
    assert has_ended(engine)


@pytest.mark.parametrize(
    ("number", "status", "reason"),
    [(signal.SIGTERM, 0, "the server is shutting down"), (signal.SIGINT, 130, "the server was interrupted")],
)
def test_ctrl_c_or_the_end_of_the_drain_ends_open_requests_and_both_processes(launch_scripted, number, status, reason):
    server = launch_scripted(
        "--graceful-termination-timeout", 0 if number == signal.SIGTERM else 900
    ).wait_until_ready()
    engine, connections = server.engine, open_two_requests(server)
    os.killpg(server.process.pid, number)
    assert_both_were_told(connections, reason)
    assert server.exit_status() == status
    assert has_ended(engine)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_while_loading_the_port_is_shut_and_the_engine_follows_its_parent(launch_scripted, tmp_path, number, status):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    server = launch_scripted(port=port, env={"SCRIPTED_LOAD_GATE": str(tmp_path / "never")})
    engine = server.engine
    wait_until(lambda: "Loading" in server.log, "the engine is loading")
    assert not server.accepts_connections()

    server.process.send_signal(number)

    assert server.exit_status() == status
    wait_until(lambda: has_ended(engine), "the engine has ended")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("moment", ["wrapped", "dropped"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_stop_while_loading_holds_whatever_the_interrupted_code_does_with_errors(
    launch_scripted, moment, number, status
):
    server = launch_scripted(env={"SCRIPTED_SIGNAL": f"{moment} {number:d}"})

    wait_until(lambda: server.process.poll() is not None or "Serving" in server.log, "the server stops or serves")

    assert server.process.poll() == status
    assert "Traceback" not in server.log
