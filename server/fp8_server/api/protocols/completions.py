"""OpenAI's `/v1/completions`."""

import dataclasses
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as json_string
from typing import Any, cast

from pydantic import Field

from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import invalid
from fp8_server.api.http.exchange import GenerationRoute
from fp8_server.api.http.service import Service, check_at_most
from fp8_server.api.protocols.openai import FINISH_REASONS, OpenAiBody, OpenAiTranslation, logprob_of
from fp8_server.text.events import Delta, Scored, joined_text
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.schema import Items


class CompletionBody(OpenAiBody):
    prompt: Items[int] | str | Items[str] | Items[Items[int]] = Field(
        union_mode="left_to_right", examples=["The capital of France is"]
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, lt=2**32)
    suffix: str | None = Field(None, description="Not supported.")


class Completion(OpenAiTranslation):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body, body.logprobs)
        if not body.prompt:
            raise invalid("`prompt` is empty")
        if body.suffix:
            raise invalid("`suffix` is not supported. Write the model's own fill-in-the-middle tokens in `prompt`.")
        if body.echo and body.stream and body.logprobs is not None:
            raise invalid("`echo` with `logprobs` cannot be streamed")
        single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        self._prompts = cast(list[str | list[int]], [body.prompt] if single else body.prompt)
        limit = service.settings.max_client_batch_size
        check_at_most(len(self._prompts), limit, "the number of prompts", "--max-client-batch-size")
        self._body = body
        self._plain = not body.echo and body.logprobs is None
        self._streamed_characters: dict[int, int] = {}
        self.sequences = len(self._prompts) * body.n
        self.characters = sum(len(prompt) for prompt in self._prompts if isinstance(prompt, str))

    async def jobs(self, generation: Generation) -> list[Job]:
        body = self._body
        jobs: list[Job] = []
        for prompt in self._prompts:
            if isinstance(prompt, str):
                prompt = await self.service.encode(prompt)
            else:
                self.service.check_token_ids(prompt, "prompt")
            jobs += (self.job(repeat, prompt, body.max_tokens) for repeat in range(body.n))
        return [dataclasses.replace(job, prompt_logprobs=body.logprobs) for job in jobs] if body.echo else jobs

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
        return self.chunk(self._choice(generation.choices[index], [delta], offset))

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
                "tokens": [token.text for token in tokens],
                "token_logprobs": [logprob_of(token) for token in tokens],
                "top_logprobs": [_top_by_text(token) for token in tokens],
                "text_offset": offsets,
            }
        return {
            "index": choice.index,
            "text": echo + joined_text(deltas),
            "logprobs": logprobs,
            "finish_reason": FINISH_REASONS[deltas[-1].finish_reason],
        }

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self._body.n]
        if isinstance(prompt, str):
            return prompt
        return self.service.vocabulary.tokenizer.decode(prompt, skip_special_tokens=False)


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


def _top_by_text(token: Scored) -> dict[str, float | None] | None:
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for rival in token.top:
        # Parts of characters can share a text. The likeliest stays, since scorers look for the maximum.
        top.setdefault(token.text if rival.id == token.id else rival.text, logprob_of(rival))
    return top


ROUTES = [GenerationRoute("/v1/completions", "OpenAI", "Continue or score a prompt.", CompletionBody, Completion)]
