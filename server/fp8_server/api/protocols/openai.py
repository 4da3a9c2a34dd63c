"""What OpenAI's routes have in common."""

import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError, ContextError, Refusal, invalid
from fp8_server.api.http.exchange import Translation, event, to_json
from fp8_server.api.http.logprobs import IMPOSSIBLE
from fp8_server.api.http.service import Service
from fp8_server.api.protocols.jobs import JobMaker
from fp8_server.api.protocols.tgi import Adapter
from fp8_server.conventions import Conventions
from fp8_server.text.events import Delta, FinishReason, Scored
from fp8_server.text.fields.answers import AnswerFields
from fp8_server.text.fields.sampling import SamplingFields
from fp8_server.text.jobs import Choice
from fp8_server.text.schema import LeftOut, Schema, TokenCount, refused
from fp8_server.text.vocabulary import Vocabulary

# These are for OpenAI's own bookkeeping, or are hints to its caches.
BOOKKEEPING = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)

_FINISH_REASONS = {
    None: None,
    FinishReason.LENGTH: "length",
    FinishReason.EOS_TOKEN: "stop",
    FinishReason.STOP_TOKEN: "stop",
    FinishReason.STOP_SEQUENCE: "stop",
    FinishReason.TOOL_CALLS: "tool_calls",
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 424: "server_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_DONE = "data: [DONE]\n\n"


def openai_refusal(error: ApiError) -> Refusal:
    status = 400 if error.status == 422 else error.status
    message = error.cause
    code = _ERROR_CODES.get(status)
    if isinstance(error, ContextError):
        message = f"This model's maximum context length is {error.limit} tokens, so {message}"
        code = "context_length_exceeded"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    field = re.match(r"(?:Tool error: )?`([\w.]+)`", message)
    return Refusal(status, {"error": {"message": message, "type": kind, "param": field and field[1], "code": code}})


class ConventionalBody(Body):
    """Of a route that both TGI and vLLM have."""

    @classmethod
    def refusal(cls, error: ApiError, conventions: Conventions) -> Refusal:
        return openai_refusal(error) if conventions.openai_errors else super().refusal(error, conventions)


class OpenAiErrorsBody(Body):
    """Of a route that TGI does not have."""

    @classmethod
    def refusal(cls, error: ApiError, conventions: Conventions) -> Refusal:
        return openai_refusal(error)


class StreamOptions(Schema):
    without_effect = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiBody(ConventionalBody, SamplingFields, AnswerFields):
    without_effect = (*BOOKKEEPING, "spaces_between_special_tokens", "prediction")

    model: str | None = Field(None, description="An adapter, or the model. Without adapters, any value is accepted.")
    max_tokens: TokenCount | None = Field(None, description="By default, the rest of the context.", examples=[20])
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    request_id: str | None = Field(None, max_length=128)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    adapter_id: Adapter = None
    best_of: TokenCount | None = Field(None, description="Only 1, or the value of `n`.")
    use_beam_search: Annotated[Any, refused("Sample `n` choices instead")] = None
    length_penalty: Annotated[Any, refused("It belongs to beam search", 1)] = None
    prompt_embeds: Annotated[Any, refused("Send text or token ids")] = None
    logits_processors: Annotated[Any, refused("Use `logit_bias`, `bad_words` or `structured_outputs`")] = None
    logprob_token_ids: LeftOut = None
    kv_transfer_params: LeftOut = None
    ec_transfer_params: LeftOut = None
    repetition_detection: LeftOut = None
    vllm_xargs: LeftOut = None


class OpenAiTranslation(Translation):
    """Of `/v1/completions` or `/v1/chat/completions`."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: OpenAiBody, top_logprobs: int | None, max_tokens: int | None) -> None:
        settings = service.settings
        if body.best_of not in (None, 1, body.n):
            raise invalid("`best_of` other than `n` is not supported. Ask for `logprobs`, and keep the best choice.")
        if body.stream and body.prompt_logprobs is not None:
            raise invalid("`prompt_logprobs` cannot be streamed")
        self.service = service
        self.stream = body.stream
        self.top_logprobs = top_logprobs
        raw_logprobs = settings.conventions.raw_logprobs
        self.maker = JobMaker(service, body, max_tokens, top_logprobs, raw_logprobs=raw_logprobs, must_fit=True)
        self._options = body
        self._counts_in_chunks = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self.has_extras = body.return_token_ids or body.return_tokens_as_token_ids or self._counts_in_chunks
        self.has_plain_chunks = top_logprobs is None and not body.return_token_ids and not self._counts_in_chunks
        self._identity = {
            "id": f"{self.id_prefix}-{body.request_id or secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.model_name,
            "system_fingerprint": f"fp8-server-{service.version}",
        }
        self.chunk_start = self._start_of_chunks()

    def _start_of_chunks(self) -> str:
        """Everything that comes before a chunk's one choice, written once."""
        return f'data: {to_json(self._identity)[:-1]},"object":"{self.chunk_object}","choices":['

    def name_weights(self, versions: str) -> None:
        self._identity["system_fingerprint"] = f"fp8-server-{self.service.version}-weights-{versions}"
        self.chunk_start = self._start_of_chunks()

    def envelope(self, generation: Generation, choices: list[dict[str, Any]]) -> dict[str, Any]:
        usage: dict[str, Any] = _usage(self.maker.prompt_tokens(generation), generation.generated_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": generation.cached_tokens}
        if self.service.settings.conventions.splits_reasoning or _reasoning_tokens(generation):
            usage["completion_tokens_details"] = {"reasoning_tokens": _reasoning_tokens(generation)}
        kind = self.chunk_object if self.stream else self.reply_object
        return self._identity | {"object": kind, "choices": choices, "usage": usage}

    def chunk(self, choice: Choice, entry: dict[str, Any], beside: dict[str, Any] | None = None) -> str:
        if self._counts_in_chunks:
            beside = (beside or {}) | {"usage": _usage(len(choice.job.prompt), choice.generated)}
        rest = f",{to_json(beside)[1:]}" if beside else "}"
        return f"{self.chunk_start}{to_json(entry)}]{rest}\n\n"

    def ending(self, choice: Choice, deltas: Sequence[Delta]) -> dict[str, Any]:
        """The fields of a choice that follow its text and its logprobs."""
        reason = deltas[-1].finish_reason
        fields: dict[str, Any] = {"finish_reason": _FINISH_REASONS[reason]}
        if reason and choice.stopped_by is not None:
            fields["stop_reason"] = choice.stopped_by
        if self._options.return_token_ids:
            fields["token_ids"] = [delta.token_id for delta in deltas]
        return fields

    def about_prompt(self, choice: Choice) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_token_ids": choice.job.prompt} if self._options.return_token_ids else {}
        if (count := self._options.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [None, *(_ranked(token, count) for token in choice.scored_prompt()[1:])]
        return fields

    def label(self, token: Scored) -> str:
        return f"token_id:{token.id}" if self._options.return_tokens_as_token_ids else token.text

    def closing_events(self, generation: Generation) -> str:
        return event(self.envelope(generation, [])) + _DONE if self._options.stream_options.include_usage else _DONE

    def error_events(self, error: ApiError) -> str:
        if self.service.settings.conventions.openai_errors:
            return event(openai_refusal(error).body) + _DONE
        return event({"error": {"message": error.message, "http_status_code": error.status}}) + _DONE


def logprob_of(token: Scored) -> float | None:
    return token.logprob if token.logprob is None or math.isfinite(token.logprob) else IMPOSSIBLE


def logprob_entry(token: Scored, vocabulary: Vocabulary, label: Callable[[Scored], str]) -> dict[str, Any]:
    """A generated token and its rivals, as chats list them."""
    chosen, *rivals = (
        {"token": label(each), "logprob": logprob_of(each), "bytes": list(vocabulary.bytes_of(each.id))}
        for each in (token, *token.top)
    )
    return chosen | {"top_logprobs": rivals}


def _ranked(token: Scored, count: int) -> dict[int, dict[str, Any]]:
    rivals = [rival._replace(rank=rank) for rank, rival in enumerate(token.top[:count], 1) if rival.id != token.id]
    return {
        each.id: {"logprob": logprob_of(each), "rank": each.rank, "decoded_token": each.text}
        for each in (token, *rivals)
    }


def _usage(prompt: int, generated: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def _reasoning_tokens(generation: Generation) -> int:
    return sum(choice.reasoning_tokens for choice in generation.choices)
