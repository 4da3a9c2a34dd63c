"""Mistral and Mixtral."""

from dataclasses import replace

from fp8.ops.routing import RoutingRule
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.experts import Experts
from fp8_server.model.families.reading.common import (
    MOST_EXPERTS,
    read_attention,
    read_mlp,
    read_norm,
    read_window,
    require_silu,
    transformer,
    with_windows,
)
from fp8_server.model.families.reading.config import Family, ModelConfig

# Exporters write Mixtral's modules under any mix of its first names and those that transformers now uses inside.
MIXTRAL_NAMES = {
    r"\.mlp\.": ".block_sparse_moe.",
    r"\.gate_proj\.": ".w1.",
    r"\.up_proj\.": ".w3.",
    r"\.down_proj\.": ".w2.",
}


def mistral(config: ModelConfig) -> Architecture:
    mlp = read_mlp(config)
    attentions = with_windows(config, read_attention(config), read_window(config))
    return transformer(config, read_norm(config), attentions, mlp)


def mixtral(config: ModelConfig) -> Architecture:
    require_silu(config)
    count = config.count("num_experts", config.count("num_local_experts"), most=MOST_EXPERTS)
    choices = config.count("num_experts_per_tok", most=count)
    experts = Experts(
        RoutingRule(count, choices, True), config.count("intermediate_size"), "block_sparse_moe", ("w1", "w3", "w2")
    )
    attentions = with_windows(config, read_attention(config), read_window(config))
    return replace(transformer(config, read_norm(config), attentions, experts), renames=MIXTRAL_NAMES)


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_IGNORED = ("use_sliding_window", "max_window_layers")
MODEL_TYPES = {
    "mistral": Family(
        "MistralForCausalLM", mistral, _DEFAULTS | {"rms_norm_eps": 1e-6, "sliding_window": 4096}, _IGNORED
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        mixtral,
        _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
        _IGNORED,
    ),
}
