"""The application: the protocols' routes, and those that tell of the server itself."""

import itertools
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.control_routes import control_routes
from fp8_server.api.http.errors import ApiError, as_api_error
from fp8_server.api.http.exchange import Route, to_json
from fp8_server.api.http.records import Trace, current_request, recorded
from fp8_server.api.http.service import Service
from fp8_server.text.errors import InputError

_SCHEMAS = "#/components/schemas/{model}"


def create_app(service: Service, routes: Sequence[Route], trace: Trace | None = None) -> FastAPI:
    class App(FastAPI):
        def build_middleware_stack(self) -> ASGIApp:
            """Around all else, since the reply to an unexpected error needs its id too."""
            return recorded(super().build_middleware_stack(), service.settings, trace)

        def openapi(self) -> dict[str, Any]:
            """The routes read their bodies themselves, within limits, so FastAPI has to be told their shapes."""
            forms = [form for route in routes for form in _forms(route)]
            _, schemas = models_json_schema([(form, "validation") for form in forms], ref_template=_SCHEMAS)
            return super().openapi() | {"components": {"schemas": schemas["$defs"]}}

    app = App(
        title="fp8-server",
        summary="The APIs of OpenAI, Anthropic, vLLM and TGI. Null means absent, and an unknown field is logged once.",
        version=service.version,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        exception_handlers=dict.fromkeys(
            [ApiError, InputError, HTTPException, Exception], partial(_error_response, service, routes)
        ),
    )
    app.add_middleware(
        CORSMiddleware,
        allow_origins=service.settings.cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id"],
    )
    for route in routes:
        _add_route(app, service, route)
    _add_status_routes(app, service)
    if service.info.takes_updates:
        app.include_router(control_routes(service))
    return app


def _add_route(app: FastAPI, service: Service, route: Route) -> None:
    forms = [{"$ref": _SCHEMAS.format(model=form.__name__)} for form in _forms(route)]
    content = {"application/json": {"schema": {"anyOf": forms} if route.body.forms else forms[0]}}

    @app.post(
        route.path,
        name=route.path.removeprefix("/v1").strip("/").replace("/", "_") or "generate_or_stream",
        description=route.description,
        tags=[route.protocol],
        openapi_extra={"requestBody": {"required": True, "content": content}},
        responses={"default": {"description": "An error, in this protocol's shape."}},
    )
    async def respond(request: Request) -> Response:
        return await route.respond(service, request)


def _add_status_routes(app: FastAPI, service: Service) -> None:
    settings = service.settings
    started = int(time.time())
    names = settings.served_model_names or (settings.model_id,)

    @app.get("/health", tags=["Status"])
    @app.get("/ping", tags=["Status"])
    @app.get("/", tags=["Status"])
    async def health() -> Response:
        """200 with an empty body while the engine works, however busy it is."""
        service.dispatcher.check_health()
        return Response()

    @app.get("/info", tags=["Status"])
    async def info() -> dict[str, Any]:
        """The model, the limits, and how the engine runs."""
        return {
            "model_id": settings.model_id,
            "model_sha": service.control.status.model_sha,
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
            "served_model_names": names,
            "conventions": settings.conventions.name,
            "fingerprint": service.control.status.fingerprint,
            "weight_version": service.control.status.version,
            "warnings": service.info.summary.get("warnings", []),
            "engine": service.info.summary | {"fingerprint": service.control.status.fingerprint},
        }

    @app.get("/v1/models", tags=["OpenAI"])
    async def models() -> dict[str, Any]:
        """The model that is served, under each of its names, and its adapters."""
        return {"object": "list", "data": [await model(name) for name in (*names, *service.control.adapters)]}

    @app.get("/v1/models/{name:path}", tags=["OpenAI"], responses={"default": {"description": "An error."}})
    async def model(name: str) -> dict[str, Any]:
        """An adapter, or the model. Without adapters, the model answers to any name."""
        card = {"id": name, "object": "model", "created": started, "owned_by": "fp8-server"}
        card["root"] = settings.model_id
        if adapter := service.control.adapter_for(None, name):
            card |= {"root": service.control.adapters[adapter], "parent": settings.model_name}
        return card | {"max_model_len": service.info.max_total_tokens}

    @app.get("/version", tags=["Status"])
    async def version() -> dict[str, str]:
        return {"version": service.version}

    @app.get("/metrics", tags=["Status"])
    async def metrics() -> Response:
        """Prometheus metrics, under TGI's names and vLLM's."""
        return Response(service.metrics.render(), media_type="text/plain; version=0.0.4")


async def _error_response(service: Service, routes: Sequence[Route], request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        kind = "not_found" if error.status_code == 404 else "validation"
        cause = ApiError(error.status_code, kind, f"{error.detail}. /docs lists the routes.")
        headers = error.headers
    else:
        cause = as_api_error(error)  # If it is a fault of ours, uvicorn logs the traceback.
        headers = {"www-authenticate": "Bearer"} if cause.status == 401 else None
    record = current_request.get()
    form = record.form or _nearest(routes, request.scope["path"]).body
    status, body = form.refusal(cause, service.settings.conventions)
    record.error = ApiError(status, cause.kind, cause.message)
    return Response(to_json(body), status, headers, media_type="application/json")


def _nearest(routes: Sequence[Route], path: str) -> Route:
    """The route whose errors a client of this path expects, even if the path has none."""

    def likeness(route: Route) -> tuple[int, bool]:
        pairs = zip(route.path.split("/"), path.split("/"), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))), path.startswith(route.path)

    return max(routes, key=likeness)


def _forms(route: Route) -> list[type[Body]]:
    return list(route.body.forms.values()) or [route.body]
