"""The settings of one of `LLM`'s prompts: a request's fields as keyword arguments, and the job that they make."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from fp8_server.engine.options import EngineInfo
from fp8_server.text.errors import InputError, quoted
from fp8_server.text.fields.answers import Answer, AnswerFields, json_answer
from fp8_server.text.fields.prompts import ChatFields, PromptFields
from fp8_server.text.fields.sampling import Distribution, SamplingFields, seeded
from fp8_server.text.jobs import Job
from fp8_server.text.schema import describe, known_fields
from fp8_server.text.vocabulary import Vocabulary


def _as_schema(schema: Any) -> Any:
    return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema


class _Settings(SamplingFields, AnswerFields):
    max_new_tokens: int | None = None  # The engine checks it.
    # These have wider ranges than in a request.
    temperature: float = Field(default=0.0, allow_inf_nan=True)
    top_k: int = 0
    top_p: float = Field(default=1.0, allow_inf_nan=True)
    repetition_penalty: float = Field(default=1.0, allow_inf_nan=True)
    seed: int | None = None
    logprobs: int | None = Field(default=None, ge=0)
    json_schema: Annotated[dict[str, Any] | str | None, BeforeValidator(_as_schema)] = Field(None, alias="schema")

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - known_fields(cls):
            cure = "Use max_new_tokens." if name == "max_tokens" else "The library's page in the docs lists them."
            raise TypeError(f"There is no setting {quoted(name)}. {cure}")
        try:
            settings = cls.model_validate(dict(given), strict=False)
        except ValidationError as error:
            raise InputError(describe(error)) from None
        settings._check_ranges()
        return settings

    def _check_ranges(self) -> None:
        for name, valid, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 (off) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("seed", self.seed is None or 0 <= self.seed < 2**64, "None, or an unsigned 64-bit number"),
        ):
            if not valid:
                raise InputError(f"{name} is {getattr(self, name)}. It must be {wanted}.")
        if self.min_tokens:
            self.check_length(self.max_new_tokens, "max_new_tokens")

    def answer(self) -> Answer | None:
        if self.json_schema is None:
            return super().answer()
        if super().answer():
            raise InputError("`schema` cannot be used together with another form of answer. Keep one.")
        return json_answer(self.json_schema)

    def prompt_room(self, info: EngineInfo) -> int:
        return info.max_total_tokens - (self.max_new_tokens or 1)

    def job(self, vocabulary: Vocabulary, info: EngineInfo, prompt: list[int], max_new_tokens: int | None) -> Job:
        """Without `max_new_tokens`, it may fill the context."""
        blank = self.blank_job(Distribution(temperature=0.0), vocabulary, info.vocab_size, raw_logprobs=True)
        if max(self.logprobs or 0, self.prompt_logprobs or 0) > info.vocab_size:
            raise InputError(f"`logprobs` and `prompt_logprobs` must be <= {info.vocab_size}, the vocabulary's size")
        return replace(
            blank,
            prompt=prompt,
            max_new_tokens=info.max_total_tokens if max_new_tokens is None else max_new_tokens,
            sampling=seeded(blank.sampling, secrets.randbits(64) if self.seed is None else self.seed, info.vocab_size),
            logprobs=self.logprobs,
        )


class PromptSettings(_Settings, PromptFields):
    pass


class ChatSettings(_Settings, ChatFields):
    pass
