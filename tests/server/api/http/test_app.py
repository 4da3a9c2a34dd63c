"""States that a real server passes through too quickly to be caught in, or should never reach."""

import asyncio
import contextlib
import json

import pytest

from checkpoints import CHECKPOINTS
from fp8_server.api.http.app import create_app
from fp8_server.api.http.service import Service
from fp8_server.api.http.settings import Settings
from fp8_server.api.protocols import ROUTES
from fp8_server.engine.options import EngineInfo, EngineOptions
from fp8_server.engine.workers.commands import Add
from fp8_server.engine.workers.start import start_engine
from fp8_server.text.vocabulary import Vocabulary
from servers import Reply


class BrokenEngine:
    def send(self, command):
        if isinstance(command, Add):
            raise RuntimeError("a private detail")


@pytest.fixture
def service(scripted_folder):
    info = EngineInfo(str(scripted_folder), None, None, "cpu", 263, (258,), 64, 64, {})
    settings = Settings("model", max_concurrent_requests=1)
    with contextlib.closing(Service(BrokenEngine(), info, Vocabulary(scripted_folder), settings)) as service:
        yield service


def call(service, path, body=None):
    incoming, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b"", "headers": []}

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        sent.append(message)

    with contextlib.suppress(RuntimeError):  # It is raised again after the reply, for the server to log.
        asyncio.run(create_app(service, ROUTES)(scope, receive, send))
    return Reply(sent[0]["status"], None, sent[1]["body"].decode())


def test_once_the_engine_is_dead_health_and_new_requests_get_a_503(service):
    assert call(service, "/health").status == 200
    service.dispatcher.close("the engine died")
    for reply in call(service, "/health"), call(service, "/generate", {"inputs": "x"}):
        assert (reply.status, reply.json["error_type"]) == (503, "healthcheck")


def test_an_unexpected_error_has_tgis_shape_is_counted_and_returns_its_slot(service):
    for _ in range(2):
        reply = call(service, "/generate", {"inputs": "x"})
        assert (reply.status, reply.json["error_type"]) == (500, "incomplete_generation")
        assert "private" not in reply.text
    assert 'tgi_request_failure{err="incomplete"} 2' in call(service, "/metrics").text


@pytest.mark.parametrize(
    ("sizes", "max_input_tokens", "limit", "cure"),
    [
        ({"max_total_tokens": 64}, 20, 20, "or raise --max-input-tokens."),
        ({"max_total_tokens": 64}, None, 63, "or raise --max-total-tokens (--max-model-len)."),
        ({"max_batch_total_tokens": 64}, None, 63, "or raise --max-batch-total-tokens."),
        ({"max_total_tokens": 512}, None, 511, "to fit the model's context."),
        ({}, None, 511, "to fit the model's context."),
    ],
)
def test_a_prompt_that_is_too_long_is_told_what_set_the_limit(sizes, max_input_tokens, limit, cure):
    model = str(CHECKPOINTS / "ct-static")
    info = start_engine(EngineOptions(model, device="cpu", max_batch_size=1, **sizes)).info
    settings = Settings(model, max_input_tokens=max_input_tokens)

    with contextlib.closing(Service(BrokenEngine(), info, Vocabulary(model), settings)) as service:
        error = call(service, "/generate", {"inputs": "x" * 600}).json["error"]
        cut = call(service, "/generate", {"inputs": "x", "parameters": {"truncate": 600}}).json["error"]

    assert f"may have {limit} tokens" in error and error.endswith(cure)
    flag = cure.partition("or raise ")[2] or "longest prompt."
    assert f"`truncate` must be <= {limit}, the server's {flag}" in cut
