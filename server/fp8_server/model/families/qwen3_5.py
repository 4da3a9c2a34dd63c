"""Qwen3.5, the later Qwen models on its architecture, and Qwen3-Next: delta nets, with attention in between."""

from collections.abc import Sequence
from dataclasses import replace

from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.attention import OutputGate
from fp8_server.model.blocks.base import Block
from fp8_server.model.blocks.delta_net import GatedDeltaNet
from fp8_server.model.blocks.experts import SharedExpert
from fp8_server.model.blocks.mlp import Mlp
from fp8_server.model.families.qwen import read_sparse_mlps
from fp8_server.model.families.reading.common import (
    layer_count,
    read_attention,
    read_layer_types,
    read_mlp,
    read_norm,
    read_state_dtype,
    transformer,
    with_biases,
)
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.rope import skip_mrope


def qwen3_5(config: ModelConfig) -> Architecture:
    return _hybrid(config, _delta_net(config), read_mlp(config))


def qwen3_5_moe(config: ModelConfig) -> Architecture:
    config.require(config.flag("norm_topk_prob"), "norm_topk_prob", "This family always renormalizes.")
    return _hybrid(config, _delta_net(config), _experts(config))


def qwen3_next(config: ModelConfig) -> Architecture:
    return _hybrid(config, replace(_delta_net(config), stored_by_key_head=True), _experts(config))


def _hybrid(config: ModelConfig, delta_net: GatedDeltaNet, mlps: Sequence[Block] | Block) -> Architecture:
    skip_mrope(config)
    norm = replace(read_norm(config), weight_offset=1.0)
    config.require(config.flag("attn_output_gate", True), "attn_output_gate", "This family always has that gate.")
    attention = with_biases(config, read_attention(config, partial_rope=True))
    attention = replace(attention, qk_norm=norm, output_gate=OutputGate())
    mixers = {"full_attention": attention, "linear_attention": delta_net}
    interval = config.count("full_attention_interval", 4)
    usual = ("linear_attention" if (n + 1) % interval else "full_attention" for n in range(layer_count(config)))
    layers = [mixers[kind] for kind in read_layer_types(config, list(mixers), usual)]
    unused = {r"^(model\.)?mtp\.": "the multi-token prediction head serves speculative decoding only"}
    return replace(transformer(config, norm, layers, mlps), unused=unused)


def _delta_net(config: ModelConfig) -> GatedDeltaNet:
    key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    config.require(heads % key_heads == 0, "linear_num_key_heads", f"It must divide the value heads, {heads}.")
    config.require(
        config.text("output_gate_type", "silu") in ("silu", "swish"), "output_gate_type", "Only SiLU is served."
    )
    dtype = read_state_dtype(config, "mamba_ssm_dtype")
    key_size, value_size = (config.count(f"linear_{kind}_head_dim", most=256) for kind in ("key", "value"))
    width = config.count("linear_conv_kernel_dim", least=2, most=8)
    return GatedDeltaNet(key_heads, key_size, heads, value_size, width, read_norm(config), dtype)


def _experts(config: ModelConfig) -> list[Block]:
    mlp = Mlp(config.count("shared_expert_intermediate_size"), module="mlp.shared_expert", group_prefix="shared_")
    return read_sparse_mlps(config, SharedExpert(mlp, "mlp.shared_expert_gate"))


_DENSE = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25}
_DENSE |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DENSE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_key_value_heads": 4}
_SPARSE = _DENSE | {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_SPARSE |= {"num_local_experts": 256, "num_experts_per_tok": 8, "norm_topk_prob": True}
_NEXT = _SPARSE | {"num_local_experts": 512, "num_experts_per_tok": 10}
_VISION = r"^(model\.)?visual\."
MODEL_TYPES = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5, _DENSE),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5_moe, _SPARSE, ("intermediate_size",)),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next, _NEXT, ("intermediate_size",)),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text", _VISION),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", _VISION),
}
