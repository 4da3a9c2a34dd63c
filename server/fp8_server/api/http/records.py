"""What is known of each HTTP request: its id, and what the access log and the traces say of it. Never its text."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError
from fp8_server.api.http.settings import Settings

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[!-~]{1,128}")  # Safe in a header and in a line of the log.


@dataclass(slots=True, eq=False)
class RequestRecord:
    scope: Scope
    send: Send  # The server's own. Middleware edits only headers, so a stream's tokens can go around it.
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrived_at: float = field(default_factory=time.monotonic)
    body_bytes: int = 0
    form: type[Body] | None = None  # Of its body, once that is known.
    adapter: str | None = None
    status: int | None = None
    error: ApiError | None = None
    generation: Generation | None = None
    on_end: list[Callable[[], None]] = field(default_factory=list)

    def adopt_id(self, clients: str | None) -> None:
        if clients and _USABLE_ID.fullmatch(clients):
            self.id = clients

    def facts(self) -> dict[str, str | int | float]:
        facts: dict[str, str | int | float] = {
            "request_id": self.id,
            "client": (self.scope.get("client") or ["-"])[0],
            "method": self.scope["method"],
            "path": quote(self.scope["path"][:100], errors="replace"),  # Not the query, where some put their key.
            "status": self.error.status if self.error else self.status or 500,
            "seconds": round(time.monotonic() - self.arrived_at, 4),
        }
        if self.error:
            facts["error"] = self.error.kind  # Not its message, which may quote the request.
        if (generation := self.generation) and generation.choices:
            facts["prompt_tokens"] = generation.prompt_tokens
            facts["cached_tokens"] = generation.cached_tokens
            facts["generated_tokens"] = generation.generated_tokens
            if generation.first_token_at:
                facts["first_token_seconds"] = round(generation.first_token_at - self.arrived_at, 4)
        return facts


current_request: ContextVar[RequestRecord] = ContextVar("current_request")
Trace = Callable[[RequestRecord], None]


def recorded(app: ASGIApp, settings: Settings, trace: Trace | None) -> ASGIApp:
    """Give each request a record and each reply its id, and report the request once it has ended."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        record = RequestRecord(scope, send)
        record.adopt_id(dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1"))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), *_id_headers(record, settings)]
            await send(message)

        token = current_request.set(record)
        try:
            await app(scope, receive, send_with_id)
        finally:
            current_request.reset(token)
            while record.on_end:
                record.on_end.pop()()
            is_probe = scope["method"] != "POST" and record.status == 200  # Health checks and scrapes never stop.
            _log(record, logging.INFO if settings.access_log and not is_probe else logging.DEBUG)
            if trace and not is_probe:
                trace(record)

    return respond


def _id_headers(record: RequestRecord, settings: Settings) -> list[tuple[bytes, bytes]]:
    names = [] if settings.replica else [b"x-request-id"]  # Ray's proxy sends that one itself.
    if record.scope["path"].startswith("/v1/messages"):
        names.append(b"request-id")  # Where Anthropic's clients look.
    return [(name, record.id.encode()) for name in names]


def _log(record: RequestRecord, level: int) -> None:
    if logger.isEnabledFor(level):
        facts = record.facts()
        logger.log(level, " ".join(f"{name}={value}" for name, value in facts.items()), extra={"fields": facts})
