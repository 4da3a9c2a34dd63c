"""Reading a request's body, within limits, and the field types that the protocols share."""

import asyncio
from collections.abc import Callable
from typing import Annotated, TypeVar

import pydantic_core
from pydantic import Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from fp8_server.api.http.errors import ApiError, client_left, invalid
from fp8_server.api.http.settings import Settings
from fp8_server.text.errors import quoted
from fp8_server.text.schema import Schema

TokenCount = Annotated[int, Field(ge=1, lt=2**32)]
StopText = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.001, le=1000)]
MAX_TEMPERATURE = 1000

_LEAST_BYTES_PER_SECOND = 1000

AnyBody = TypeVar("AnyBody", bound=Schema)


def parse_body(data: bytearray, shape: type[AnyBody]) -> AnyBody:
    try:
        parsed = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}", status=400) from None
    if not isinstance(parsed, dict):
        raise invalid("the body must be a JSON object")
    try:
        return shape.model_validate(parsed)
    except ValidationError as error:
        raise invalid(_describe(error)) from None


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


def _describe(error: ValidationError) -> str:
    # A union fails once for each member. The one that got furthest is the one that the client meant.
    problem = max(error.errors(include_url=False, include_context=False), key=lambda each: len(each["loc"]))
    parts = [str(part)[:60] for part in problem["loc"]]
    field = ".".join(part for part in parts if part.replace("_", "").isalnum() and part != "str")
    if problem["type"] == "missing":
        return f"`{field}` is required"
    given = "" if isinstance(problem["input"], list | dict) else f". Given: {quoted(problem['input'])}"
    return f"`{field}`: {problem['msg']}{given}"
