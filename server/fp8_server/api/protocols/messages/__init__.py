"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import secrets
from json.encoder import encode_basestring_ascii as json_string
from typing import Any

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError
from fp8_server.api.http.exchange import GenerationRoute, Route, TextRoute, Translation, named_event, to_json
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.jobs import JobMaker
from fp8_server.api.protocols.messages.blocks import signature_of
from fp8_server.api.protocols.messages.body import CountTokensBody, MessagesBody, anthropic_refusal
from fp8_server.text.events import Delta, FinishReason, Kind, Part, joined_parts
from fp8_server.text.jobs import Job

Json = dict[str, Any]

_STOP_REASONS = {
    FinishReason.LENGTH: "max_tokens",
    FinishReason.STOP_SEQUENCE: "stop_sequence",
    FinishReason.TOOL_CALLS: "tool_use",
}
_DELTAS = {
    Kind.REASONING: '"type":"thinking_delta","thinking":',
    Kind.TEXT: '"type":"text_delta","text":',
    Kind.CALL: '"type":"input_json_delta","partial_json":',
}


class Messages(Translation):
    sequences = 1

    def __init__(self, service: Service, body: MessagesBody) -> None:
        self.stream = body.stream
        self.characters = 0
        self._service = service
        self._body = body
        self._maker = JobMaker(service, body, body.max_tokens)
        self._hides_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        self._hidden: list[str] = []
        self._begun = False
        self._index = -1
        self._kind: Kind | None = None  # Of the block that is open.
        self._delta_start = ""  # All of its delta events that never changes.

    async def jobs(self, generation: Generation) -> list[Job]:
        conversation = await self._service.in_worker(self._body.conversation)
        self.characters = sum(len(message.text) for message in conversation.messages)
        return await self._maker.for_turn(generation, conversation)

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        (deltas,) = outputs
        content = [self._block(part) for part in joined_parts(deltas)]
        return self._message(generation) | {"content": content} | _ending(generation, deltas[-1])

    def event(self, generation: Generation, delta: Delta) -> str:
        events = ""
        if not self._begun:  # Only the first token tells how much of the prompt was cached.
            self._begun = True
            message = self._message(generation)
            message["usage"]["output_tokens"] = 1
            events = named_event("message_start", message=message)
        for part in delta.parts:
            if part.kind is not self._kind or part.name:
                events += self._close_block() + self._open_block(part)
            if self._hides_reasoning and part.kind is Kind.REASONING:
                self._hidden.append(part.text)
            elif part.text:
                events += f"{self._delta_start}{json_string(part.text)}}}}}\n\n"
        if delta.finish_reason:
            events += self._close_block()
            events += named_event("message_delta", delta=_ending(generation, delta), usage=self._usage(generation))
        return events

    def closing_events(self, generation: Generation) -> str:
        return named_event("message_stop")

    def error_events(self, error: ApiError) -> str:
        return named_event("error", error=anthropic_refusal(error).body["error"])

    def _open_block(self, part: Part) -> str:
        self._index += 1
        self._kind = part.kind
        start = named_event("content_block_delta", index=self._index).removesuffix("}\n\n")
        self._delta_start = f'{start},"delta":{{{_DELTAS[part.kind]}'
        empty = self._block(part._replace(text="")) | ({"signature": ""} if part.kind is Kind.REASONING else {})
        return named_event("content_block_start", index=self._index, content_block=empty)

    def _close_block(self) -> str:
        events = ""
        if self._kind is Kind.REASONING:
            signature = {"type": "signature_delta", "signature": signature_of("".join(self._hidden))}
            events = named_event("content_block_delta", index=self._index, delta=signature)
        return events + named_event("content_block_stop", index=self._index) if self._kind else ""

    def _block(self, part: Part) -> Json:
        match part.kind:
            case Kind.REASONING:
                shown, hidden = ("", part.text) if self._hides_reasoning else (part.text, "")
                return {"type": "thinking", "thinking": shown, "signature": signature_of(hidden)}
            case Kind.CALL:
                call_id = f"toolu_{secrets.token_hex(12)}"
                return {"type": "tool_use", "id": call_id, "name": part.name, "input": part.arguments() or {}}
        return {"type": "text", "text": part.text}

    def _message(self, generation: Generation) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._service.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(generation),
        }

    def _usage(self, generation: Generation) -> Json:
        return {
            "input_tokens": self._maker.prompt_tokens(generation) - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.generated_tokens,
        }


def _ending(generation: Generation, last: Delta) -> Json:
    assert last.finish_reason is not None
    stop = generation.choices[0].stopped_by if last.finish_reason is FinishReason.STOP_SEQUENCE else None
    return {"stop_reason": _STOP_REASONS.get(last.finish_reason, "end_turn"), "stop_sequence": stop}


def _count_tokens(service: Service, body: CountTokensBody) -> str:
    return to_json({"input_tokens": len(service.chat.prompt(body.conversation()))})


ROUTES: list[Route] = [
    GenerationRoute("/v1/messages", "Anthropic", "Answer a conversation, as blocks.", MessagesBody, Messages),
    TextRoute("/v1/messages/count_tokens", "Anthropic", "Count a prompt's tokens.", CountTokensBody, _count_tokens),
]
