"""Gemma 4: dense, with experts, or with embeddings for each layer and shared keys and values."""

from collections.abc import Sequence
from dataclasses import replace

from fp8.ops.routing import RoutingRule
from fp8_server.model.architecture import After, Architecture, Branch, Layer
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.embeddings import LayerEmbeddings, LayerInput
from fp8_server.model.blocks.experts_beside_mlp import ExpertsBesideMlp
from fp8_server.model.families.gemma3 import DEFAULTS, FULL, SLIDING, gemma_decoder, read_gelu_mlp
from fp8_server.model.families.reading.common import (
    MOST_EXPERTS,
    layer_count,
    overridden,
    read_attention,
    read_layer_types,
    read_norm,
    sandwich,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper


def gemma4(config: ModelConfig) -> Architecture:
    causal = config.text("use_bidirectional_attention", "vision") == "vision"
    config.require(causal, "use_bidirectional_attention", "Only causal attention is served.")
    count = layer_count(config)
    usual = (SLIDING if (n + 1) % 6 and n + 1 < count else FULL for n in range(count))
    kinds = read_layer_types(config, (FULL, SLIDING), usual)
    config.require(kinds[-1] == FULL, "layer_types", f"In this family the last must be {FULL}.")
    attentions = _sharing(config, kinds, [_attention(config, index, kind) for index, kind in enumerate(kinds)])
    per_layer = _layer_embeddings(config)
    layers = (_layer(config, index, attention, per_layer) for index, attention in enumerate(attentions))
    architecture = gemma_decoder(config, layers, read_norm(config), per_layer)
    sharing = "|".join(str(index) for index, each in enumerate(attentions) if each.cache_of_layer is not None)
    unused = {rf"\.layers\.({sharing})\.self_attn\.[kv]_": "the layer reads an earlier one's keys and values"}
    return replace(architecture, unused=unused, renames={r"\.moe\.experts\.": ".experts."})


def _layer(config: ModelConfig, index: int, attention: Attention, per_layer: LayerEmbeddings | None) -> Layer:
    norm = read_norm(config)
    mlp = read_gelu_mlp(config)
    if config.flag("use_double_wide_mlp") and attention.cache_of_layer is not None:
        mlp = replace(mlp, inner_size=2 * mlp.inner_size)
    block: Block = mlp
    if config.flag("enable_moe_block"):
        experts = config.count("num_experts", most=MOST_EXPERTS)
        block = ExpertsBesideMlp(
            RoutingRule(experts, config.count("top_k_experts", most=experts), renormalize=True),
            config.count("moe_intermediate_size"),
            activation=mlp.activation,
            mlp=replace(mlp, group_prefix="dense_"),
            norm=norm,
            hidden_size=config.count("hidden_size"),
        )
    if per_layer is None:
        return sandwich(attention, block, norm, norm, "layer_scalar")
    own_input = LayerInput(index, per_layer.size, mlp.activation.function)
    after = After("post_per_layer_input_norm", norm, "layer_scalar")
    return *sandwich(attention, block, norm, norm), Branch("", None, own_input, after)


def _attention(config: ModelConfig, index: int, kind: str) -> Attention:
    keys_as_values = config.flag("attention_k_eq_v") and kind == FULL
    own = {"head_dim": config.count("global_head_dim")} if kind == FULL else {}
    if config.has("num_global_key_value_heads") and keys_as_values:
        own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    if "per_layer_config" in config.values:  # transformers' later spelling replaces those two keys.
        layers = config.section("per_layer_config")
        stated = layers.section(next((key for key in layers.values if key.lstrip("0") == str(index or "")), ""))
        for key in stated.values:
            stated.require(key in _BY_LAYER, key, f"Only {' and '.join(_BY_LAYER)} may differ by layer.")
        own = {key: stated.count(key) for key in _BY_LAYER if stated.has(key)}
    attention = with_biases(config, read_attention(overridden(config, **own), layer_type=kind))
    window = config.count("sliding_window") if kind == SLIDING else None
    return replace(
        attention,
        window=window,
        qk_norm=read_norm(config),
        value_norm=True,
        score_scale=1.0,
        keys_as_values=keys_as_values,
    )


def _sharing(config: ModelConfig, kinds: Sequence[str], attentions: list[Attention]) -> list[Attention]:
    """The last layers read the keys and values of the last layer of their kind before them."""
    first = len(kinds) - config.count("num_kv_shared_layers", 0, least=0, most=len(kinds))
    sources = {kind: index for index, kind in enumerate(kinds[:first])}
    for index, kind in enumerate(kinds[first:], first):
        if kind not in sources or attentions[sources[kind]] != attentions[index]:
            raise config.refuse("num_kv_shared_layers", f"Layer {index} has no earlier layer like it to share with.")
        attentions[index] = replace(attentions[index], cache_of_layer=sources[kind])
    return attentions


def _layer_embeddings(config: ModelConfig) -> LayerEmbeddings | None:
    if not (size := config.count("hidden_size_per_layer_input", 0, least=0)):
        return None
    vocab_size = config.count("vocab_size_per_layer_input", least=config.count("vocab_size"))
    return LayerEmbeddings(vocab_size, layer_count(config), size, read_norm(config))


_BY_LAYER = ("head_dim", "num_key_value_heads")
_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BOTH = DEFAULTS | {"vocab_size": 262144, "global_head_dim": 512, "rope_parameters": _ROPE}
_USUAL = _BOTH | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144}
_UNIFIED = _BOTH | {"sliding_window": 1024, "max_position_embeddings": 262144}
_IGNORED = ("vocab_size_per_layer_input", "num_experts", "top_k_experts", "sliding_window")
_MEDIA = r"^(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\."
MODEL_TYPES = {
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4, _USUAL, _IGNORED),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4, _UNIFIED, _IGNORED),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text", _MEDIA),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", _MEDIA),
}
