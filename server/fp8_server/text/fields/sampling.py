"""How tokens are drawn, and when a reply ends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from fp8_loaders.files.settings import read_optional_json
from fp8_server.engine.messages import Sampling
from fp8_server.text.errors import InputError, quoted
from fp8_server.text.jobs import Job
from fp8_server.text.schema import (
    MAX_TEMPERATURE,
    Items,
    Penalty,
    RepetitionPenalty,
    Schema,
    StopText,
    TokenCount,
    describe,
)
from fp8_server.text.vocabulary import Vocabulary

_MAX_LISTED_TOKENS = 1024
_SMALLEST = 1e-5  # Smaller temperatures and probabilities act the same, until they vanish in float32.


class Distribution(Schema):
    """The fields that a checkpoint's generation_config.json can give defaults for."""

    temperature: float = Field(default=1.0, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**32, description="0 and -1 are off.")
    min_p: float = Field(default=0.0, ge=0, le=1)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


class SamplingDefaults(Distribution):
    max_new_tokens: TokenCount | None = None  # No reply is longer.


def read_defaults(folder: str | Path | None, overrides: Mapping[str, Any]) -> SamplingDefaults:
    """From a folder's generation_config.json. Its length limit is left aside: most are left over from a demo."""
    for name in overrides.keys() - SamplingDefaults.model_fields.keys():
        known = ", ".join(SamplingDefaults.model_fields)
        raise ValueError(f"--override-generation-config cannot set {quoted(name)}. It takes: {known}.")
    stored = read_optional_json(Path(folder) / "generation_config.json") if folder else {}
    try:
        return SamplingDefaults.model_validate(stored | {"max_new_tokens": None} | dict(overrides))
    except ValidationError as error:
        raise ValueError(
            f"A sampling default is wrong: {describe(error)}. "
            "Correct generation_config.json, or set it with --override-generation-config."
        ) from None


class SamplingFields(Distribution):
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[Any, Any] = Field(default={}, max_length=_MAX_LISTED_TOKENS, description="Token id to -100..100.")
    allowed_token_ids: Annotated[Items[int], Field(min_length=1)] | None = None
    bad_words: Items[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=256)
    stop: Items[StopText] | StopText = Field(default=[])
    stop_token_ids: Items[int] = Field(default=[], max_length=_MAX_LISTED_TOKENS)
    min_tokens: int = Field(default=0, ge=0, lt=2**32)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="A lower one runs first.")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def blank_job(self, defaults: Distribution, vocabulary: Vocabulary, vocab_size: int, raw_logprobs: bool) -> Job:
        """A job that still needs its prompt, its length and its seed."""
        biases = _read_biases(self.logit_bias)
        check_token_ids(list(biases), vocab_size, "logit_bias")
        check_token_ids(self.stop_token_ids, vocab_size, "stop_token_ids")
        check_token_ids(self.allowed_token_ids or (), vocab_size, "allowed_token_ids")
        bad_words = sorted({run for word in self.bad_words for run in vocabulary.spellings(word)})
        allowed = None if self.allowed_token_ids is None else set(self.allowed_token_ids)
        if allowed and not allowed - {run[0] for run in bad_words if len(run) == 1}:
            raise InputError("`bad_words` rules out all of `allowed_token_ids`")
        given = self.model_fields_set
        sampling = Sampling(
            **{name: getattr(self if name in given else defaults, name) for name in Distribution.model_fields},
            logit_bias=biases,
            allowed_token_ids=None if allowed is None else tuple(allowed),
            bad_words=tuple(run for run in bad_words if max(run) < vocab_size),
            raw_logprobs=raw_logprobs,
        )
        return Job(
            [],
            0,
            sampling,
            ignore_eos=self.ignore_eos,
            prompt_logprobs=self.prompt_logprobs,
            min_tokens=self.min_tokens,
            stop_token_ids=tuple(self.stop_token_ids),
            cache_salt=self.cache_salt,
            priority=self.priority,
            stop=self.stops,
            show_stop=self.include_stop_str_in_output,
            show_special_tokens=not self.skip_special_tokens,
        )

    def check_length(self, max_tokens: int | None, field: str) -> None:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InputError(f"`min_tokens` must be <= `{field}`. Given: {self.min_tokens} and {max_tokens}")


def seeded(sampling: Sampling, seed: int, vocab_size: int) -> Sampling:
    """Give a choice its seed, and bring extreme settings into the range that the sampler computes in."""
    return replace(
        sampling,
        seed=seed % 2**64,
        temperature=sampling.temperature and max(sampling.temperature, _SMALLEST),
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        top_p=max(sampling.top_p, _SMALLEST),
        typical_p=max(sampling.typical_p, _SMALLEST),
    )


def check_token_ids(token_ids: Sequence[int], vocab_size: int, field: str) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InputError(f"`{field}` holds token id {str(token_id)[:30]}, but ids go from 0 to {vocab_size - 1}")


def _read_biases(biases: dict[Any, Any]) -> dict[int, float]:
    for key, bias in biases.items():
        digits = str(key)
        if not (digits.isascii() and digits.isdigit() and len(digits) <= 10):
            raise InputError(f"the keys of `logit_bias` must be token ids. Given: {quoted(key)}")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise InputError(f"the values of `logit_bias` must be numbers from -100 to 100. Given: {quoted(bias)}")
    return {int(key): float(bias) for key, bias in biases.items()}
