"""Gemma 3, and what Gemma 4 kept of it."""

from collections.abc import Iterable
from dataclasses import replace

from fp8.ops.activations import GEGLU
from fp8_server.model.architecture import Architecture, Layer, SoftCap
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.embeddings import LayerEmbeddings, Stem
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.blocks.norms import RmsNorm
from fp8_server.model.blocks.rope import Rope
from fp8_server.model.families.reading.common import (
    decoder,
    layer_count,
    overridden,
    read_attention,
    read_layer_types,
    read_norm,
    sandwich,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.rope import OTHER_MODELS, optional_number

FULL, SLIDING = "full_attention", "sliding_attention"


def gemma3(config: ModelConfig) -> Architecture:
    norm = replace(read_norm(config), weight_offset=1.0)
    mlp = read_gelu_mlp(config)
    scale = config.number("query_pre_attn_scalar") ** -0.5
    period = config.count("sliding_window_pattern")
    usual = (SLIDING if (n + 1) % period else FULL for n in range(layer_count(config)))
    attentions = (_attention(config, kind) for kind in read_layer_types(config, (FULL, SLIDING), usual))
    layers = (sandwich(replace(each, qk_norm=norm, score_scale=scale), mlp, norm, norm) for each in attentions)
    return gemma_decoder(config, layers, norm)


def read_gelu_mlp(config: ModelConfig) -> Mlp:
    is_gelu = config.text("hidden_activation") == "gelu_pytorch_tanh"
    config.require(is_gelu, "hidden_activation", f"Only gelu_pytorch_tanh is served in this family. {OTHER_MODELS}")
    return Mlp(config.count("intermediate_size"), activation=GEGLU)


def gemma_decoder(
    config: ModelConfig, layers: Iterable[Layer], norm: RmsNorm, per_layer: LayerEmbeddings | None = None
) -> Architecture:
    cap = optional_number(config, "final_logit_softcapping")
    stem = Stem(config.count("hidden_size") ** 0.5, per_layer=per_layer)
    return replace(decoder(config, layers, norm), stem=stem, logit_cap=SoftCap(cap) if cap else None)


def _attention(config: ModelConfig, kind: str) -> Attention:
    local_theta = config.number("rope_local_base_freq")
    if config.get("rope_parameters"):
        own = overridden(config, rope_theta=local_theta) if kind == SLIDING else config
        attention = read_attention(own, layer_type=kind)
    else:  # transformers 4's spelling, whose other settings are those of the full layers.
        attention = read_attention(config)
        attention = replace(attention, rope=Rope(attention.head_size, local_theta)) if kind == SLIDING else attention
    return replace(with_biases(config, attention), window=config.count("sliding_window") if kind == SLIDING else None)


DEFAULTS: dict[str, object] = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh"}
_OWN = {"vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256}
_OWN |= {"sliding_window": 4096, "sliding_window_pattern": 6}
MODEL_TYPES = {
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3, DEFAULTS | _OWN, ("hidden_act", "sliding_window")),
    "gemma3": Wrapper(
        "Gemma3ForConditionalGeneration", "gemma3_text", r"^(model\.)?(vision_tower|multi_modal_projector)\."
    ),
}
