"""`/v1/chat/completions`."""

import dataclasses
import json
import secrets
from json.encoder import encode_basestring_ascii as json_string
from typing import Any, Literal

import pydantic_core
from pydantic import Field

from fp8_server.api import grammars
from fp8_server.api.bodies import Body, Items, TokenCount
from fp8_server.api.dispatcher import Generation
from fp8_server.api.errors import invalid, tool_error
from fp8_server.api.jobs import Job, Piece, Scored
from fp8_server.api.openai import FINISH_REASONS, OpenAiBody, OpenAiTranslation, logprob_of
from fp8_server.api.service import Service
from fp8_server.api.tools import Arguments, Function, FunctionName, NamedTool, Tool, Toolbox, opening


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(FunctionName):
    arguments: str | dict[str, Any] = "{}"

    def parsed(self) -> dict[str, Any]:
        """Templates expect an object where the API has JSON text. A call that was cut short stays text."""
        try:
            arguments = pydantic_core.from_json(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except ValueError:
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class ToolCall(Body):
    id: str | int = ""
    function: CalledFunction


class Message(Body):
    role: str
    content: str | Items[TextPart] = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)

    def for_template(self, knows_tool_calls: bool) -> dict[str, Any]:
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message |= {"role": "system" if self.role == "developer" else self.role, "content": self.text}
        calls = [{"id": call.id, "type": "function", "function": call.function.parsed()} for call in self.tool_calls]
        if calls:
            message["tool_calls"] = calls
            if not knows_tool_calls:
                message["content"] += "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
        return message


class ResponseFormat(Body):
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


class _Call:
    """A choice that is a tool call."""

    def __init__(self, function: Function) -> None:
        self._introduction: dict[str, Any] = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._name = {"name": function.name}
        self._arguments = Arguments()

    def advance(self, text: str) -> dict[str, Any]:
        # Clients join the strings of all deltas, so only the first may carry the id and the name.
        call = self._introduction | {"function": self._name | {"arguments": self._arguments.push(text)}}
        self._introduction, self._name = {}, {}
        return call


class Chat(OpenAiTranslation):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body, body.top_logprobs if body.logprobs else None)
        self._body = body
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        self._toolbox = Toolbox(body.tools, body.tool_choice)
        if self._toolbox.functions and body.response_format.type != "text":
            raise tool_error("`tools` and `response_format` cannot be used together")
        self._calls: dict[int, _Call] = {}
        self._begun: set[int] = set()
        self.sequences = body.n
        self.characters = sum(len(message.text) for message in body.messages)

    async def jobs(self, generation: Generation) -> list[Job]:
        if self._toolbox.functions:
            return await self._tool_jobs(generation)
        prompt, wanted = await self._prompt(with_tools=False), self._body.response_format
        grammar = None if wanted.type == "text" else await self.service.grammar(wanted.grammar)
        return [self.job(prompt, repeat, self._max_tokens, grammar) for repeat in range(self.sequences)]

    async def _prompt(self, with_tools: bool) -> list[int]:
        return await self.service.in_worker(lambda: self.service.vocabulary.encode(self._render(with_tools), False))

    def _render(self, with_tools: bool) -> str:
        template = self.service.templates.get(for_tools=with_tools)
        messages = [message.for_template(template.knows_tool_calls) for message in self._body.messages]
        if not with_tools:
            return template.render(messages)
        if template.knows_tools:
            return template.render(messages, self._toolbox.descriptions())
        asker = next((message for message in reversed(messages) if message["role"] != "assistant"), messages[-1])
        asker["content"] += self._toolbox.instruction(self._body.tool_prompt)
        return template.render(messages)

    async def _tool_jobs(self, generation: Generation) -> list[Job]:
        service = self.service
        # All are checked now, so that a bad schema is refused whichever tool the model would pick.
        schemas = {each.name: await service.grammar(each.arguments_grammar) for each in self._toolbox.functions}
        prompt = await self._prompt(with_tools=True)
        service.token_budget(prompt, self._max_tokens, "max_tokens")
        picks = await self._pick_functions(generation, prompt)
        plain_prompt = await self._prompt(with_tools=False) if None in picks else []
        prompts: dict[str, list[int]] = {}
        jobs = []
        for index, function in enumerate(picks):
            if function is None:
                jobs.append(self.job(plain_prompt, index, self._max_tokens))
                continue
            if function.name not in prompts:
                prompts[function.name] = prompt + await service.encode(opening(function.name), add_special_tokens=False)
            job = self.job(prompts[function.name], index, None, schemas[function.name])
            budget = min(job.max_new_tokens, self._max_tokens or job.max_new_tokens)
            jobs.append(dataclasses.replace(job, max_new_tokens=budget, stop=()))  # A stop would cut the JSON.
            self._calls[index] = _Call(function)
        return jobs

    async def _pick_functions(self, generation: Generation, prompt: list[int]) -> list[Function | None]:
        openings = self._toolbox.openings()
        if len(openings) == 1:
            return [*openings.values()] * self.sequences
        grammar = await self.service.grammar(grammars.one_of, openings)
        jobs = [self.job(prompt, repeat, None, grammar) for repeat in range(self.sequences)]
        self.service.dispatcher.start(generation, [dataclasses.replace(job, stop=(), logprobs=None) for job in jobs])
        texts = ["".join(piece.text for piece in pieces) for pieces in await generation.take_all()]
        if not all(text in openings for text in texts):
            raise invalid("the prompt leaves no room for a tool call. Shorten it, or raise --max-total-tokens.")
        return [openings[text] for text in texts]

    def reply(self, generation: Generation, outputs: list[list[Piece]]) -> Any:
        return self.envelope(generation, [self._choice(pieces) for pieces in outputs])

    def event(self, generation: Generation, piece: Piece) -> str:
        index, text, finish_reason, token = piece
        if finish_reason or token or self._calls or index not in self._begun:
            return self.chunk(self._choice([piece]))
        return (
            f'{self.chunk_start}{{"index":{index},"delta":{{"content":{json_string(text)}}},'
            '"logprobs":null,"finish_reason":null}]}\n\n'
        )

    def _choice(self, pieces: list[Piece]) -> dict[str, Any]:
        index, text = pieces[0].choice, "".join(piece.text for piece in pieces)
        # Only a choice's first delta has the role: openai's stream helper would join them all into one.
        message: dict[str, Any] = {"content": text} if index in self._begun else {"role": "assistant", "content": text}
        self._begun.add(index)
        finish_reason = FINISH_REASONS[pieces[-1].finish_reason]
        if call := self._calls.get(index):
            message |= {"content": None, "tool_calls": [call.advance(text) | ({"index": 0} if self.stream else {})]}
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        logprobs = None
        if self.top_logprobs is not None:
            tokens = [piece.token for piece in pieces if piece.token and not piece.token.special]
            logprobs = {"content": [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in tokens]}
        key = "delta" if self.stream else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": finish_reason}


def _entry(token: Scored) -> dict[str, Any]:
    return {"token": token.text, "logprob": logprob_of(token), "bytes": list(token.text.encode())}
