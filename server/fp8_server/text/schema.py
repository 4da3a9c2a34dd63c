"""The base of all that is read from a user's JSON, and the field types that several requests share."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from fp8_server.text.errors import quoted

Item = TypeVar("Item")
# Without this, a million wrong elements would make a million error objects.
Items = Annotated[list[Item], Field(fail_fast=True)]

TokenCount = Annotated[int, Field(ge=1, lt=2**32)]
StopText = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.001, le=1000)]
MAX_TEMPERATURE = 1000


class Schema(BaseModel):
    """Null means absent. If validation is given a set as its context, the names of unknown fields are added to it."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)
    without_effect: ClassVar[tuple[str, ...]] = ()  # Known fields that ask nothing of the reply.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        if info.context is not None and cls.model_config.get("extra") != "allow":
            info.context.update(data.keys() - known_fields(cls))
        return data


@cache
def known_fields(shape: type[Schema]) -> frozenset[str]:
    names = {name for base in shape.__mro__ for name in getattr(base, "without_effect", ())}
    for name, field in shape.model_fields.items():
        alias = field.validation_alias
        names.update(map(str, alias.choices) if isinstance(alias, AliasChoices) else [str(alias or name)])
    return frozenset(names)


def refused(cure: str, *harmless: Any, zero_asks: bool = False) -> AfterValidator:
    """Annotates a known field that cannot be honoured. Empty values, and the `harmless` ones, ask for nothing."""

    def check(value: Any) -> Any:
        if zero_asks or (value and value not in harmless):
            raise PydanticCustomError("unsupported", "this is not supported. {cure}", {"cure": cure})
        return value

    return AfterValidator(check)


LeftOut = Annotated[Any, refused("Leave it out")]


def text_only(cure: str) -> PydanticCustomError:
    return PydanticCustomError("text_only", "this model is served for its text only. {cure}", {"cure": cure})


def only_types(*kinds: str) -> AfterValidator:
    """Annotates the `type` of a part of a message."""

    def check(kind: str) -> str:
        if kind not in kinds:
            raise text_only(f"Send only `{kinds[0]}` parts")
        return kind

    return AfterValidator(check)


def describe(error: ValidationError) -> str:
    # A union fails once for each member. The one that got furthest is the one that the client meant.
    problem = max(error.errors(include_url=False, include_context=False), key=lambda each: len(each["loc"]))
    parts = [str(part)[:60] for part in problem["loc"]]
    field = ".".join(part for part in parts if part.replace("_", "").isalnum() and part != "str")
    if problem["type"] == "missing":
        return f"`{field}` is required"
    given = "" if isinstance(problem["input"], list | dict) else f". Given: {quoted(problem['input'])}"
    return f"`{field}`: {problem['msg'][:400]}{given}"
