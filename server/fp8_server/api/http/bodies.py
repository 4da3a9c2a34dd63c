"""Reading a request's body, within limits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import pydantic_core
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request

from fp8_server.api.http.errors import ApiError, Refusal, client_left, invalid
from fp8_server.api.http.settings import Settings
from fp8_server.conventions import Conventions
from fp8_server.text.schema import Schema, describe

_LEAST_BYTES_PER_SECOND = 1000


class Body(Schema):
    """What a route takes. It also words the route's errors."""

    # Where a route takes several bodies: each by a field that only it has. The first is assumed if none is there.
    forms: ClassVar[dict[str, type["Body"]]] = {}
    # TGI's clients may name an adapter to a server that has none, and expect the base model.
    adapter_is_optional: ClassVar[bool] = False

    @classmethod
    def refusal(cls, error: ApiError, conventions: Conventions) -> Refusal:
        return Refusal(error.status, error.body())


@dataclass(slots=True)
class BodyNotes:
    """What parsing finds out, even if it fails."""

    form: type[Body] | None = None
    unknown_fields: set[str] = field(default_factory=set)


def parse_body(data: bytearray, shape: type[Body], notes: BodyNotes) -> Body:
    try:
        parsed = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}", status=400) from None
    if not isinstance(parsed, dict):
        raise invalid("the body must be a JSON object")
    named = [form for key, form in shape.forms.items() if parsed.get(key) is not None]
    notes.form = [*named, *shape.forms.values(), shape][0]
    try:
        return notes.form.model_validate(parsed, context=notes.unknown_fields)
    except ValidationError as error:
        raise invalid(describe(error)) from None


async def read_bytes(request: Request, settings: Settings, hold: Callable[[int], None]) -> bytearray:
    """A client may be slow, as long as it keeps sending. `hold` hears of each piece, and may refuse it."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    limit = settings.payload_limit
    data = bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    try:
        async with asyncio.timeout(settings.stall_seconds) as deadline:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise _too_large(limit)
                hold(len(chunk))
                earned = began + len(data) / _LEAST_BYTES_PER_SECOND
                deadline.reschedule(min(loop.time(), earned) + settings.stall_seconds)
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        rate = f"came at under {_LEAST_BYTES_PER_SECOND} bytes a second"
        raise invalid(f"the body stopped for {settings.stall_seconds:g} s, or {rate}", status=408) from None
    return data


def _too_large(limit: int) -> ApiError:
    return invalid(f"the body is over {limit} bytes. Send less, or raise --payload-limit.", status=413)
