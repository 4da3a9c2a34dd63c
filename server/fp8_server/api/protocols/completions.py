"""OpenAI's `/v1/completions`."""

import dataclasses
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as json_string
from typing import Annotated, Any, cast

from pydantic import Field

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import invalid
from fp8_server.api.http.exchange import GenerationRoute
from fp8_server.api.http.service import Service, check_at_most
from fp8_server.api.protocols.openai import OpenAiBody, OpenAiTranslation, logprob_of
from fp8_server.text.events import Delta, Scored, joined_text
from fp8_server.text.fields.prompts import PromptFields
from fp8_server.text.fields.sampling import check_token_ids
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.schema import Items, refused


class CompletionBody(OpenAiBody, PromptFields):
    prompt: Items[int] | str | Items[str] | Items[Items[int]] = Field(
        union_mode="left_to_right", examples=["The capital of France is"]
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, lt=2**32)
    suffix: Annotated[Any, refused("Write the model's own fill-in-the-middle tokens in `prompt`")] = None


class Completion(OpenAiTranslation):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body, body.logprobs, body.max_tokens)
        if not body.prompt:
            raise invalid("`prompt` is empty")
        if body.echo and body.stream and body.logprobs is not None:
            raise invalid("`echo` with `logprobs` cannot be streamed")
        single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        self._prompts = cast(list[str | list[int]], [body.prompt] if single else body.prompt)
        limit = service.settings.max_client_batch_size
        check_at_most(len(self._prompts), limit, "the number of prompts", "--max-client-batch-size")
        self._body = body
        self._plain = self.has_plain_chunks and not body.echo
        self._streamed_characters: dict[int, int] = {}
        self.sequences = len(self._prompts) * body.n
        self.characters = sum(len(prompt) for prompt in self._prompts if isinstance(prompt, str))

    async def jobs(self, generation: Generation) -> list[Job]:
        body = self._body
        prompts = [await self._token_ids(prompt) for prompt in self._prompts]
        jobs = await self.maker.for_prompts(prompts, body.n, body.answer())
        if body.echo and body.logprobs is not None:
            alternatives = max(body.logprobs, body.prompt_logprobs or 0)
            return [dataclasses.replace(job, prompt_logprobs=alternatives) for job in jobs]
        return jobs

    async def _token_ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            prompt = await self.service.encode(prompt, self._body.add_special_tokens)
        else:
            check_token_ids(prompt, self.service.info.vocab_size, "prompt")
        kept = self._body.kept_tokens(self.maker.prompt_room)
        return prompt[-kept:] if kept else prompt

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        pairs = zip(generation.choices, outputs, strict=True)
        return self.envelope(generation, [self._choice(choice, deltas, offset=None) for choice, deltas in pairs])

    def event(self, generation: Generation, delta: Delta) -> str:
        index = delta.choice
        if self._plain and not delta.finish_reason:
            return (
                f'{self.chunk_start}{{"index":{index},"text":{json_string(delta.text)},'
                '"logprobs":null,"finish_reason":null}]}\n\n'
            )
        offset = self._streamed_characters.get(index)
        self._streamed_characters[index] = (offset or 0) + _width(delta.token)
        choice = generation.choices[index]
        return self.chunk(choice, self._choice(choice, [delta], offset))

    def _choice(self, choice: Choice, deltas: list[Delta], offset: int | None) -> dict[str, Any]:
        """A choice, or a part of one that follows `offset` characters. None is the very start, where an echo goes."""
        echo = self._prompt_text(choice) if self._body.echo and offset is None else ""
        logprobs = None
        if self.top_logprobs is not None:
            tokens = choice.scored_prompt() if self._body.echo else []
            offsets = _offsets_in(echo, tokens)
            position = offset or len(echo)
            for token in (delta.token for delta in deltas if delta.token):
                tokens.append(token)
                offsets.append(position)
                position += _width(token)
            logprobs = {
                "tokens": [self.label(token) for token in tokens],
                "token_logprobs": [logprob_of(token) for token in tokens],
                "top_logprobs": [self._top_by_text(token) for token in tokens],
                "text_offset": offsets,
            }
        entry = {"index": choice.index, "text": echo + joined_text(deltas), "logprobs": logprobs}
        return entry | self.ending(choice, deltas) | (self.about_prompt(choice) if offset is None else {})

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self._body.n]
        if isinstance(prompt, str) and self._body.truncate_prompt_tokens is None:
            return prompt
        return self.service.vocabulary.decode(choice.job.prompt)

    def _top_by_text(self, token: Scored) -> dict[str, float | None] | None:
        if token.logprob is None:
            return None
        top: dict[str, float | None] = {}
        for rival in token.top[: self.top_logprobs]:
            # Parts of characters can share a text. The likeliest stays, since scorers look for the maximum.
            top.setdefault(self.label(token if rival.id == token.id else rival), logprob_of(rival))
        return top


def _width(token: Scored | None) -> int:
    return len(token.text) if token and not token.special else 0


def _offsets_in(text: str, tokens: Sequence[Scored]) -> list[int]:
    offsets = []
    position = 0
    for token in tokens:
        offsets.append(position)
        # A special token that the tokenizer added is not in the text.
        if not token.special or text.startswith(token.text, position):
            position = min(position + len(token.text), len(text))
    return offsets


ROUTES = [GenerationRoute("/v1/completions", "OpenAI", "Continue or score a prompt.", CompletionBody, Completion)]
