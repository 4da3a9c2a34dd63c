"""RoPE's settings, in transformers 4's spelling or 5's."""

import math
from dataclasses import replace

from fp8.ops.rope import Pairing
from fp8_server.model.blocks.rope import Rope, Scaling
from fp8_server.model.families.reading.config import ModelConfig

OTHER_MODELS = "fp8_loaders.from_pretrained can load it into transformers."
_TRAINED_LENGTH = "original_max_position_embeddings"


def rope_section(config: ModelConfig) -> ModelConfig:
    parameters = config.section("rope_parameters")
    if scaling := config.section("rope_scaling"):
        parameters.read.update(parameters.values)  # As in transformers, the older key wins.
        return scaling
    return parameters


def read_rope(config: ModelConfig, head_size: int, *, partial: bool = False, layer_type: str | None = None) -> Rope:
    """`partial` is for families that can leave a part of each head unrotated. Some have settings by `layer_type`."""
    stored = _section_for(config, layer_type) if layer_type else rope_section(config)
    proportional = layer_type and stored.get("rope_type") == "proportional"
    key = "partial_rotary_factor"
    share = stored.number(key, config.number(key, 1.0))
    size = int(head_size * share)
    holder = stored if stored.has(key) else config
    if partial or proportional:
        holder.require(share <= 1 and size > 0 and size % 2 == 0, key, "It must leave an even part of a head.")
    else:
        holder.require(share == 1, key, f"This family's RoPE turns whole heads. {OTHER_MODELS}")
    theta = stored.number("rope_theta", config.number("rope_theta", 10000.0))
    (stored if stored.has("rope_theta") else config).require(theta > 1, "rope_theta", "It must be above 1.")
    if proportional:
        factor = stored.number("factor", 1.0)
        return Rope(head_size, theta, Scaling.LINEAR, factor, pairing=Pairing.HEAD_HALVES, turning_pairs=size // 2)
    scaling = _scaling(stored)
    if scaling == Scaling.NONE:
        return Rope(size, theta)
    if scaling == Scaling.LINEAR:
        return Rope(size, theta, scaling, stored.number("factor"))
    trained = _trained_length(config, stored)
    if scaling == Scaling.LLAMA3:
        low, high = stored.number("low_freq_factor"), stored.number("high_freq_factor")
        stored.require(high >= low, "high_freq_factor", "It must not be below low_freq_factor.")
        return Rope(size, theta, scaling, stored.number("factor"), trained, (low, high))
    return _with_yarn_settings(Rope(size, theta, scaling, _yarn_factor(config, stored), trained), stored)


def skip_mrope(config: ModelConfig) -> None:
    """A text token has the same position on all three axes of M-RoPE, which leaves plain RoPE."""
    rope_section(config).read.update(("mrope_section", "mrope_interleaved"))


def read_context_length(config: ModelConfig) -> int:
    context = config.count("max_position_embeddings")
    stored = rope_section(config)
    if _scaling(stored) != Scaling.YARN:
        return context
    # Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was.
    return max(context, int(_trained_length(config, stored) * _yarn_factor(config, stored)))


def optional_number(config: ModelConfig, key: str, default: float = 0.0) -> float:
    """For keys that 0 switches off."""
    return config.number(key) if config.get(key) else default


def _section_for(config: ModelConfig, layer_type: str) -> ModelConfig:
    config.require(not config.get("rope_scaling"), "rope_scaling", "Set it for each layer type, in rope_parameters.")
    by_type = config.section("rope_parameters")
    by_type.read.update(("full_attention", "sliding_attention"))  # Stated even where no layer has the type.
    by_type.require(by_type.has(layer_type), layer_type, "Each layer type needs its RoPE settings.")
    return by_type.section(layer_type)


def _scaling(stored: ModelConfig) -> Scaling:
    name = stored.text("rope_type", stored.text("type", Scaling.NONE))
    if name == "mrope" and "mrope_section" in stored.read:
        return Scaling.NONE
    # Phi-3's early configs say yarn for what is now longrope.
    if name in list(Scaling) and not stored.has("long_factor"):
        return Scaling(name)
    type_key = "rope_type" if stored.has("rope_type") else "type"
    key = "long_factor" if name in list(Scaling) else type_key
    stored.require(False, key, f"Only {', '.join(Scaling)} RoPE are served. {OTHER_MODELS}")
    return Scaling.NONE


def _trained_length(config: ModelConfig, stored: ModelConfig) -> int:
    inner = stored.count(_TRAINED_LENGTH, config.count("max_position_embeddings"))
    return config.count(_TRAINED_LENGTH, inner)


def _yarn_factor(config: ModelConfig, stored: ModelConfig) -> float:
    return stored.number("factor", config.count("max_position_embeddings") / _trained_length(config, stored))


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
