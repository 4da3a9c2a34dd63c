"""A response's output items, and the events that tell of them as they grow."""

import secrets
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii as json_string
from typing import Any

from fp8_server.api.http.exchange import named_event, to_json
from fp8_server.api.protocols.responses.tools import CUSTOM_KEY, Offered
from fp8_server.text.events import Kind, Part
from fp8_server.text.tools import new_call_id

Json = dict[str, Any]

# For each type of item: its ids' prefix, the name of its events, and the key that holds its text.
_SHAPES = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class Output:
    """Its methods return the events to send."""

    def __init__(self, offered: Mapping[str, Offered]) -> None:
        self.items: list[Json] = []
        self._offered = offered
        self._sequence_number = -1
        self._kind: Kind | None = None  # Of the item that is open.
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._place: Json = {}  # Names the open item in its events.
        self._delta_start = ""  # All of a delta event that never changes.

    def event(self, kind: str, **fields: Any) -> str:
        self._sequence_number += 1
        return named_event(kind, sequence_number=self._sequence_number, **fields)

    def add(self, part: Part, logprobs: list[Json] | None = None) -> str:
        events = self.close("completed") + self._open(part) if part.kind is not self._kind or part.name else ""
        self._pieces.append(part.text)
        if not part.text or not self._delta_start:
            return events
        scores = ""
        if part.kind is Kind.TEXT:
            self._logprobs += logprobs or ()
            scores = f',"logprobs":{to_json(logprobs)}' if logprobs else ',"logprobs":[]'
        self._sequence_number += 1
        return f'{events}{self._delta_start}{self._sequence_number},"delta":{json_string(part.text)}{scores}}}\n\n'

    def close(self, status: str) -> str:
        """End the open item, if there is one."""
        if self._kind is None:
            return ""
        item = self.items[-1]
        _, name, key = _SHAPES[item["type"]]
        text = "".join(self._pieces)
        events = ""
        if self._kind is Kind.CALL:
            arguments = Part(Kind.CALL, text).arguments()
            status = "incomplete" if arguments is None else "completed"
            if item["type"] == "custom_tool_call":
                text = _free_text(arguments, text)
                events = self.event(f"{name}.delta", **self._place, delta=text)
            item[key] = text
            events += self.event(f"{name}.done", **self._place, name=item["name"], **{key: text})
        else:
            scores = {"logprobs": self._logprobs} if self._kind is Kind.TEXT else {}
            item["content"] = [_content_part(self._kind, text) | scores]
            events = self.event(f"{name}.done", **self._place, text=text, **scores)
            if self._kind is Kind.TEXT:
                events += self.event("response.content_part.done", **self._place, part=item["content"][0])
        item["status"] = status
        self._kind = None
        return events + self.event("response.output_item.done", output_index=len(self.items) - 1, item=item)

    def _open(self, part: Part) -> str:
        fields = self._empty_item(part)
        prefix, name, _ = _SHAPES[fields["type"]]
        item = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"} | fields
        self._place = {"item_id": item["id"], "output_index": len(self.items)}
        if part.kind is not Kind.CALL:
            self._place["content_index"] = 0
        events = self.event("response.output_item.added", output_index=len(self.items), item=item)
        if part.kind is Kind.TEXT:
            events += self.event("response.content_part.added", **self._place, part=_content_part(part.kind, ""))
        self.items.append(item)
        self._kind = part.kind
        self._pieces = []
        self._logprobs = []
        self._delta_start = named_event(f"{name}.delta", **self._place).removesuffix("}\n\n") + ',"sequence_number":'
        if item["type"] == "custom_tool_call":  # Its text is known only once the JSON around it is whole.
            self._delta_start = ""
        return events

    def _empty_item(self, part: Part) -> Json:
        if part.kind is Kind.REASONING:
            return {"type": "reasoning", "summary": [], "content": []}
        if part.kind is Kind.TEXT:
            return {"type": "message", "role": "assistant", "content": []}
        tool = self._offered.get(part.name or "")
        call = {"call_id": new_call_id()} | (
            tool.reference.model_dump(exclude_none=True) if tool else {"name": part.name}
        )
        if tool and tool.is_custom:
            return {"type": "custom_tool_call", "input": ""} | call
        return {"type": "function_call", "arguments": ""} | call


def _content_part(kind: Kind, text: str) -> Json:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _free_text(arguments: Json | None, as_written: str) -> str:
    text = (arguments or {}).get(CUSTOM_KEY)
    return text if isinstance(text, str) else as_written
