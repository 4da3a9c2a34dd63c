"""What `/v1/completions` and `/v1/chat/completions` have in common."""

import math
import secrets
import time
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fp8_server.api.http.bodies import MAX_TEMPERATURE, Penalty, RepetitionPenalty, StopText, TokenCount
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import ApiError, invalid
from fp8_server.api.http.exchange import Translation, event, to_json
from fp8_server.api.http.service import Service, check_at_most
from fp8_server.engine.messages import Sampling
from fp8_server.text.errors import quoted
from fp8_server.text.events import FinishReason, Scored
from fp8_server.text.jobs import Job
from fp8_server.text.schema import Items, Schema

FINISH_REASONS = {
    None: None,
    FinishReason.LENGTH: "length",
    FinishReason.EOS_TOKEN: "stop",
    FinishReason.STOP_SEQUENCE: "stop",
    FinishReason.TOOL_CALLS: "tool_calls",
}

_MIN_STOP_SEQUENCES = 16  # lm-eval sends more than TGI's default of four.
_MAX_BIASED_TOKENS = 1024
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for a token that cannot be chosen; clients compare these numbers.
_DONE = "data: [DONE]\n\n"


class StreamOptions(Schema):
    include_usage: bool = False


class OpenAiBody(Schema):
    model: str | None = Field(None, description="Any value is accepted.")
    max_tokens: TokenCount | None = Field(None, description="By default, the rest of the context.", examples=[20])
    temperature: float = Field(1.0, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**32, description="0 and -1 are off.")
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Items[StopText] | StopText = Field([])
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: dict[str, Any] = Field({}, max_length=_MAX_BIASED_TOKENS, description="Token id to -100..100.")
    n: int = Field(1, ge=1, le=128)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class OpenAiTranslation(Translation):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: OpenAiBody, top_logprobs: int | None) -> None:
        settings = service.settings
        self.service = service
        self.stream = body.stream
        self.top_logprobs = top_logprobs
        self._options = body
        self._stop = [body.stop] if isinstance(body.stop, str) else body.stop
        stop_limit = max(settings.max_stop_sequences, _MIN_STOP_SEQUENCES)
        check_at_most(len(self._stop), stop_limit, "the length of `stop`", "--max-stop-sequences")
        check_at_most(top_logprobs or 0, settings.max_top_n_tokens, "the number of logprobs", "--max-top-n-tokens")
        self._logit_bias = _parse_logit_bias(body.logit_bias)
        service.check_token_ids(list(self._logit_bias), "logit_bias")
        self._identity = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": settings.model_id,
            "system_fingerprint": f"fp8-server-{service.version}",
        }
        # Everything that comes before a chunk's one choice, written once.
        self.chunk_start = f'data: {to_json(self._identity)[:-1]},"object":"{self.chunk_object}","choices":['

    def job(self, repeat: int, prompt: list[int], max_tokens: int | None, grammar: str | None = None) -> Job:
        """The job for a prompt's choice number `repeat`."""
        body = self._options
        sampling = Sampling(
            repetition_penalty=body.repetition_penalty,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            logit_bias=self._logit_bias,
            grammar=grammar,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
        )
        return Job(
            prompt,
            self.service.token_budget(prompt, max_tokens, "max_tokens"),
            self.service.seeded(sampling, None if body.seed is None else body.seed + repeat),
            stop=self._stop,
            ignore_eos=body.ignore_eos,
            logprobs=self.top_logprobs,
        )

    def envelope(self, generation: Generation, choices: list[dict[str, Any]]) -> dict[str, Any]:
        prompt = generation.prompt_tokens
        generated = generation.generated_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        kind = self.chunk_object if self.stream else self.reply_object
        return self._identity | {"object": kind, "choices": choices, "usage": usage}

    def chunk(self, choice: dict[str, Any]) -> str:
        return f"{self.chunk_start}{to_json(choice)}]}}\n\n"

    def closing_events(self, generation: Generation) -> str:
        return event(self.envelope(generation, [])) + _DONE if self._options.stream_options.include_usage else _DONE

    def error_events(self, error: ApiError) -> str:
        return event({"error": {"message": error.message, "http_status_code": error.status}}) + _DONE


def logprob_of(token: Scored) -> float | None:
    return token.logprob if token.logprob is None or math.isfinite(token.logprob) else _IMPOSSIBLE


def _parse_logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise invalid(f"the keys of `logit_bias` must be token ids. Given: {quoted(key)}")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise invalid(f"the values of `logit_bias` must be numbers from -100 to 100. Given: {quoted(bias)}")
    return {int(key): float(bias) for key, bias in biases.items()}
