"""RoPE's settings, in transformers 4's spelling or 5's."""

import math
from dataclasses import replace

from fp8_server.model.blocks.rope import Rope, Scaling
from fp8_server.model.families.config import ModelConfig

OTHER_MODELS = "fp8_loaders.from_pretrained can load it into transformers."
_TRAINED_LENGTH = "original_max_position_embeddings"


def rope_section(config: ModelConfig) -> ModelConfig:
    parameters = config.section("rope_parameters")
    if scaling := config.section("rope_scaling"):
        parameters.read.update(parameters.values)  # As in transformers, the older key wins.
        return scaling
    return parameters


def read_rope(config: ModelConfig, head_size: int) -> Rope:
    stored = rope_section(config)
    for holder in (config, stored):
        whole = holder.number("partial_rotary_factor", 1.0) == 1.0
        holder.require(whole, "partial_rotary_factor", f"This family's RoPE turns whole heads. {OTHER_MODELS}")
    theta = stored.number("rope_theta", config.number("rope_theta", 10000.0))
    (stored if stored.has("rope_theta") else config).require(theta > 1, "rope_theta", "It must be above 1.")
    scaling = _scaling(stored)
    if scaling == Scaling.NONE:
        return Rope(head_size, theta)
    if scaling == Scaling.LINEAR:
        return Rope(head_size, theta, scaling, stored.number("factor"))
    trained = _trained_length(config)
    if scaling == Scaling.LLAMA3:
        low, high = stored.number("low_freq_factor"), stored.number("high_freq_factor")
        stored.require(high >= low, "high_freq_factor", "It must not be below low_freq_factor.")
        return Rope(head_size, theta, scaling, stored.number("factor"), trained, (low, high))
    return _with_yarn_settings(Rope(head_size, theta, scaling, _yarn_factor(config), trained), stored)


def read_context_length(config: ModelConfig) -> int:
    context = config.count("max_position_embeddings")
    if _scaling(rope_section(config)) != Scaling.YARN:
        return context
    # Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was.
    return max(context, int(_trained_length(config) * _yarn_factor(config)))


def optional_number(config: ModelConfig, key: str, default: float = 0.0) -> float:
    """For keys that 0 switches off."""
    return config.number(key) if config.get(key) else default


def _scaling(stored: ModelConfig) -> Scaling:
    name = stored.text("rope_type", stored.text("type", Scaling.NONE))
    # Phi-3's early configs say yarn for what is now longrope.
    if name in list(Scaling) and not stored.has("long_factor"):
        return Scaling(name)
    type_key = "rope_type" if stored.has("rope_type") else "type"
    key = "long_factor" if name in list(Scaling) else type_key
    stored.require(False, key, f"Only {', '.join(Scaling)} RoPE are served. {OTHER_MODELS}")
    return Scaling.NONE


def _trained_length(config: ModelConfig) -> int:
    inner = rope_section(config).count(_TRAINED_LENGTH, config.count("max_position_embeddings"))
    return config.count(_TRAINED_LENGTH, inner)


def _yarn_factor(config: ModelConfig) -> float:
    return rope_section(config).number("factor", config.count("max_position_embeddings") / _trained_length(config))


def _with_yarn_settings(rope: Rope, stored: ModelConfig) -> Rope:
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    own, shared = optional_number(stored, "mscale"), optional_number(stored, "mscale_all_dim")
    gain = (1 + growth * own) / (1 + growth * shared) if own and shared else 1 + growth
    return replace(
        rope,
        turns=(optional_number(stored, "beta_slow", 1.0), optional_number(stored, "beta_fast", 32.0)),
        whole_pairs=stored.flag("truncate", True),
        gain=optional_number(stored, "attention_factor", gain),
    )
