"""A generation request from its first byte to its last. A route only supplies the translation."""

import asyncio
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError, as_api_error, client_left
from fp8_server.api.http.service import Service
from fp8_server.text.events import Delta
from fp8_server.text.jobs import Job
from fp8_server.text.schema import Schema

logger = logging.getLogger(__name__)

_INLINE_TOKENS = 500  # A reply about more tokens than this is written by a worker.


def to_json(value: Any) -> str:
    """Strict and ASCII: some clients split a stream's lines at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def event(value: Any) -> str:
    return f"data: {to_json(value)}\n\n"


class Translation(ABC):
    """One request in one protocol's terms. Making it runs the checks that need no tokenizing."""

    stream: bool
    sequences: int  # How many jobs there will be.
    characters: int  # Of input.

    @abstractmethod
    async def jobs(self, generation: Generation) -> list[Job]: ...

    @abstractmethod
    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any: ...

    @abstractmethod
    def event(self, generation: Generation, delta: Delta) -> str:
        """Runs once for each streamed token, so it must be quick."""

    def closing_events(self, generation: Generation) -> str:
        return ""

    def error_events(self, error: ApiError) -> str:
        return event(error.body())


class GenerationRoute(NamedTuple):
    path: str
    protocol: str
    description: str
    body: type[Schema]
    translate: Callable[[Service, Any], Translation]

    async def respond(self, service: Service, request: Request) -> Response:
        return Exchange(service, self)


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


class Exchange(Response):
    """All of the work happens while this response is being sent, so that one scope owns the request's slots."""

    def __init__(self, service: Service, route: GenerationRoute) -> None:
        super().__init__()
        self._service = service
        self._route = route
        self._arrived_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        request = Request(scope, receive)
        service.authorize(request)
        service.metrics.requests.inc()
        try:
            service.dispatcher.check_room(1)  # Before the body is read: refusing must be cheaper than serving.
            translation = self._route.translate(service, await service.read_body(request, self._route.body))
            with service.dispatcher.admit(translation.sequences) as generation:
                watcher = asyncio.create_task(self._watch_client(receive, generation))
                try:
                    service.dispatcher.start(generation, await translation.jobs(generation))
                    respond = self._stream if translation.stream else self._answer
                    await respond(translation, generation, send)
                finally:
                    watcher.cancel()
        except asyncio.CancelledError:  # How Ray Serve says that the client left.
            self._record_failure(client_left())
            raise
        except Exception as error:
            self._record_failure(as_api_error(error))
            raise

    async def _watch_client(self, receive: Receive, generation: Generation) -> None:
        """Abort when the client leaves. Until then, wake an idle stream now and then, or proxies would close it."""
        seen = 0
        while True:
            try:
                async with asyncio.timeout(self._service.settings.keep_alive_seconds):
                    if (await receive())["type"] == "http.disconnect":
                        return self._service.dispatcher.fail(generation, client_left())
            except TimeoutError:
                if seen == generation.generated_tokens:
                    generation.wake()
                seen = generation.generated_tokens

    async def _answer(self, translation: Translation, generation: Generation, send: Send) -> None:
        outputs = await generation.take_all()
        timings = self._record_success(generation)

        def write() -> bytes:
            return to_json(translation.reply(generation, outputs)).encode()

        scored = sum(len(choice.job.prompt) for choice in generation.choices if choice.job.prompt_logprobs is not None)
        is_short = scored + generation.generated_tokens <= _INLINE_TOKENS
        body = write() if is_short else await self._service.in_worker(write)
        headers = {
            "content-type": "application/json",
            "content-length": len(body),
            "x-compute-time": f"{timings['total']:.6f}",
            "x-prompt-tokens": generation.prompt_tokens,
            "x-generated-tokens": generation.generated_tokens,
            "x-time-per-token": int(timings["per_token"] * 1000),
            **{f"x-{part}-time": int(timings[part] * 1000) for part in ("total", "validation", "queue", "inference")},
        }
        await self._send_headers(translation, headers, send)
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, translation: Translation, generation: Generation, send: Send) -> None:
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._send_headers(translation, headers, send)
        to_event = translation.event
        try:
            while True:
                text = "".join([to_event(generation, delta) for delta in await generation.take()])
                if generation.done:
                    break
                await send({"type": "http.response.body", "body": text.encode() or b":\n\n", "more_body": True})
            text += translation.closing_events(generation)
            self._record_success(generation)
        except ApiError as error:
            text = translation.error_events(error)
            self._record_failure(error)
        await send({"type": "http.response.body", "body": text.encode()})

    async def _send_headers(self, translation: Translation, headers: dict[str, Any], send: Send) -> None:
        headers |= {"x-compute-type": self._service.compute_type, "x-compute-characters": translation.characters}
        raw = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    def _record_success(self, generation: Generation) -> dict[str, float]:
        now = time.monotonic()
        started_at = generation.started_at or generation.submitted_at
        total = now - self._arrived_at
        timings = {
            "total": total,
            "validation": generation.submitted_at - self._arrived_at,
            "queue": started_at - generation.submitted_at,
            "inference": now - started_at,
            "per_token": (now - started_at) / max(choice.generated for choice in generation.choices),
        }
        self._service.metrics.observe_success(timings, generation.choices)
        logger.debug("Answered %d + %d tokens in %.3f s", generation.prompt_tokens, generation.generated_tokens, total)
        return timings

    def _record_failure(self, error: ApiError) -> None:
        self._service.metrics.count_failure(error.kind)
        level = logging.WARNING if error.kind == "generation" else logging.DEBUG
        logger.log(level, "A request ended with status %d: %r", error.status, error.message)
