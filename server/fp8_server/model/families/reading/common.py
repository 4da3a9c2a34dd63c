"""The parts of config.json that most families spell alike."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from fp8_server.model.architecture import After, Architecture, Branch, Layer
from fp8_server.model.blocks.attention import LARGEST_HEAD_SIZE, Attention
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.families.reading.config import ModelConfig
from fp8_server.model.families.reading.rope import OTHER_MODELS, read_context_length, read_rope

MOST_EXPERTS = 1024
MOST_LAYERS = 4096
_STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def layer_count(config: ModelConfig) -> int:
    return config.count("num_hidden_layers", most=MOST_LAYERS)


def read_norm(config: ModelConfig) -> RmsNorm:
    return RmsNorm(config.number("rms_norm_eps"))


def require_silu(config: ModelConfig, key: str = "hidden_act") -> None:
    is_silu = config.text(key, "silu") in ("silu", "swish")
    config.require(is_silu, key, f"Only SiLU is served in this family. {OTHER_MODELS}")


def read_mlp(config: ModelConfig) -> Mlp:
    require_silu(config)
    return Mlp(config.count("intermediate_size"))


def read_attention(config: ModelConfig, *, partial_rope: bool = False, layer_type: str | None = None) -> Attention:
    config.require(config.flag("is_causal", True), "is_causal", "Only causal attention is served.")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    size = config.count("head_dim", config.count("hidden_size") // heads)
    rope = read_rope(config, size, partial=partial_rope, layer_type=layer_type)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"It must divide num_attention_heads, {heads}.")
    if size % 2 or size > LARGEST_HEAD_SIZE:
        config.problems.add(
            f"{config.where}the head size (head_dim) is {size}. Only even sizes up to {LARGEST_HEAD_SIZE} are served. "
            f"{OTHER_MODELS}"
        )
    return Attention(heads, kv_heads, size, rope)


def overridden(config: ModelConfig, **values: object) -> ModelConfig:
    """As one layer sees it."""
    return replace(config, values={**config.values, **values})


def each_layer(config: ModelConfig, key: str, default: Iterable[object]) -> list[object]:
    values = config.get(key) or list(default)
    if not isinstance(values, list) or len(values) != layer_count(config):
        raise config.refuse(key, f"It must list a value for each of the {layer_count(config)} layers.")
    return values


def with_biases(config: ModelConfig, attention: Attention) -> Attention:
    bias = config.flag("attention_bias")
    return replace(attention, qkv_bias=bias, output_bias=bias)


def read_state_dtype(config: ModelConfig, key: str) -> torch.dtype:
    """Of a recurrent layer."""
    if (dtype := _STATE_DTYPES.get(config.text(key, "float32"))) is None:
        raise config.refuse(key, f"It must be {' or '.join(_STATE_DTYPES)}.")
    return dtype


def read_window(config: ModelConfig) -> int | None:
    return config.count("sliding_window") if config.has("sliding_window") else None


def read_layer_types(config: ModelConfig, known: Sequence[str], default: Iterable[str]) -> tuple[str, ...]:
    types = config.texts("layer_types") or tuple(default)
    if len(types) != layer_count(config) or not set(types) <= set(known):
        raise config.refuse("layer_types", f"It must be {' or '.join(known)}, {layer_count(config)} times.")
    return types


def with_windows(config: ModelConfig, attention: Attention, window: int | None, first: int = 0) -> list[Attention]:
    """For each layer. Unless `layer_types` says otherwise, those from the `first` on have the window."""
    kinds = {"full_attention": attention, "sliding_attention": replace(attention, window=window)}
    default = ("sliding_attention" if window and n >= first else "full_attention" for n in range(layer_count(config)))
    types = read_layer_types(config, list(kinds), default)
    cure = "No sliding window is in use. Set one, or use full_attention."
    config.require(window or "sliding_attention" not in types, "layer_types", cure)
    return [kinds[kind] for kind in types]


def transformer(
    config: ModelConfig, norm: RmsNorm, mixers: Sequence[Block], mlps: Sequence[Block] | Block
) -> Architecture:
    """Layers of a mixer and an MLP, with a norm before each."""
    each_mlp = [mlps] * len(mixers) if isinstance(mlps, Block) else mlps
    layers = tuple(
        (Branch("input_layernorm", norm, mixer), Branch("post_attention_layernorm", norm, mlp))
        for mixer, mlp in zip(mixers, each_mlp, strict=True)
    )
    return decoder(config, layers, norm)


def sandwich(mixer: Block, mlp: Block, before: RmsNorm, after: RmsNorm, gain: str | None = None) -> Layer:
    """A layer with a norm on both sides of each block, under Gemma's names. `gain` is as in `After`."""
    return (
        Branch("input_layernorm", before, mixer, After("post_attention_layernorm", after)),
        Branch("pre_feedforward_layernorm", before, mlp, After("post_feedforward_layernorm", after, gain)),
    )


def decoder(config: ModelConfig, layers: Iterable[Layer], final_norm: RmsNorm) -> Architecture:
    """Layers of any branches, such as a single mixer each."""
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        context_length=read_context_length(config),
        layers=tuple(layers),
        final_norm=final_norm,
        tied_embeddings=config.flag("tie_word_embeddings"),
    )
