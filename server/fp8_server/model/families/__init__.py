"""config.json -> an `Architecture`. A family says what it is made of, and computes nothing."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from fp8_loaders.errors import CheckpointError, Problems
from fp8_server.model.architecture import Architecture
from fp8_server.model.families import (
    deepseek,
    gemma3,
    gemma4,
    glm4_moe,
    glm4v,
    laguna,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    muse_glimmer,
    nemotron_h,
    nemotron_nas,
    phi3,
    qwen,
    qwen3_5,
    qwen_vl,
)
from fp8_server.model.families.reading.common import overridden
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.keys import account_for_keys, describes_media
from fp8_server.model.families.reading.unknown import unknown_family

_MODULES = (
    deepseek,
    gemma3,
    gemma4,
    glm4_moe,
    glm4v,
    laguna,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    muse_glimmer,
    nemotron_h,
    nemotron_nas,
    phi3,
    qwen,
    qwen3_5,
    qwen_vl,
)
FAMILIES: Mapping[str, Family] = MappingProxyType(
    {name: each for module in _MODULES for name, each in module.MODEL_TYPES.items() if isinstance(each, Family)}
)
WRAPPERS: Mapping[str, Wrapper] = MappingProxyType(
    {name: each for module in _MODULES for name, each in module.MODEL_TYPES.items() if isinstance(each, Wrapper)}
)


def read_config(values: Mapping[str, Any]) -> Architecture:
    """Read transformers 4 or 5 spellings, and refuse by name whatever the decoder would compute wrongly."""
    problems = Problems()
    config = ModelConfig(values, "config.json: ", problems)
    with problems.gather():
        wrapper = WRAPPERS.get(config.text("model_type"))
        architecture = _read_wrapped(config, wrapper) if wrapper else _read_text_model(config)
    problems.raise_any()
    return architecture


def _read_text_model(config: ModelConfig, model_type: str | None = None) -> Architecture:
    """A wrapper gives the `model_type` that its text model has by default."""
    family = FAMILIES.get(config.text("model_type", model_type))
    if family is None:
        raise unknown_family(config, {*FAMILIES, *WRAPPERS})
    if model_type is None:
        _require_class(config, family.model_class)
    architecture = family.describe(config.with_defaults(family.defaults))
    warnings = account_for_keys(config, family.ignored_keys)
    return replace(architecture, dtype=_dtype(config), warnings=warnings)


def _read_wrapped(config: ModelConfig, wrapper: Wrapper) -> Architecture:
    _require_class(config, wrapper.model_class, *wrapper.other_classes)
    text_config = _text_section(config, wrapper)
    architecture = _read_text_model(text_config, wrapper.text_type)
    # Exporters write each level's own default. Where the two disagree or say nothing, the stored tensors decide.
    stated = {each.flag("tie_word_embeddings") for each in (config, text_config) if each.has("tie_word_embeddings")}
    return replace(
        architecture,
        tied_embeddings=stated.pop() if len(stated) == 1 else None,
        dtype=_dtype(config) or architecture.dtype,
        unused={**architecture.unused, wrapper.media_tensors: "the model is served for its text only"},
        warnings=architecture.warnings + account_for_keys(config, wraps=True),
    )


def _text_section(config: ModelConfig, wrapper: Wrapper) -> ModelConfig:
    """Older configs have the text model's keys at their top, some of them beside a section that has them too."""
    key = next(filter(config.has, ("text_config", "llm_config")), None)
    if key is None and config.has("hidden_size"):
        values = {name: value for name, value in config.values.items() if not describes_media(name)}
        text = ModelConfig(values, config.where, config.problems)
    else:
        text = config.section(key or "text_config")
    config.read.update(text.values)
    if text.get("model_type") == config.get("model_type"):
        return overridden(text, model_type=wrapper.text_type)
    return text


def _require_class(config: ModelConfig, served: str, *other_names: str) -> None:
    classes = config.texts("architectures")
    # Early Llama conversions spell it LLaMA.
    if classes and not {name.lower() for name in (served, *other_names)} & set(map(str.lower, classes)):
        raise CheckpointError(
            f"config.json: the architecture is {', '.join(classes)}. Of this family, only {served} is served."
        )


def _dtype(config: ModelConfig) -> str | None:
    return config.text("dtype", config.text("torch_dtype", "")).removeprefix("torch.") or None
