"""The decoder's settings, read from a checkpoint's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp8_loaders.errors import CheckpointError, Problems
from fp8_loaders.files.settings import Settings

LARGEST_HEAD_SIZE = 256
_MOST_LAYERS = 4096
_MOST_EXPERTS = 1024
_OTHER_MODELS = "fp8_loaders.from_pretrained can load it into transformers."


@dataclass(frozen=True, slots=True)
class ExpertsConfig:
    count: int
    choices: int  # Experts per token.
    inner_size: int
    renormalize: bool  # Whether a token's weights add up to 1 over its own experts, and not over all.
    layers: frozenset[int]
    mixtral_names: bool


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    context_length: int
    rope: Mapping[str, Any]  # In transformers 5's spelling: rope_type, rope_theta and the type's own keys.
    windows: tuple[int | None, ...]  # Per layer: how many positions a token attends to, itself included.
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    fused_on_disk: bool
    dtype: str | None
    experts: ExpertsConfig | None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def inner_size(self, layer: int) -> int:
        """The width of a layer's MLP, or of each of its experts."""
        return self.experts.inner_size if self.experts and self.has_experts(layer) else self.intermediate_size


@dataclass(frozen=True, slots=True)
class _Family:
    """What sets a family apart, and transformers' defaults for keys that a config may leave out."""

    architecture: str
    context_length: int
    norm_eps: float = 1e-6
    kv_heads: int | None = None
    head_size: int | None = None
    bias_keys: tuple[str, ...] = ()  # The switches that the family's model reads.
    qkv_bias: bool = False
    qk_norm: bool = False
    fused_on_disk: bool = False
    rope_theta: float = 10000.0
    experts: int = 0


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", 2048, bias_keys=("attention_bias", "mlp_bias")),
    "mistral": _Family("MistralForCausalLM", 131072, kv_heads=8),
    "qwen2": _Family("Qwen2ForCausalLM", 32768, kv_heads=32, qkv_bias=True),
    "qwen3": _Family(
        "Qwen3ForCausalLM", 32768, kv_heads=32, head_size=128, bias_keys=("attention_bias",), qk_norm=True
    ),
    "phi3": _Family("Phi3ForCausalLM", 4096, norm_eps=1e-5, fused_on_disk=True),
    "mixtral": _Family("MixtralForCausalLM", 131072, norm_eps=1e-5, kv_heads=8, rope_theta=1e6, experts=8),
    "qwen3_moe": _Family(
        "Qwen3MoeForCausalLM", 32768, kv_heads=4, bias_keys=("attention_bias",), qk_norm=True, experts=128
    ),
}
_UNSUPPORTED_FEATURES = {
    "attn_logit_softcapping": "Soft-capped attention",
    "final_logit_softcapping": "Soft-capped logits",
    "clip_qkv": "Clipping of queries, keys and values",
    "dual_chunk_attention_config": "Dual chunk attention",
    "llama_4_scaling": "Scaling of queries by position",
    "shared_expert_intermediate_size": "A shared expert",
    "rope_interleaved": "Interleaved RoPE",
}


def read_config(config: Mapping[str, Any]) -> DecoderConfig:
    """Read transformers 4 or 5 spellings, and refuse by name whatever the decoder would compute wrongly."""
    settings, problems = Settings(config, "config.json: "), Problems()
    family = _family(settings)
    for key, feature in _UNSUPPORTED_FEATURES.items():
        if settings.get(key):
            problems.add(f"config.json: {key} is set. {feature} is not supported.")
    with problems.gather():
        if settings.text("hidden_act", "silu") not in ("silu", "swish"):
            raise settings.refuse("hidden_act", f"Only SiLU is served. {_OTHER_MODELS}")
    with problems.gather():
        if not settings.flag("is_causal", True):
            raise settings.refuse("is_causal", "Only causal attention is served.")
    with problems.gather():
        rope, context_length = _rope(settings, family)
    with problems.gather():
        heads, kv_heads, head_size = _heads(settings, family)
    with problems.gather():
        windows = _windows(settings)
    with problems.gather():
        experts = _experts(settings, family)
    problems.raise_any()

    attention_bias, mlp_bias = (
        key in family.bias_keys and settings.flag(key) for key in ("attention_bias", "mlp_bias")
    )
    return DecoderConfig(
        vocab_size=settings.count("vocab_size"),
        hidden_size=settings.count("hidden_size"),
        intermediate_size=settings.count("intermediate_size"),
        layers=len(windows),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=settings.number("rms_norm_eps", family.norm_eps),
        context_length=context_length,
        rope=rope,
        windows=windows,
        tied_embeddings=settings.flag("tie_word_embeddings"),
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=mlp_bias,
        qk_norm=family.qk_norm,
        fused_on_disk=family.fused_on_disk,
        dtype=settings.text("dtype" if settings.has("dtype") else "torch_dtype", "").removeprefix("torch.") or None,
        experts=experts,
    )


def _family(settings: Settings) -> _Family:
    family = _FAMILIES.get(settings.text("model_type"))
    if family is None:
        raise settings.refuse(
            "model_type",
            f"The server runs {', '.join(_FAMILIES)}. For other dense causal models, use fp8_loaders.from_pretrained.",
        )
    architectures = settings.texts("architectures")
    # Early Llama conversions spell it LLaMA.
    if architectures and family.architecture.lower() not in map(str.lower, architectures):
        raise CheckpointError(
            f"config.json: the architecture is {', '.join(architectures)}. Of this family, only "
            f"{family.architecture} is served."
        )
    return family


def _heads(settings: Settings, family: _Family) -> tuple[int, int, int]:
    heads = settings.count("num_attention_heads")
    # Null means one per head, while a missing key means the family's default.
    default = heads if "num_key_value_heads" in settings.values else family.kv_heads or heads
    kv_heads = settings.count("num_key_value_heads", default)
    if heads % kv_heads:
        raise settings.refuse("num_key_value_heads", f"It must divide num_attention_heads, which is {heads}.")
    head_size = settings.count("head_dim", family.head_size or settings.count("hidden_size") // heads)
    if head_size % 2 or head_size > LARGEST_HEAD_SIZE:
        raise CheckpointError(
            f"config.json: the head size (head_dim) is {head_size}. Only even sizes up to {LARGEST_HEAD_SIZE} are "
            f"served. {_OTHER_MODELS}"
        )
    return heads, kv_heads, head_size


def _experts(settings: Settings, family: _Family) -> ExpertsConfig | None:
    key = "num_experts" if settings.has("num_experts") else "num_local_experts"
    count = settings.count(key, family.experts, least=0, most=_MOST_EXPERTS)
    if not count:
        return None
    if not family.experts:
        raise settings.refuse(key, "A mixture of experts is served only for the mixtral and qwen3_moe families.")
    mixtral, layers = (
        settings.text("model_type") == "mixtral",
        range(settings.count("num_hidden_layers", most=_MOST_LAYERS)),
    )
    choices = settings.count("num_experts_per_tok", 2 if mixtral else 8, most=count)
    if mixtral:
        return ExpertsConfig(count, choices, settings.count("intermediate_size"), True, frozenset(layers), True)
    step, dense = settings.count("decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise settings.refuse("mlp_only_layers", "It must be a list of layer numbers.")
    sparse = frozenset(layer for layer in layers if (layer + 1) % step == 0 and layer not in dense)
    inner_size = settings.count("moe_intermediate_size", 768)
    return ExpertsConfig(count, choices, inner_size, settings.flag("norm_topk_prob"), sparse, False)


def _windows(settings: Settings) -> tuple[int | None, ...]:
    layers, model_type = settings.count("num_hidden_layers", most=_MOST_LAYERS), settings.text("model_type")
    is_qwen = model_type.startswith("qwen")
    window = None
    if model_type != "llama" and (not is_qwen or settings.flag("use_sliding_window")):
        if settings.has("sliding_window"):
            window = settings.count("sliding_window")
        elif "sliding_window" not in settings.values and model_type not in ("phi3", "mixtral"):
            window = 4096
    if kinds := settings.texts("layer_types"):
        if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise settings.refuse("layer_types", f"It must be full_attention or sliding_attention, {layers} times.")
        if window is None and "sliding_attention" in kinds:
            raise settings.refuse("layer_types", "No sliding window is in use. Set one, or use full_attention.")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first_sliding = settings.count("max_window_layers", 28, least=0) if model_type in ("qwen2", "qwen3") else 0
    return tuple(window if layer >= first_sliding else None for layer in range(layers))


def _rope(settings: Settings, family: _Family) -> tuple[dict[str, Any], int]:
    """The RoPE parameters with every default filled in, and the context length that they give."""
    stored = settings.section("rope_scaling") or settings.section("rope_parameters")
    for holder in (settings, stored):
        if holder.number("partial_rotary_factor", 1.0) != 1.0:
            raise holder.refuse("partial_rotary_factor", f"Only RoPE over whole heads is served. {_OTHER_MODELS}")
    for key in ("mrope_section", "llama_4_scaling_beta", "full_attention", "sliding_attention"):
        if stored.get(key):
            raise stored.refuse(key, f"That kind of RoPE is not served. {_OTHER_MODELS}")
    type_key = "rope_type" if stored.has("rope_type") else "type"
    kind = stored.text(type_key, "default")
    # Phi-3's early configs say yarn for what is now longrope.
    if kind not in ("default", "linear", "llama3", "yarn") or stored.has("long_factor"):
        key = "long_factor" if kind == "yarn" else type_key
        raise stored.refuse(key, f"Only default, linear, llama3 and yarn RoPE are served. {_OTHER_MODELS}")

    context = settings.count("max_position_embeddings", family.context_length)
    theta = stored.number("rope_theta", settings.number("rope_theta", family.rope_theta))
    if theta <= 1:
        raise (stored if stored.has("rope_theta") else settings).refuse("rope_theta", "It must be above 1.")
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": theta}
    if kind == "default":
        return rope, context
    original_key = "original_max_position_embeddings"
    original = settings.count(original_key, stored.count(original_key, context))
    rope["factor"] = stored.number("factor", context / original if kind == "yarn" else None)
    if kind == "llama3":
        low, high = stored.number("low_freq_factor"), stored.number("high_freq_factor")
        if high < low:
            raise stored.refuse("high_freq_factor", "It must not be below low_freq_factor.")
        rope |= {original_key: original, "low_freq_factor": low, "high_freq_factor": high}
    if kind == "yarn":
        rope |= {original_key: original, "truncate": stored.flag("truncate", True)}
        optional = ("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow")
        rope |= {key: stored.number(key) for key in optional if stored.get(key)}
        # Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was.
        context = max(context, int(original * rope["factor"]))
    return rope, context
