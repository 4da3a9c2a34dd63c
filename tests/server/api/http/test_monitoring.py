"""What an operator sees: request ids, the access log, metrics and traces. The collectors are mocks on loopback."""

import contextlib
import fcntl
import http.server
import json
import os
import random
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import prometheus_client
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import scripted
from fp8_server.api.http.metrics.exposition import Histogram, render_histograms
from servers import Server, wait_until

PRIVATE = "my-private-words"
NAMED = {"model_name": "first"}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture(scope="module")
def server(scripted_folder):
    flags = scripted_folder, "--served-model-name", "first", "org/second", "--json-output"
    with Server(*flags, command=scripted.SERVE, env={"LOG_LEVEL": "debug"}) as server:
        yield server


def logged(server, request_id):
    def find():
        lines = [json.loads(line) for line in server.log.split("\n")[:-1]]
        return [line for line in lines if line["fields"].get("request_id") == request_id]

    (line,) = wait_until(find, "the request is logged")
    return line["fields"] | {"level": line["level"]}


def test_models_lists_each_name_with_the_context(server, scripted_folder):
    models = server.ok("/v1/models")["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [("first", 4096), ("org/second", 4096)]
    assert server.ok("/v1/models/org/second") == models[1]
    assert models[0]["root"] == str(scripted_folder)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/health", None), ("/nowhere", None), ("/generate", b"{"), ("/generate_stream", {"inputs": "say(x)"})],
)
def test_every_reply_has_the_clients_id_or_a_new_one(server, path, body):
    def id_for(headers):
        (request_id,) = server.request(path, body, headers).headers.get_all("x-request-id")
        return request_id

    assert id_for({"x-request-id": "mine-1"}) == "mine-1"
    made = {id_for(headers) for headers in ({}, {}, {"x-request-id": "a status=200"}, {"x-request-id": "x" * 129})}
    assert len(made) == 4
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_the_access_log_counts_tokens_and_tells_how_a_stream_ended(server):
    reply = server.request("/v1/completions", {"prompt": "say(hi) cached(8)", "n": 2})
    line = logged(server, reply.headers["x-request-id"])
    counts = {"prompt_tokens": reply.json["usage"]["prompt_tokens"], "cached_tokens": 8, "generated_tokens": 6}
    assert line.items() >= (counts | {"level": "INFO", "path": "/v1/completions", "status": 200}).items()
    assert 0 < line["first_token_seconds"] <= line["seconds"]

    failed = logged(server, server.request("/generate_stream", {"inputs": "fail(2)"}).headers["x-request-id"])
    assert (failed["status"], failed["error"], failed["generated_tokens"]) == (424, "generation", 2)
    assert logged(server, server.request("/health").headers["x-request-id"])["level"] == "DEBUG"


def send_private_requests(server):
    server.ok(f"/v1/chat/completions?key={PRIVATE}", chat(f"say({PRIVATE})", stream=True))
    refused = server.request("/v1/completions", {"prompt": "x", "temperature": PRIVATE})
    assert PRIVATE in refused.text
    return refused


def test_no_text_of_a_request_is_logged_even_at_the_debug_level(server):
    logged(server, send_private_requests(server).headers["x-request-id"])
    assert PRIVATE not in server.log


@pytest.mark.slow
def test_a_log_that_nobody_reads_does_not_stop_the_server(scripted_folder):
    command = [*scripted.SERVE, scripted_folder, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        client = Server.__new__(Server)
        client.port = int(next(line for line in process.stderr if b"Serving" in line).rpartition(b":")[2])
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
        assert {client.request("/nowhere").status for _ in range(100)} == {404}
        os.read(process.stderr.fileno(), 4096)
        client.request("/nowhere")
        assert b"lines of the log were dropped" in process.stderr.readline()


def test_vllms_metrics_count_tokens_gaps_and_cache_hits(server):
    names = (
        "prompt_tokens_total prefix_cache_queries_total prefix_cache_hits_total generation_tokens_total "
        "time_to_first_token_seconds_count inter_token_latency_seconds_count e2e_request_latency_seconds_count "
        "request_queue_time_seconds_count num_preemptions_total"
    )

    def read():
        finished = [server.metric("vllm:request_success_total", finished_reason=each, **NAMED) for each in reasons]
        return [server.metric(f"vllm:{name}", **NAMED) for name in names.split()] + finished

    reasons = "stop", "length"
    before = read()
    usage = server.ok("/v1/completions", {"prompt": ["say(hi) cached(8)", "on and on"], "max_tokens": 10})["usage"]
    prompt = usage["prompt_tokens"]
    growth = [after - earlier for after, earlier in zip(read(), before, strict=True)]
    assert growth == [prompt, prompt, 8, 3 + 10, 2, 2 + 9, 1, 1, 0, 1, 1]


def test_the_gauges_that_routers_read_follow_the_engine(server):
    connections = [server.send("/generate", {"inputs": prompt}) for prompt in ("gate(/-)", "gate(/-)", "queue()")]
    server.wait_for_metric("vllm:num_requests_running", 2, **NAMED)
    server.wait_for_metric("vllm:num_requests_waiting", 1, **NAMED)
    assert server.metric("vllm:kv_cache_usage_perc", **NAMED) == 2 * 16 / (8 * 4096)
    assert server.metric("vllm:cache_config_info", block_size="1", num_gpu_blocks=str(8 * 4096), **NAMED) == 1
    for connection in connections:
        connection.close()
    server.wait_for_metric("vllm:kv_cache_usage_perc", 0, **NAMED)


def test_routers_see_the_queue_grow_while_the_engine_is_silent(server):
    server.engine.suspend()
    try:
        with contextlib.closing(server.send("/v1/completions", {"prompt": "say(x)", "n": 3})):
            server.wait_for_metric("vllm:num_requests_waiting", 3, **NAMED)
        server.wait_for_metric("vllm:num_requests_waiting", 0, **NAMED)
    finally:
        server.engine.resume()


def test_the_docs_name_each_of_vllms_metrics(server):
    text = (Path(__file__).parents[4] / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE vllm:(\w+)", server.request("/metrics").text, re.MULTILINE)
    assert names and [name for name in names if f"`{name}" not in text] == []


def test_our_histogram_reads_as_prometheus_clients_does():
    rng = random.Random(0)
    bounds = [0.001, 1, 2.5, 1e7]
    registry = prometheus_client.CollectorRegistry()
    theirs = prometheus_client.Histogram("h", "Help", ["name"], registry=registry, buckets=bounds)
    ours = {name: Histogram("h", "Help", bounds, {"name": name}) for name in ("plain", '100% "odd"\n\\ é\u2028')}
    for name, histogram in ours.items():
        for value in rng.choices([0, 0.5, 1, 2.5, 3, 2e7], k=50):
            histogram.observe(value, times := rng.randrange(3))
            for _ in range(times):
                theirs.labels(name).observe(value)

    (family,) = text_string_to_metric_families(render_histograms(ours.values()))
    expected = next(text_string_to_metric_families(prometheus_client.generate_latest(registry).decode()))
    assert family == expected


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield f"grpc://127.0.0.1:{port}"
    collector.stop(0).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(data))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{collector.server_port}/v1/traces"
        collector.shutdown()


@pytest.mark.parametrize("collector", [grpc_collector, pytest.param(http_collector, marks=pytest.mark.slow)])
def test_a_trace_joins_the_clients_has_the_stages_and_holds_no_text(launch_scripted, collector):
    exports = []
    trace_id, parent_id = "ab" * 16, "cd" * 8
    with collector(exports) as endpoint:
        server = launch_scripted("--otlp-endpoint", endpoint, "--otlp-service-name", "mine").wait_until_ready()
        headers = {"traceparent": f"00-{trace_id}-{parent_id}-01", "x-request-id": "mine-1"}
        server.request("/generate", {"inputs": "say(hi)"}, headers)
        send_private_requests(server)
        server.request("/health")
        server.process.terminate()  # What is still queued goes out before the exit.
        assert server.exit_status() == 0

    resources = [each for export in exports for each in export.resource_spans]
    spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
    *stages, root = (span for span in spans if span.trace_id.hex() == trace_id)
    attributes = {each.key: each.value for each in root.attributes}
    assert root.parent_span_id.hex() == parent_id
    assert attributes["gen_ai.request.id"].string_value == "mine-1"
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 3
    assert [(span.name, span.parent_span_id) for span in stages] == [
        (name, root.span_id) for name in ("validation", "queue", "prefill", "decode")
    ]
    starts = [span.start_time_unix_nano for span in stages]
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *(s.end_time_unix_nano for s in stages)]
    assert sum(span.name == "llm_request" for span in spans) == 3
    assert {each.key: each.value.string_value for each in resources[0].resource.attributes}["service.name"] == "mine"
    assert PRIVATE not in str(exports)


@pytest.mark.slow
def test_a_collector_that_never_answers_fails_no_request_and_does_not_hold_up_the_exit(launch_scripted):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = launch_scripted("--otlp-endpoint", f"127.0.0.1:{silent.getsockname()[1]}").wait_until_ready()
        assert server.ok("/generate", {"inputs": "say(hi)"}) == {"generated_text": "hi"}
        server.process.terminate()
        assert server.exit_status() == 0
