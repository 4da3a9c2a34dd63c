"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as json_string
from typing import Annotated, Any

from pydantic import Field

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.exchange import GenerationRoute, to_json
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.openai import OpenAiBody, OpenAiTranslation, logprob_entry
from fp8_server.text.events import Delta, Kind, Part, Scored, joined_parts, text_of
from fp8_server.text.fields.prompts import ChatFields
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.schema import LeftOut, TokenCount, refused
from fp8_server.text.tools import new_call_id

_TEXT_ONLY = "This model is served for its text only"


class ChatBody(OpenAiBody, ChatFields):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, lt=2**32)

    echo: LeftOut = None
    web_search_options: Annotated[Any, refused("Declare a search tool of your own in `tools`")] = None
    modalities: Annotated[Any, refused(_TEXT_ONLY, ["text"])] = None
    audio: Annotated[Any, refused(_TEXT_ONLY)] = None
    mm_processor_kwargs: Annotated[Any, refused(_TEXT_ONLY)] = None
    media_io_kwargs: Annotated[Any, refused(_TEXT_ONLY)] = None


class Chat(OpenAiTranslation):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        top_logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        super().__init__(service, body, top_logprobs, body.max_completion_tokens or body.max_tokens)
        self._conversation = body.conversation(service.settings.conventions, self.maker.prompt_room, body.answer())
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()  # That each choice has begun.
        self.sequences = body.n
        self.characters = sum(len(message.text) for message in body.messages)

    async def jobs(self, generation: Generation) -> list[Job]:
        return await self.maker.for_turn(generation, self._conversation, self.sequences)

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        choices = [self._choice(choice, deltas) for choice, deltas in zip(generation.choices, outputs, strict=True)]
        return self.envelope(generation, choices) | self.about_prompt(generation.choices[0])

    def event(self, generation: Generation, delta: Delta) -> str:
        choice = generation.choices[delta.choice]
        is_usual = not delta.finish_reason and delta.choice in self._begun
        if is_usual and (token := delta.token) and token.logprob is not None and not self.has_extras:
            return self._scored_event(choice, delta, token)
        if not is_usual or not self.has_plain_chunks:
            beside = None if self._begun else self.about_prompt(choice)
            return self.chunk(choice, self._choice(choice, [delta]), beside)
        mixed = delta.mixed
        if not mixed:
            if not delta.text and choice.job.shape:
                return ""  # Some clients take even an empty `content` for the end of the reasoning.
            fields = f'"content":{json_string(delta.text)}'
        elif len(mixed) > 1 or mixed[0].name:
            return self.chunk(choice, self._choice(choice, [delta]))
        elif mixed[0].kind is Kind.REASONING:
            text = json_string(mixed[0].text)
            fields = f'"reasoning":{text},"reasoning_content":{text}'
        else:
            function = f'"function":{{"arguments":{json_string(mixed[0].text)}}}'
            fields = f'"tool_calls":[{{"index":{self._calls[delta.choice] - 1},{function}}}]'
        return (
            f'{self.chunk_start}{{"index":{delta.choice},"delta":{{{fields}}},'
            '"logprobs":null,"finish_reason":null}]}\n\n'
        )

    def _scored_event(self, choice: Choice, delta: Delta, token: Scored) -> str:
        if delta.mixed:
            message = to_json(self._message(choice, joined_parts([delta])))
        else:
            message = f'{{"content":{json_string(delta.text)}}}'
        entry = "" if token.special else self.service.logprob_writer.entry(token)
        return (
            f'{self.chunk_start}{{"index":{delta.choice},"delta":{message},'
            f'"logprobs":{{"content":[{entry}]}},"finish_reason":null}}]}}\n\n'
        )

    def _choice(self, choice: Choice, deltas: Sequence[Delta]) -> dict[str, Any]:
        logprobs = None
        if self.top_logprobs is not None:
            tokens = [delta.token for delta in deltas if delta.token and not delta.token.special]
            logprobs = {"content": [logprob_entry(token, self.service.vocabulary, self.label) for token in tokens]}
        message = self._message(choice, joined_parts(deltas))
        key = "delta" if self.stream else "message"
        return {"index": choice.index, key: message, "logprobs": logprobs} | self.ending(choice, deltas)

    def _message(self, choice: Choice, parts: list[Part]) -> dict[str, Any]:
        # Only a choice's first delta has the role: openai's stream helper would join them all into one.
        message: dict[str, Any] = {} if choice.index in self._begun else {"role": "assistant"}
        self._begun.add(choice.index)
        message["content"] = text_of(parts, Kind.TEXT) or (None if parts else "")
        if reasoning := text_of(parts, Kind.REASONING):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [self._call(choice.index, part) for part in parts if part.kind is Kind.CALL]:
            message["tool_calls"] = calls
        return message

    def _call(self, choice: int, piece: Part) -> dict[str, Any]:
        entry: dict[str, Any] = {"function": {"arguments": piece.text}}
        if piece.name:  # Clients join the strings of all deltas, so only the first has an id.
            self._calls[choice] += 1
            entry = {"id": new_call_id(), "type": "function", "function": {"name": piece.name, "arguments": piece.text}}
        return {"index": self._calls[choice] - 1} | entry if self.stream else entry


ROUTES = [
    GenerationRoute("/v1/chat/completions", "OpenAI", "Answer a conversation, by the chat template.", ChatBody, Chat)
]
