"""The two kinds of POST route that a protocol can declare."""

from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from fp8_server.api.http.exchange import Exchange, Translation
from fp8_server.api.http.service import Service
from fp8_server.text.schema import Schema


class GenerationRoute(NamedTuple):
    path: str
    protocol: str
    description: str
    body: type[Schema]
    translate: Callable[[Service, Any], Translation]

    async def respond(self, service: Service, request: Request) -> Response:
        return Exchange(service, self.body, self.translate)


class TextRoute(NamedTuple):
    """Needs no engine. `answer` runs in a worker, and returns JSON text."""

    path: str
    protocol: str
    description: str
    body: type[Schema]
    answer: Callable[[Service, Any], str]

    async def respond(self, service: Service, request: Request) -> Response:
        service.authorize(request)
        body = await service.read_body(request, self.body)
        with service.dispatcher.admit(1):
            return Response(await service.in_worker(self.answer, service, body), media_type="application/json")


Route = GenerationRoute | TextRoute
