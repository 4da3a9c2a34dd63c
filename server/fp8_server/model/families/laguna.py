"""Laguna: gated attention whose heads and RoPE differ by layer, and experts with a sigmoid router."""

from dataclasses import replace

from fp8.ops.activations import Function
from fp8.ops.routing import RoutingRule
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.attention import Attention, OutputGate
from fp8_server.model.blocks.experts import Experts, SharedExpert
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.families.reading.common import (
    MOST_EXPERTS,
    each_layer,
    layer_count,
    overridden,
    read_attention,
    read_layer_types,
    read_norm,
    require_silu,
    transformer,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig
from fp8_server.model.families.reading.experts import after_dense_layers

_PER_HEAD = (True, "per-head", "per_head")
_PER_FEATURE = ("per-element", "per_element")
# The releases' names, from those that transformers uses inside.
_NAMES = {r"\.mlp\.shared_experts\.": ".mlp.shared_expert.", r"\.mlp\.gate\.e_score_": ".mlp.experts.e_score_"}


def laguna(config: ModelConfig) -> Architecture:
    count = layer_count(config)
    kinds = read_layer_types(config, ("full_attention", "sliding_attention"), ["full_attention"] * count)
    heads = each_layer(config, "num_attention_heads_per_layer", [config.count("num_attention_heads")] * count)
    gate = _gate(config)
    attentions = [
        _attention(overridden(config, num_attention_heads=own), kind, gate)
        for own, kind in zip(heads, kinds, strict=True)
    ]
    mlps = after_dense_layers(config, _experts(config))
    return replace(transformer(config, read_norm(config), attentions, mlps), renames=_NAMES)


def _attention(config: ModelConfig, kind: str, gate: OutputGate) -> Attention:
    attention = with_biases(config, read_attention(config, partial_rope=True, layer_type=kind))
    window = config.count("sliding_window") if kind == "sliding_attention" else None
    return replace(attention, window=window, qk_norm=read_norm(config), output_gate=gate)


def _gate(config: ModelConfig) -> OutputGate:
    gating = config.get("gating")
    config.require(gating in _PER_HEAD + _PER_FEATURE, "gating", "It must be per-head or per-element.")
    alike = _PER_HEAD if gating in _PER_HEAD else _PER_FEATURE
    config.require(
        all(each in alike for each in config.texts("gating_types")), "gating_types", "All must be as gating is."
    )
    return OutputGate("g_proj", Function.SOFTPLUS, one_per_head=gating in _PER_HEAD)


def _experts(config: ModelConfig) -> Experts:
    require_silu(config)
    config.require(config.flag("norm_topk_prob", True), "norm_topk_prob", "This family always renormalizes.")
    count = config.count("num_experts", most=MOST_EXPERTS)
    choices = config.count("num_experts_per_tok", most=count)
    rule = RoutingRule(count, choices, True, sigmoid=True, scale=config.number("moe_routed_scaling_factor", 1.0))
    shared = Mlp(config.count("shared_expert_intermediate_size"), module="mlp.shared_expert", group_prefix="shared_")
    correction = "mlp.experts.e_score_correction_bias"
    return Experts(rule, config.count("moe_intermediate_size"), shared=SharedExpert(shared), correction=correction)


_ROPE = {"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, "sliding_attention": {"rope_theta": 1e4}}
_DEFAULTS: dict[str, object] = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6}
_DEFAULTS |= {"num_key_value_heads": 8, "head_dim": 128}
_DEFAULTS |= {"rope_parameters": _ROPE, "sliding_window": 512, "gating": True, "first_k_dense_replace": 1}
_DEFAULTS |= {"num_experts": 256, "num_experts_per_tok": 8}
_DEFAULTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
MODEL_TYPES = {"laguna": Family("LagunaForCausalLM", laguna, _DEFAULTS, ("sliding_window",))}
