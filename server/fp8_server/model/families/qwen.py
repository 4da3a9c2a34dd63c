"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from fp8.ops.routing import RoutingRule
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.attention import Attention
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.experts import Experts, SharedExpert
from fp8_server.model.families.reading.common import (
    MOST_EXPERTS,
    layer_count,
    read_attention,
    read_mlp,
    read_norm,
    read_window,
    require_silu,
    transformer,
    with_biases,
    with_windows,
)
from fp8_server.model.families.reading.config import Family, ModelConfig


def qwen2(config: ModelConfig) -> Architecture:
    mlp = read_mlp(config)
    attention = replace(read_attention(config), qkv_bias=True)
    return transformer(config, read_norm(config), _with_late_windows(config, attention), mlp)


def qwen3(config: ModelConfig) -> Architecture:
    mlp = read_mlp(config)
    return transformer(config, read_norm(config), _with_late_windows(config, _qwen3_attention(config)), mlp)


def qwen3_moe(config: ModelConfig) -> Architecture:
    mlps = read_sparse_mlps(config)
    attentions = with_windows(config, _qwen3_attention(config), _window(config))
    return transformer(config, read_norm(config), attentions, mlps)


def read_sparse_mlps(config: ModelConfig, shared: SharedExpert | None = None) -> list[Block]:
    """For each layer: experts, or a dense MLP."""
    require_silu(config)
    count = config.count("num_experts", config.count("num_local_experts", least=0), least=0, most=MOST_EXPERTS)
    if not count:
        return [read_mlp(config)] * layer_count(config)
    choices = config.count("num_experts_per_tok", most=count)
    experts = Experts(
        RoutingRule(count, choices, config.flag("norm_topk_prob")), config.count("moe_intermediate_size"), shared=shared
    )
    step = config.count("decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.refuse("mlp_only_layers", "It must be a list of layer numbers.")
    return [read_mlp(config) if (n + 1) % step or n in dense else experts for n in range(layer_count(config))]


def _qwen3_attention(config: ModelConfig) -> Attention:
    return replace(with_biases(config, read_attention(config)), qk_norm=read_norm(config))


def _window(config: ModelConfig) -> int | None:
    return read_window(config) if config.flag("use_sliding_window") else None


def _with_late_windows(config: ModelConfig, attention: Attention) -> list[Attention]:
    return with_windows(config, attention, _window(config), first=config.count("max_window_layers", 28, least=0))


_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32, "sliding_window": 4096}
_EXPERT_DEFAULTS = {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODEL_TYPES = {
    "qwen2": Family("Qwen2ForCausalLM", qwen2, _DEFAULTS, ("sliding_window",)),
    "qwen3": Family("Qwen3ForCausalLM", qwen3, _DEFAULTS | {"head_dim": 128}, ("sliding_window",)),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        qwen3_moe,
        _DEFAULTS | _EXPERT_DEFAULTS | {"num_key_value_heads": 4},
        ("sliding_window", "max_window_layers", "intermediate_size"),
    ),
}
