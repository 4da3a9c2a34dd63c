"""MiniMax M2 to M2.7."""

from dataclasses import replace

from fp8.ops.routing import RoutingRule
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.experts import Experts
from fp8_server.model.families.mistral import MIXTRAL_NAMES
from fp8_server.model.families.reading.common import (
    MOST_EXPERTS,
    layer_count,
    read_attention,
    read_norm,
    require_silu,
    transformer,
)
from fp8_server.model.families.reading.config import Family, ModelConfig


def minimax_m2(config: ModelConfig) -> Architecture:
    require_silu(config)
    layers = layer_count(config)
    # The releases spell out what transformers takes for granted.
    fixed = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
    for key, value in (fixed | {"shared_intermediate_size": 0}).items():
        config.require(config.get(key, value) == value, key, f"In this family it is always {value}.")
    kinds = config.get("attn_type_list", [1] * layers)
    config.require(kinds == [1] * layers, "attn_type_list", f"It must be 1, for full attention, {layers} times.")
    if config.has("rotary_dim"):
        config = config.with_defaults({"partial_rotary_factor": config.count("rotary_dim") / config.count("head_dim")})
    norm = read_norm(config)
    attention = replace(read_attention(config, partial_rope=True), qk_norm=norm, qk_norm_across_heads=True)
    count = config.count("num_experts", config.count("num_local_experts"), most=MOST_EXPERTS)
    experts = Experts(
        RoutingRule(count, config.count("num_experts_per_tok", most=count), renormalize=True, sigmoid=True),
        config.count("intermediate_size"),
        "block_sparse_moe",
        ("w1", "w3", "w2"),
        correction="block_sparse_moe.e_score_correction_bias",
    )
    return replace(transformer(config, norm, [attention] * layers, experts), renames=MIXTRAL_NAMES)


_DEFAULTS = {"max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "rope_theta": 5e6, "head_dim": 128}
_DEFAULTS |= {"num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8}
_IGNORED = ("use_mtp", "num_mtp_modules", "shared_moe_mode")
MODEL_TYPES = {"minimax_m2": Family("MiniMaxM2ForCausalLM", minimax_m2, _DEFAULTS, _IGNORED)}
