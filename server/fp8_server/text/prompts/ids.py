"""The ids of earlier calls, for templates that need them in a certain form."""

import base64
import hashlib
from enum import Enum, auto

from fp8_server.text.prompts.messages import ToolCall


class IdStyle(Enum):
    AS_SENT = auto()
    SHORT = auto()  # Mistral's: nine letters or digits.
    NAMED = auto()  # Kimi's: `functions.NAME:N`, where N counts the conversation's calls.


class CallIds:
    """Maps one conversation's ids, in order. An id depends on nothing later, so each turn maps it the same way."""

    def __init__(self, style: IdStyle) -> None:
        self._style = style
        self._count = 0
        self._named: dict[str | int, str] = {}

    def of_call(self, call: ToolCall) -> str | int:
        if self._style is IdStyle.NAMED:
            self._named[call.id] = f"functions.{call.function.name}:{self._count}"
            self._count += 1
        return self.of_result(call.id)

    def of_result(self, call_id: str | int) -> str | int:
        if self._style is not IdStyle.SHORT:
            return self._named.get(call_id, call_id)
        text = str(call_id)
        if len(text) == 9 and text.isascii() and text.isalnum():
            return text
        return base64.b64encode(hashlib.sha256(text.encode()).digest(), b"ab").decode()[:9]
