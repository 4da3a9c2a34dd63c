"""The form that an answer must have, in each of the spellings that clients use."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic_core import from_json

from fp8_server.text import grammars
from fp8_server.text.errors import InputError
from fp8_server.text.replies.constraints import StructuralTag
from fp8_server.text.schema import Items, LeftOut, Schema, describe
from fp8_server.text.vocabulary import Vocabulary

Choices = Annotated[Items[str], Field(min_length=1)]


class Answer(Schema):
    """Made into a grammar later, since that can take a while."""

    kind: str
    value: Any = None

    def grammar(self, vocabulary: Vocabulary) -> str:
        match self.kind:
            case "choice":
                return grammars.one_of(self.value)
            case "grammar":
                return grammars.from_ebnf(self.value)
            case "structural_tag":
                return _read_tag(self.value).grammar(vocabulary.added)
        return grammars.from_tgi(self.kind, self.value)


def json_answer(schema: Any = None) -> Answer:
    """Without a schema, any object."""
    return Answer(kind="json", value={"type": "object"} if schema is None else schema)


class ResponseFormat(Schema):
    model_config = ConfigDict(extra="allow")  # The members of a structural tag.

    type: Literal["text", "json_object", "json_schema", "json", "regex", "structural_tag"]
    value: Any = Field(default=None, description="TGI's spelling.")
    json_schema: dict[str, Any] | None = Field(default=None, description="OpenAI's spelling: {name, schema}.")

    def answer(self) -> Answer | None:
        value = self.value if self.json_schema is None else self.json_schema
        match self.type:
            case "text":
                return None
            case "json_object":
                return json_answer(value)
            case "structural_tag":
                return Answer(kind=self.type, value=self.model_extra)
        return Answer(kind=self.type, value=value)


class StructuredOutputs(Schema):
    without_effect = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    json_object: bool = False
    whitespace_pattern: LeftOut = None


class AnswerFields(Schema):
    without_effect: ClassVar[tuple[str, ...]] = ("guided_decoding_backend",)

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    guided_whitespace_pattern: LeftOut = None

    def answer(self) -> Answer | None:
        outputs = self.structured_outputs or StructuredOutputs()
        spellings = {
            "structured_outputs.json": ("json", outputs.json_schema),
            "structured_outputs.json_object": ("json", {"type": "object"} if outputs.json_object else None),
            "structured_outputs.regex": ("regex", outputs.regex),
            "structured_outputs.choice": ("choice", outputs.choice),
            "structured_outputs.grammar": ("grammar", outputs.grammar),
            "structured_outputs.structural_tag": ("structural_tag", outputs.structural_tag),
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "guided_grammar": ("grammar", self.guided_grammar),
            "structural_tag": ("structural_tag", self.structural_tag),
        }
        given = {name: Answer(kind=kind, value=value) for name, (kind, value) in spellings.items() if value is not None}
        if self.response_format and (answer := self.response_format.answer()):
            given["response_format"] = answer
        if len(given) > 1:
            raise InputError(f"{' and '.join(f'`{name}`' for name in given)} cannot be used together. Keep one.")
        return next(iter(given.values()), None)


def _read_tag(value: Any) -> StructuralTag:
    try:
        return StructuralTag.model_validate(from_json(value) if isinstance(value, str) else value)
    except ValidationError as error:
        raise InputError(f"`structural_tag` takes `structures` and `triggers`: {describe(error)}") from None
    except ValueError as error:
        raise InputError(f"`structural_tag` is not valid JSON: {error}") from None
