import re

import pytest

HELLO = {"inputs": "say(hi)", "prompt": "say(hi)", "messages": [{"role": "user", "content": "say(hi)"}], "tokens": [1]}
HELLO |= {"max_tokens": 9}
GUARDED = ["/", "/generate", "/generate_stream", "/tokenize", "/v1/completions", "/v1/chat/completions"]
GUARDED += [
    "/chat_tokenize",
    "/detokenize",
    "/invocations",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
]
OPEN = ["/", "/health", "/ping", "/info", "/metrics", "/v1/models", "/v1/models/{name}", "/version"]


@pytest.mark.parametrize("path", ["/", "/health", "/ping"])
def test_health_is_an_empty_200(scripted_server, path):
    reply = scripted_server.request(path)
    assert (reply.status, reply.text) == (200, "")


def test_info_and_models_name_the_model_and_tgis_default_limits(scripted_server, scripted_folder):
    info, (model,) = scripted_server.ok("/info"), scripted_server.ok("/v1/models")["data"]
    limits = {"concurrent_requests": 128, "best_of": 2, "stop_sequences": 4, "input_tokens": 4095, "total_tokens": 4096}
    assert {name: info[f"max_{name}"] for name in limits} == limits
    assert info.keys() >= {
        "model_sha",
        "model_pipeline_tag",
        "validation_workers",
        "router",
        "version",
        "sha",
        "docker_label",
    }
    assert info["model_id"] == model["id"] == str(scripted_folder)
    assert model.keys() == {"id", "object", "created", "owned_by", "root", "max_model_len"}


@pytest.mark.parametrize(("path", "status"), [("/tokenizer_info", 404), ("/generate", 405)])
def test_a_wrong_route_gets_tgis_error_body(scripted_server, path, status):
    reply = scripted_server.request(path)
    assert (reply.status, list(reply.json)) == (status, ["error", "error_type"])


def test_the_docs_describe_every_route_with_references_that_resolve(scripted_server):
    assert "/api-doc/openapi.json" in scripted_server.request("/docs").text
    reply = scripted_server.request("/api-doc/openapi.json")
    assert set(reply.json["paths"]) == {*GUARDED, *OPEN}
    assert set(re.findall(r'"#/components/schemas/(\w+)"', reply.text)) == set(reply.json["components"]["schemas"])


def test_the_key_guards_generation_and_tokenizing_only_and_is_never_logged(launch_scripted, scripted_server):
    server = launch_scripted(env={"API_KEY": "s3cret", "LOG_LEVEL": "debug"}).wait_until_ready()
    for path in GUARDED:
        for wrong in (
            {},
            {"authorization": "Bearer s3cre"},
            {"authorization": "Basic s3cret"},
            {"authorization": "Bearer é"},
        ):
            assert server.request(path, HELLO, wrong).status == 401
        body = {"input": "say(hi)"} if path == "/v1/responses" else HELLO
        assert server.request(path, body, {"authorization": "Bearer s3cret"}).status == 200
    replies = [server.request(path) for path in OPEN]
    assert {reply.status for reply in replies} == {200}
    assert "s3cret" not in server.log + "".join(reply.text for reply in replies)
    assert scripted_server.request("/generate", HELLO, {"authorization": "Bearer anything"}).status == 200


def test_cors_allows_any_origin_unless_some_are_named(launch_scripted, scripted_server):
    def allowed(server, origin):
        return server.request("/generate_stream", HELLO, {"origin": origin}).headers["access-control-allow-origin"]

    server = launch_scripted("--cors-allow-origin", "https://a.test", "--cors-allow-origin", "https://b.test")
    assert allowed(scripted_server, "https://c.test") == "*"
    assert allowed(server.wait_until_ready(), "https://b.test") == "https://b.test"
    assert allowed(server, "https://c.test") is None


def test_metrics_have_tgis_names_and_buckets_and_count_each_request_once(launch_scripted):
    server = launch_scripted("--disable-grammar-support").wait_until_ready()
    server.ok("/v1/completions", HELLO)
    server.ok("/generate_stream", HELLO)
    refused = server.request("/v1/chat/completions", HELLO | {"response_format": {"type": "json_object"}})
    server.request("/generate", {"inputs": "fail(0)"})

    assert "--disable-grammar-support" in refused.json["error"]
    assert (server.metric("tgi_request_count"), server.metric("tgi_request_success")) == (4, 2)
    assert [server.metric("tgi_request_failure", err=err) for err in ("validation", "generation", "dropped")] == [
        1,
        1,
        0,
    ]
    steps = [server.metric(f"tgi_batch_inference_{name}", method="decode") for name in ("count", "success", "failure")]
    assert steps == [7, 6, 1]
    assert server.metric("tgi_request_generated_tokens_sum") == 6
    assert server.metric("tgi_batch_max_total_tokens") == 8 * 4096
    text = server.request("/metrics").text
    assert "# TYPE tgi_request_count counter\ntgi_request_count 4" in text
    assert not re.search(r"tgi_\w*_total\b|_created", text)
    for name, first, count in [
        *((f"request{part}_duration", 0.00015, 35) for part in ("", "_validation", "_queue", "_inference")),
        ("request_mean_time_per_token_duration", 0.00015, 35),
        ("batch_forward_duration", 0.00015, 70),
        ("batch_inference_duration", 0.00015, 70),
        ("request_input_length", 40.95, 100),
        ("request_max_new_tokens", 40.96, 100),
        ("batch_next_size", 1, 1024),
    ]:
        bounds = re.findall(rf'^tgi_{name}_bucket{{le="([\d.]+)"', text, re.MULTILINE)
        assert (float(bounds[0]), len(bounds)) == (pytest.approx(first), count)
