"""OpenAI's `/v1/chat/completions`."""

import itertools
import secrets
from functools import partial
from json.encoder import encode_basestring_ascii as json_string
from typing import Any, Literal

from pydantic import Field

from fp8_server.api.http.bodies import TokenCount
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.exchange import GenerationRoute
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.openai import FINISH_REASONS, OpenAiBody, OpenAiTranslation, logprob_of
from fp8_server.text import grammars
from fp8_server.text.conversation import Conversation, Message
from fp8_server.text.errors import ToolError
from fp8_server.text.events import CallDelta, Delta, Scored, joined_text
from fp8_server.text.jobs import Job
from fp8_server.text.schema import Items, Schema
from fp8_server.text.tools import NamedTool, Tool, Toolbox


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    value: Any = Field(None, description="TGI's spelling.")
    json_schema: dict[str, Any] | None = Field(None, description="OpenAI's spelling: {name, schema}.")

    def grammar(self) -> str:
        value = self.value if self.json_schema is None else self.json_schema
        if value is None and self.type == "json_object":
            value = {"type": "object"}
        return grammars.from_tgi(self.type, value)


class ChatBody(OpenAiBody):
    messages: Items[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "What is FP8?"}]])
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, lt=2**32)
    response_format: ResponseFormat = ResponseFormat(type="text", value=None, json_schema=None)
    tools: Items[Tool] = Field([], max_length=128)
    tool_choice: str | NamedTool = "auto"
    tool_prompt: str | None = Field(None, description="Introduces the tools, if the chat template does not.")


class Chat(OpenAiTranslation):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body, body.top_logprobs if body.logprobs else None)
        self._conversation = Conversation(body.messages, Toolbox(body.tools, body.tool_choice), body.tool_prompt)
        self._format = body.response_format
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        if self._conversation.toolbox.functions and self._format.type != "text":
            raise ToolError("`tools` and `response_format` cannot be used together")
        self._begun: set[int] = set()
        self.sequences = body.n
        self.characters = sum(len(message.text) for message in body.messages)

    async def jobs(self, generation: Generation) -> list[Job]:
        grammar = None if self._format.type == "text" else await self.service.grammar(self._format.grammar)
        make_jobs = [partial(self.job, repeat, grammar=grammar) for repeat in range(self.sequences)]
        return await self.service.chat_jobs(generation, self._conversation, make_jobs, self._max_tokens)

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        return self.envelope(generation, [self._choice(deltas) for deltas in outputs])

    def event(self, generation: Generation, delta: Delta) -> str:
        if delta.finish_reason or delta.token or delta.calls or delta.choice not in self._begun:
            return self.chunk(self._choice([delta]))
        return (
            f'{self.chunk_start}{{"index":{delta.choice},"delta":{{"content":{json_string(delta.text)}}},'
            '"logprobs":null,"finish_reason":null}]}\n\n'
        )

    def _choice(self, deltas: list[Delta]) -> dict[str, Any]:
        index = deltas[0].choice
        # Only a choice's first delta has the role: openai's stream helper would join them all into one.
        message: dict[str, Any] = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message["content"] = joined_text(deltas)
        if calls := [call for delta in deltas for call in delta.calls]:
            message |= {"content": message["content"] or None, "tool_calls": self._tool_calls(calls)}
        finish_reason = FINISH_REASONS[deltas[-1].finish_reason]
        logprobs = None
        if self.top_logprobs is not None:
            tokens = [delta.token for delta in deltas if delta.token and not delta.token.special]
            logprobs = {"content": [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in tokens]}
        key = "delta" if self.stream else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _tool_calls(self, calls: list[CallDelta]) -> list[dict[str, Any]]:
        entries = []
        for position, group in itertools.groupby(calls, key=lambda call: call.position):
            pieces = list(group)
            function = {"arguments": "".join(piece.arguments for piece in pieces)}
            entry: dict[str, Any] = {"index": position} if self.stream else {}
            if name := pieces[0].name:  # Clients join the strings of all deltas, so only the first has an id.
                entry |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                function = {"name": name} | function
            entries.append(entry | {"function": function})
        return entries


def _entry(token: Scored) -> dict[str, Any]:
    return {"token": token.text, "logprob": logprob_of(token), "bytes": list(token.text.encode())}


ROUTES = [
    GenerationRoute("/v1/chat/completions", "OpenAI", "Answer a conversation, by the chat template.", ChatBody, Chat)
]
