"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import json
import secrets
import time
from operator import attrgetter
from typing import Any

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError, ContextError
from fp8_server.api.http.exchange import GenerationRoute, Translation
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.jobs import JobMaker
from fp8_server.api.protocols.openai import logprob_entry, openai_refusal
from fp8_server.api.protocols.responses.body import ResponsesBody
from fp8_server.api.protocols.responses.output import Json, Output
from fp8_server.api.protocols.responses.tools import offered_tools
from fp8_server.text.conversation import Conversation
from fp8_server.text.events import Delta, FinishReason, Kind, Part
from fp8_server.text.jobs import Job

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "text", "tool_choice", "tools"}


class Responses(Translation):
    sequences = 1

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        self.stream = body.stream
        self.characters = 0
        self._service = service
        self._body = body
        self._maker = JobMaker(service, body, body.max_output_tokens, body.alternatives)
        self._output = Output({})
        self._begun = False
        self._is_cut = False
        self._unplaced_logprobs: list[Json] = []  # Of tokens whose text is not out yet.
        self._response: Json = {
            "id": f"resp_{body.request_id or secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "output": [],
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def jobs(self, generation: Generation) -> list[Job]:
        (job,) = await self._maker.for_turn(generation, await self._service.in_worker(self._read))
        self._response |= {"temperature": job.sampling.temperature, "top_p": job.sampling.top_p}
        return [job]

    def _read(self) -> Conversation:
        body = self._body
        offered = offered_tools(body.declared_tools(), self._service.warn_once)
        conversation = body.as_conversation(offered)
        self._output = Output(offered)
        self._response |= json.loads(body.model_dump_json(include=_ECHOED, by_alias=True, exclude_none=True))
        self.characters = sum(len(message.text) for message in conversation.messages)
        return conversation

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        self._begun = True
        for delta in outputs[0]:
            self.event(generation, delta)
        return self._finished(generation)

    def event(self, generation: Generation, delta: Delta) -> str:
        output = self._output
        events = "" if self._begun else self._opening_events()
        if delta.token and not delta.token.special:
            self._unplaced_logprobs.append(logprob_entry(delta.token, self._service.vocabulary, attrgetter("text")))
        for part in delta.parts:
            events += output.add(part, self._logprobs_of(part) if self._unplaced_logprobs else None)
        if delta.finish_reason:
            self._is_cut = delta.finish_reason is FinishReason.LENGTH
            if not output.items:
                events += output.add(Part(Kind.TEXT, ""))
            events += output.close("incomplete" if self._is_cut else "completed")
        return events

    def _logprobs_of(self, part: Part) -> list[Json]:
        """Of the latest tokens, which spell it. Any before them were markers, or the newlines beside those."""
        entries, self._unplaced_logprobs = self._unplaced_logprobs, []
        start = len(entries)
        missing = len(part.text.encode())
        while start and missing > 0:
            start -= 1
            missing -= len(entries[start]["bytes"])
        return entries[start:]

    def closing_events(self, generation: Generation) -> str:
        response = self._finished(generation)
        return self._output.event(f"response.{response['status']}", response=response)

    def streams_refusal(self, error: ApiError) -> bool:
        """Codex compacts its history on this event, and gives up on a status."""
        return self.stream and isinstance(error, ContextError)

    def error_events(self, error: ApiError) -> str:
        events = "" if self._begun else self._opening_events()
        worded = openai_refusal(error).body["error"]
        failure = {"code": worded["code"] or "server_error", "message": worded["message"]}
        response = self._response | {"status": "failed", "error": failure, "output": self._output.items}
        return events + self._output.event("response.failed", response=response)

    def _opening_events(self) -> str:
        self._begun = True
        kinds = "response.created", "response.in_progress"
        return "".join(self._output.event(kind, response=self._response) for kind in kinds)

    def _finished(self, generation: Generation) -> Json:
        prompt = self._maker.prompt_tokens(generation)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.choices[0].reasoning_tokens},
            "total_tokens": prompt + generation.generated_tokens,
        }
        response = self._response | {"status": "completed", "output": self._output.items, "usage": usage}
        if self._is_cut:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response


ROUTES = [GenerationRoute("/v1/responses", "OpenAI", "Answer a conversation, as items.", ResponsesBody, Responses)]
