"""Errors, as TGI's clients expect them: they choose an exception by `error_type`. Other protocols reword them."""

from typing import Any, NamedTuple

from fp8_server.text.errors import ChatTemplateError, InputError, ToolError

_INVALID = "Input validation error: "


class ApiError(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.message = message

    def body(self) -> dict[str, str]:
        return {"error": self.message, "error_type": self.kind}

    @property
    def cause(self) -> str:
        return self.message.removeprefix(_INVALID)


class ContextError(ApiError):
    """The request does not fit the context. Agents look for certain words in this error, and then shorten theirs."""

    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(422, "validation", _INVALID + message)
        self.tokens = tokens
        self.limit = limit


class Refusal(NamedTuple):
    """An error as one protocol sends it."""

    status: int
    body: dict[str, Any]


def invalid(message: str, status: int = 422) -> ApiError:
    return ApiError(status, "validation", _INVALID + message)


def overloaded(reason: str) -> ApiError:
    return ApiError(429, "overloaded", f"Model is overloaded: {reason}. Try again later.")


def generation_failed(message: str) -> ApiError:
    return ApiError(424, "generation", f"Request failed during generation: {message}")


def incomplete(reason: str) -> ApiError:
    return ApiError(500, "incomplete_generation", f"Incomplete generation: {reason}.")


def unhealthy(reason: str) -> ApiError:
    return ApiError(503, "healthcheck", f"The server is unhealthy: {reason}.")


def client_left() -> ApiError:
    """Nobody reads this one: it unwinds the request, and is counted."""
    return ApiError(499, "dropped", "The client closed the connection.")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ChatTemplateError():
            return ApiError(422, "template_error", f"Template error: {error}")
        case ToolError():
            return ApiError(422, "tool_error", f"Tool error: {error}")
        case InputError():
            return invalid(str(error))
    return incomplete("the server met an unexpected error, which its log describes")
