"""OpenTelemetry traces, sent over OTLP. Importing this is slow, so it is imported only for --otlp-endpoint."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers

from fp8_server.api.http.records import RequestRecord, Trace
from fp8_server.api.http.settings import Settings, installed_version

_EXPORT_SECONDS = 3  # A collector that is down delays the exit by about this long.
_ATTRIBUTES = {
    "request_id": "gen_ai.request.id",
    "client": "client.address",
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "seconds": "gen_ai.latency.e2e",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "generated_tokens": "gen_ai.usage.completion_tokens",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
}
_STAGE_ATTRIBUTES = {
    "queue": "gen_ai.latency.time_in_queue",
    "prefill": "gen_ai.latency.time_in_model_prefill",
    "decode": "gen_ai.latency.time_in_model_decode",
}


@contextmanager
def exporting(endpoint: str, settings: Settings) -> Iterator[Trace]:
    """Spans wait in a bounded queue for a thread that sends them, so a collector in trouble delays no request."""
    identity = {"service.version": installed_version()}
    if settings.otlp_service_name or "OTEL_SERVICE_NAME" not in os.environ:
        identity["service.name"] = settings.otlp_service_name or "fp8-server"
    provider = TracerProvider(resource=Resource.create(identity), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    try:
        yield partial(_trace, provider.get_tracer("fp8_server"), settings.model_name)
    finally:
        provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    if url.scheme not in ("http", "https", "grpc") or not url.hostname:
        raise ValueError("--otlp-endpoint must be a collector's address, such as http://localhost:4317.")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "grpc", "http/protobuf"):
        raise ValueError(f"The OTLP protocol {protocol!r} is not supported. Use grpc or http/protobuf.")
    path = url.path.rstrip("/")
    if protocol == "http/protobuf" or (not protocol and path.endswith("/v1/traces")):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(url._replace(path=path or "/v1/traces").geturl(), timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https", timeout=_EXPORT_SECONDS)


def _trace(tracer: Tracer, model_name: str, record: RequestRecord) -> None:
    """The spans are made once the request has ended, from its record, so tracing costs a token nothing."""
    ended_at = time.monotonic()
    epoch = time.time_ns() - time.monotonic_ns()

    def nanoseconds(moment: float) -> int:
        return epoch + int(moment * 1e9)

    facts = record.facts()
    span = tracer.start_span(
        "llm_request",
        TraceContextTextMapPropagator().extract(Headers(scope=record.scope)),
        SpanKind.SERVER,
        {_ATTRIBUTES[name]: value for name, value in facts.items()} | {"gen_ai.response.model": model_name},
        start_time=nanoseconds(record.arrived_at),
    )
    if record.error and (record.error.status >= 500 or record.error.kind == "generation"):
        span.set_status(StatusCode.ERROR)
    for name, start, end in _stages(record, ended_at):
        tracer.start_span(name, set_span_in_context(span), start_time=nanoseconds(start)).end(nanoseconds(end))
        if name in _STAGE_ATTRIBUTES:
            span.set_attribute(_STAGE_ATTRIBUTES[name], end - start)
    span.end(nanoseconds(ended_at))


def _stages(record: RequestRecord, ended_at: float) -> list[tuple[str, float, float]]:
    """Each stage that the request reached, with its start and its end."""
    if (generation := record.generation) is None:
        return []
    moments = {
        "validation": record.arrived_at,
        "queue": generation.submitted_at,
        "prefill": generation.started_at,
        "decode": generation.first_token_at,
    }
    starts = {name: moment for name, moment in moments.items() if moment}
    ends = [*starts.values(), ended_at][1:]
    return list(zip(starts, starts.values(), ends, strict=True))
