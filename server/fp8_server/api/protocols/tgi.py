"""TGI's own routes: `/`, `/generate` and `/generate_stream`."""

import math
import statistics
from functools import partial
from json.encoder import encode_basestring_ascii as json_string
from typing import Annotated, Any, Literal

from pydantic import Field

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.dispatcher import Generation
from fp8_server.api.http.errors import invalid
from fp8_server.api.http.exchange import GenerationRoute, Route, Translation, to_json
from fp8_server.api.http.service import Service, check_at_most
from fp8_server.engine.messages import Sampling
from fp8_server.text import grammars
from fp8_server.text.events import Delta, Scored, joined_text
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.schema import (
    MAX_TEMPERATURE,
    Items,
    Penalty,
    RepetitionPenalty,
    Schema,
    StopText,
    TokenCount,
)

Probability = Annotated[float, Field(gt=0, lt=1)]
Adapter = Annotated[str | None, Field(description="The name of a LoRA adapter, as /v1/models lists it.")]


class Grammar(Schema):
    type: Literal["regex", "json", "json_object", "json_schema"]
    value: Any


class Parameters(Schema):
    max_new_tokens: TokenCount | None = Field(default=None, description="By default, the rest of the context.")
    do_sample: bool = False
    temperature: float = Field(default=1.0, gt=0, le=MAX_TEMPERATURE)
    top_k: TokenCount | None = None
    top_p: Probability | None = None
    typical_p: Probability | None = None
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: Items[StopText] = Field(default=[])
    truncate: TokenCount | None = Field(default=None, description="Keep only this many of the prompt's last tokens.")
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(default=0, ge=0, lt=2**32)
    best_of: TokenCount = 1
    grammar: Grammar | None = None
    watermark: bool = Field(default=False, description="Accepted, without effect.")
    adapter_id: Adapter = None

    @property
    def samples(self) -> bool:
        return self.do_sample or self.temperature != 1 or any((self.top_k, self.top_p, self.typical_p))


class GenerateBody(Body):
    without_effect = ("stream",)  # The route decides.
    adapter_is_optional = True

    inputs: str = Field(min_length=1, examples=["The capital of France is"])
    parameters: Parameters = Field(
        default_factory=lambda: Parameters(do_sample=True), examples=[{"max_new_tokens": 20}]
    )

    @property
    def adapter_id(self) -> str | None:
        return self.parameters.adapter_id


class RootBody(GenerateBody):
    stream: bool = False


class Generate(Translation):
    def __init__(self, service: Service, body: GenerateBody, stream: bool = False) -> None:
        self._service = service
        self._inputs = body.inputs
        self._parameters = parameters = body.parameters
        self._at_root = isinstance(body, RootBody)
        self.stream = body.stream if isinstance(body, RootBody) else stream
        self.sequences = parameters.best_of
        self.characters = len(body.inputs)
        self._details = parameters.details or parameters.decoder_input_details
        full_text = parameters.return_full_text
        if full_text is None:
            full_text = self._at_root and service.info.pipeline_tag in (None, "text-generation")
        self._prefix = body.inputs if full_text else ""
        self._streamed: list[str] = []
        self._check()

    def _check(self) -> None:
        parameters = self._parameters
        settings = self._service.settings
        check_at_most(parameters.best_of, settings.max_best_of, "`best_of`", "--max-best-of")
        check_at_most(parameters.top_n_tokens, settings.max_top_n_tokens, "`top_n_tokens`", "--max-top-n-tokens")
        check_at_most(len(parameters.stop), settings.max_stop_sequences, "the length of `stop`", "--max-stop-sequences")
        input_limit = self._service.input_flag or "longest prompt"
        check_at_most(parameters.truncate or 0, self._service.max_input_tokens, "`truncate`", input_limit)
        if parameters.best_of > 1:
            if not parameters.samples:
                raise invalid("`best_of` > 1 needs sampling. Set `do_sample`.")
            if parameters.seed is not None:
                raise invalid("`best_of` > 1 gives each sequence its own seed. Leave `seed` out.")
            if self.stream:
                raise invalid("`best_of` > 1 cannot be streamed")
        if parameters.decoder_input_details and self.stream:
            raise invalid("`decoder_input_details` cannot be streamed")
        if parameters.watermark:
            self._service.warn_once("A request set `watermark`, which has no effect here.")

    async def jobs(self, generation: Generation) -> list[Job]:
        service = self._service
        parameters = self._parameters
        prompt = await service.encode(self._inputs)
        if parameters.truncate:
            prompt = prompt[-parameters.truncate :]
        budget = service.token_budget(prompt, parameters.max_new_tokens, "max_new_tokens")
        grammar = parameters.grammar
        sampling = Sampling(
            repetition_penalty=parameters.repetition_penalty,
            share_penalty=parameters.frequency_penalty,
            grammar=await service.grammar(grammars.from_tgi, grammar.type, grammar.value) if grammar else None,
            temperature=parameters.temperature if parameters.samples else 0.0,
            top_k=parameters.top_k or 0,
            top_p=parameters.top_p or 1.0,
            typical_p=parameters.typical_p or 1.0,
        )
        scored = self.stream or self._details or parameters.best_of > 1
        return [
            Job(
                prompt,
                budget,
                service.seeded(sampling, parameters.seed),
                stop=parameters.stop,
                keep_stop_text=True,
                logprobs=parameters.top_n_tokens if scored else None,
                prompt_logprobs=0 if parameters.decoder_input_details and service.settings.prefill_logprobs else None,
            )
            for _ in range(parameters.best_of)
        ]

    def reply(self, generation: Generation, outputs: list[list[Delta]]) -> Any:
        candidates = list(zip(generation.choices, outputs, strict=True))
        if len(candidates) > 1:
            candidates.sort(key=lambda candidate: _mean_logprob(candidate[1]), reverse=True)
        (choice, deltas), *losers = candidates
        reply: dict[str, Any] = {"generated_text": self._prefix + joined_text(deltas)}
        if self._details:
            reply["details"] = self._details_of(choice, deltas)
            if losers:
                reply["details"]["best_of_sequences"] = [
                    {"generated_text": self._prefix + joined_text(deltas), **self._details_of(choice, deltas)}
                    for choice, deltas in losers
                ]
        return [reply] if self._at_root else reply

    def event(self, generation: Generation, delta: Delta) -> str:
        token = delta.token
        assert token is not None
        self._streamed.append(delta.text)
        top = f',"top_tokens":{to_json(_top_tokens(token))}' if self._parameters.top_n_tokens else ""
        text = details = "null"
        if delta.finish_reason:
            text = json_string(self._prefix + "".join(self._streamed))
            if self._details:
                choice = generation.choices[0]
                details = to_json(_ending(choice, delta) | {"input_length": len(choice.job.prompt)})
        logprob = _finite(token.logprob)
        return (
            f'data: {{"index":{len(self._streamed)},"token":{{"id":{token.id},"text":{json_string(token.text)},'
            f'"logprob":{"null" if logprob is None else logprob},"special":{"true" if token.special else "false"}}}'
            f'{top},"generated_text":{text},"details":{details}}}\n\n'
        )

    def _details_of(self, choice: Choice, deltas: list[Delta]) -> dict[str, Any]:
        prompt = choice.scored_prompt() if choice.job.prompt_logprobs is not None else []
        tokens = [delta.token for delta in deltas if delta.token]
        details = _ending(choice, deltas[-1]) | {
            "prefill": [{"id": token.id, "text": token.text, "logprob": _finite(token.logprob)} for token in prompt],
            "tokens": [_token(token) for token in tokens],
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = [_top_tokens(token) for token in tokens]
        return details


def _ending(choice: Choice, last: Delta) -> dict[str, Any]:
    sampling = choice.job.sampling
    seed = sampling.seed if sampling.temperature else None
    return {"finish_reason": last.finish_reason, "generated_tokens": choice.generated, "seed": seed}


def _token(token: Scored) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": _finite(token.logprob), "special": token.special}


def _top_tokens(token: Scored) -> list[dict[str, Any]]:
    """Tokens that top-k, top-p or a grammar ruled out are no alternatives."""
    return [_token(rival) for rival in token.top if _finite(rival.logprob) is not None]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _mean_logprob(deltas: list[Delta]) -> float:
    return statistics.fmean(delta.token.logprob or 0.0 for delta in deltas if delta.token)


_stream = partial(Generate, stream=True)
ROUTES: list[Route] = [
    GenerationRoute("/", "TGI", "As `/generate` in a list of one, or `/generate_stream`.", RootBody, Generate),
    GenerationRoute("/generate", "TGI", "Continue a text, as `{generated_text, details?}`.", GenerateBody, Generate),
    GenerationRoute("/generate_stream", "TGI", "Continue a text, with an event per token.", GenerateBody, _stream),
]
