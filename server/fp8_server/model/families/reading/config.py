"""What a family is given, and what it consists of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fp8_loaders.errors import Problems
from fp8_loaders.files.settings import Settings
from fp8_server.model.architecture import Architecture

# For other keys, a null means the default.
_MEANINGFUL_NULLS = ("num_key_value_heads", "sliding_window", "q_lora_rank")


@dataclass(frozen=True, slots=True)
class ModelConfig(Settings):
    """Remembers which keys were read, so that the others can be accounted for."""

    problems: Problems
    read: set[str] = field(default_factory=set)
    subsections: dict[str, "ModelConfig"] = field(default_factory=dict)

    def has(self, key: str) -> bool:
        self.read.add(key)
        return Settings.has(self, key)

    def section(self, key: str) -> "ModelConfig":
        plain = Settings.section(self, key)
        return self.subsections.setdefault(key, ModelConfig(plain.values, plain.where, self.problems))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in self.values.items() if value is not None or key in _MEANINGFUL_NULLS}
        return replace(self, values={**defaults, **given})

    def require(self, holds: object, key: str, cure: str) -> None:
        """Refuse the config unless it `holds`, but read on, so that all its problems are named together."""
        if not holds:
            self.problems.add(str(self.refuse(key, cure)))


@dataclass(frozen=True, slots=True)
class Family:
    model_class: str
    describe: Callable[[ModelConfig], Architecture]
    defaults: Mapping[str, Any]  # transformers' own, for keys that a config may leave out.
    ignored_keys: tuple[str, ...] = ()  # Other families compute with these, but this one's own code does not.


@dataclass(frozen=True, slots=True)
class Wrapper:
    """A multimodal model, which is served for the text model in its `text_config` or `llm_config`."""

    model_class: str
    text_type: str
    media_tensors: str  # A regular expression for the tensors that are never read.
    other_classes: tuple[str, ...] = ()  # Other names of `model_class`.
