"""A generation request from its first byte to its last. A route only supplies the translation."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError, as_api_error, client_left
from fp8_server.api.http.records import current_request
from fp8_server.api.http.service import Service
from fp8_server.text.events import Delta
from fp8_server.text.jobs import Choice, Job

_INLINE_TOKENS = 500  # A reply that lists more tokens than this, alternatives included, is written by a worker.
_PIECE_BYTES = 256 * 1024


def to_json(value: Any) -> str:
    """Strict and ASCII: some clients split a stream's lines at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def event(value: Any) -> str:
    return f"data: {to_json(value)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{event({'type': kind, **fields})}"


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

    def name_weights(self, versions: str) -> None:  # noqa: B027
        """Hears which versions of the weights have made the reply so far, on a server whose weights can change."""

    def closing_events(self, generation: Generation) -> str:
        return ""

    def error_events(self, error: ApiError) -> str:
        return event(error.body())

    def streams_refusal(self, error: ApiError) -> bool:
        """Whether clients expect this error of `jobs` as a stream's event, not as a status."""
        return False


class GenerationRoute(NamedTuple):
    path: str
    protocol: str
    description: str
    body: type[Body]
    translate: Callable[[Service, Any], Translation]

    async def respond(self, service: Service, request: Request) -> Response:
        return Exchange(service, self)


class TextRoute(NamedTuple):
    """Needs no engine. `answer` runs in a worker, and returns JSON text."""

    path: str
    protocol: str
    description: str
    body: type[Body]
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
        self._record = current_request.get()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        request = Request(scope, receive)
        service.authorize(request)
        service.metrics.tgi.requests.inc()
        try:
            service.dispatcher.check_room(1)  # Before the body is read: refusing must be cheaper than serving.
            body = await service.read_body(request, self._route.body)
            self._record.adopt_id(getattr(body, "request_id", None))
            self._record.adapter = self._adapter_for(body)
            translation = self._route.translate(service, body)
            with service.dispatcher.admit(translation.sequences) as generation:
                generation.arrived_at = self._record.arrived_at
                generation.adapter = self._record.adapter
                self._record.generation = generation
                watcher = asyncio.create_task(self._watch_client(receive, generation))
                try:
                    await self._start(translation, generation)
                    respond = self._stream if translation.stream else self._answer
                    # In a task of its own, or each token would wake it through every layer of middleware.
                    await asyncio.create_task(respond(translation, generation, send))
                finally:
                    watcher.cancel()
        except asyncio.CancelledError:  # How Ray Serve says that the client left.
            self._record_failure(client_left())
            raise
        except Exception as error:
            self._record_failure(as_api_error(error))
            raise

    def _adapter_for(self, body: Body) -> str | None:
        control = self._service.control
        adapter_id = getattr(body, "adapter_id", None)
        if adapter_id and body.adapter_is_optional and not control.takes_adapters:
            self._service.warn_once("A request set `adapter_id`. There are no adapters, so the base model answers.")
            return None
        return control.adapter_for(adapter_id, getattr(body, "model", None))

    async def _start(self, translation: Translation, generation: Generation) -> None:
        try:
            self._service.dispatcher.start(generation, await translation.jobs(generation))
        except ApiError as error:
            if not translation.streams_refusal(error):
                raise
            generation.fail(error)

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
        if versions := ",".join(generation.weight_versions):
            translation.name_weights(versions)

        def write() -> bytes:
            return to_json(translation.reply(generation, outputs)).encode()

        is_short = sum(map(_listed_tokens, generation.choices)) <= _INLINE_TOKENS
        body = write() if is_short else await self._service.in_worker(write)
        headers = {
            "content-type": "application/json",
            "content-length": len(body),
            "x-compute-time": f"{timings['total']:.6f}",
            "x-prompt-tokens": generation.prompt_tokens,
            "x-generated-tokens": generation.generated_tokens,
            "x-time-per-token": int(timings["per_token"] * 1000),
            **{f"x-{part}-time": int(timings[part] * 1000) for part in ("total", "validation", "queue", "inference")},
            **({"x-weight-version": versions} if versions else {}),
        }
        await self._send_headers(translation, headers, send)
        # Each piece waits for the client to take the last, so the request keeps its slots until it has read them all.
        for start in range(0, len(body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def _stream(self, translation: Translation, generation: Generation, send: Send) -> None:
        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._send_headers(translation, headers, send)
        send = self._record.send
        to_event = translation.event
        told: tuple[str, ...] = ()
        silent_since = None
        try:
            while True:
                deltas = await generation.take()
                text = ""
                if generation.weight_versions != told:
                    told = generation.weight_versions
                    translation.name_weights(",".join(told))
                    text = f": weight-version {','.join(told)}\n\n"
                text += "".join([to_event(generation, delta) for delta in deltas])
                if generation.done:
                    break
                if deltas and not text:  # Markers or hidden reasoning, which need a comment only if they last.
                    silent_since = silent_since or time.monotonic()
                    if time.monotonic() - silent_since < self._service.settings.keep_alive_seconds:
                        continue
                silent_since = None
                deltas.clear()  # Or they would live until the next step, and the cycle collector would visit them.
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
        total = now - generation.arrived_at
        timings = {
            "total": total,
            "validation": generation.submitted_at - generation.arrived_at,
            "queue": started_at - generation.submitted_at,
            "inference": now - started_at,
            "per_token": (now - started_at) / max(choice.generated for choice in generation.choices),
        }
        self._service.metrics.observe_success(timings, generation.choices)
        return timings

    def _record_failure(self, error: ApiError) -> None:
        self._service.metrics.tgi.count_failure(error.kind)
        self._record.error = error


def _listed_tokens(choice: Choice) -> int:
    job = choice.job
    scored = 0 if job.prompt_logprobs is None else len(job.prompt) * (1 + job.prompt_logprobs)
    return scored + choice.generated * (1 + (job.logprobs or 0))
