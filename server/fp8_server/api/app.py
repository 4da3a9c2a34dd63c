"""The routes."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from fp8_server.api import tgi
from fp8_server.api.bodies import Body
from fp8_server.api.chat import Chat, ChatBody
from fp8_server.api.completions import Completion, CompletionBody
from fp8_server.api.errors import ApiError, internal_error
from fp8_server.api.exchange import Exchange, to_json
from fp8_server.api.service import Service

_BODIES: list[type[Body]] = [tgi.RootBody, tgi.GenerateBody, tgi.TokenizeBody, CompletionBody, ChatBody]
_SCHEMAS = "#/components/schemas/{model}"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their bodies themselves, within limits, so FastAPI has to be told their shapes."""
        _, schemas = models_json_schema([(shape, "validation") for shape in _BODIES], ref_template=_SCHEMAS)
        return super().openapi() | {"components": {"schemas": schemas["$defs"]}}


def create_app(service: Service) -> FastAPI:
    app = _App(
        title="fp8-server",
        summary="TGI's API and OpenAI's. Unknown fields are ignored, and null means absent.",
        version=service.version,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], _error_response),
    )
    app.add_middleware(
        CORSMiddleware, allow_origins=service.settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    _add_generation_routes(app, service)
    _add_status_routes(app, service)
    return app


def _add_generation_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/completions", **_takes(CompletionBody, "OpenAI"))
    async def completions() -> Response:
        """Continue text or token ids, or score them with `echo` and `logprobs`."""
        return Exchange(service, CompletionBody, Completion)

    @app.post("/v1/chat/completions", **_takes(ChatBody, "OpenAI"))
    async def chat_completions() -> Response:
        """Answer a conversation, through the model's chat template."""
        return Exchange(service, ChatBody, Chat)

    @app.post("/", **_takes(tgi.RootBody, "TGI"))
    async def generate_or_stream() -> Response:
        """As `/generate` but in a list of one, or as `/generate_stream` if `stream` is true."""
        return Exchange(service, tgi.RootBody, tgi.Generate)

    @app.post("/generate", **_takes(tgi.GenerateBody, "TGI"))
    async def generate() -> Response:
        """Continue a text. The reply is `{generated_text, details?}`."""
        return Exchange(service, tgi.GenerateBody, tgi.Generate)

    @app.post("/generate_stream", **_takes(tgi.GenerateBody, "TGI"))
    async def generate_stream() -> Response:
        """Continue a text, with one server-sent event for each token."""
        return Exchange(service, tgi.GenerateBody, partial(tgi.Generate, stream=True))

    @app.post("/tokenize", **_takes(tgi.TokenizeBody, "TGI"))
    async def tokenize(request: Request) -> Response:
        """List a text's tokens as `{id, text, start, stop}`, with offsets in UTF-8 bytes."""
        service.authorize(request)
        body = await service.read_body(request, tgi.TokenizeBody)
        with service.dispatcher.admit(1):
            reply = await service.in_worker(tgi.tokenize, service.vocabulary, body.inputs)
        return Response(reply, media_type="application/json")


def _add_status_routes(app: FastAPI, service: Service) -> None:
    settings, started = service.settings, int(time.time())

    @app.get("/health", tags=["Status"])
    @app.get("/ping", tags=["Status"])
    @app.get("/", tags=["Status"])
    async def health() -> Response:
        """200 with an empty body while the engine lives, however busy it is."""
        service.dispatcher.check_health()
        return Response()

    @app.get("/info", tags=["Status"])
    async def info() -> dict[str, Any]:
        """The model, the limits, and how the engine runs."""
        return {
            "model_id": settings.model_id,
            "model_sha": service.info.model_sha,
            "model_pipeline_tag": service.info.pipeline_tag,
            "max_concurrent_requests": settings.max_concurrent_requests,
            "max_best_of": settings.max_best_of,
            "max_stop_sequences": settings.max_stop_sequences,
            "max_input_tokens": service.max_input_tokens,
            "max_total_tokens": service.info.max_total_tokens,
            "max_batch_total_tokens": service.info.max_batch_total_tokens,
            "validation_workers": settings.validation_workers,
            "max_client_batch_size": settings.max_client_batch_size,
            "router": "fp8-server",
            "version": service.version,
            "sha": None,
            "docker_label": settings.docker_label,
            "vocab_size": service.info.vocab_size,
            "engine": service.info.summary,
        }

    @app.get("/v1/models", tags=["OpenAI"])
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        model = {"id": settings.model_id, "object": "model", "created": started, "owned_by": "fp8-server"}
        return {"object": "list", "data": [model]}

    @app.get("/metrics", tags=["Status"])
    def metrics() -> Response:
        """Prometheus metrics, under TGI's names."""
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")


def _takes(shape: type[Body], tag: str) -> dict[str, Any]:
    content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=shape.__name__)}}}
    return {
        "tags": [tag],
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {"default": {"description": "An error, as `{error, error_type}`."}},
    }


async def _error_response(request: Request, error: Any) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        kind = "not_found" if error.status_code == 404 else "validation"
        headers, error = error.headers, ApiError(error.status_code, kind, f"{error.detail}. /docs lists the routes.")
    elif not isinstance(error, ApiError):
        error = internal_error()  # uvicorn logs the traceback.
    elif error.status == 401:
        headers = {"www-authenticate": "Bearer"}
    return Response(to_json(error.body()), error.status, headers, media_type="application/json")
