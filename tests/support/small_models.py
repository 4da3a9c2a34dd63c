"""Small random transformers models in their releases' classes, multimodal wrappers included."""

from copy import deepcopy

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from exports import GROUPED, SPARSE, random_model, randomized

_TEXT = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_TEXT |= {"pad_token_id": 256, "bos_token_id": None, "eos_token_id": 258}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISUAL = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_VISUAL |= {"patch_size": 2}
_DEEPSTACK = _VISUAL | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_RADIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "max_img_size": 32, "image_size": 32}
_RADIO |= {"video_temporal_patch_size": 2}
_WRAPPERS = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4}},
    "gemma4_unified": {},
    "glm4v": {"vision_config": _VISUAL | {"image_size": 4}},
    "glm4v_moe": {"vision_config": _VISUAL | {"image_size": 4}},
    "muse_glimmer": {"vision_config": _TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
    "nemotron_h_omni": {"vision_config": _RADIO, "vision_hidden_size": 16, "projector_hidden_size": 16},
    "qwen2_5_vl": {"vision_config": _VISUAL},
    "qwen3_vl": {"vision_config": _DEEPSTACK},
    "qwen3_vl_moe": {"vision_config": _DEEPSTACK},
}

FULL, SLIDING = "full_attention", "sliding_attention"
_ALTERNATING = {"layer_types": [SLIDING, FULL], "sliding_window": 9}
_GEMMA = _ALTERNATING | {"head_dim": 16, "final_logit_softcapping": 2.0}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
_ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_SHARING = {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2}
_SHARING |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 260, "use_double_wide_mlp": True}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 48}
_GEMMA3_ROPE = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}, SLIDING: {"rope_theta": 50.0}}
_YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 32}
_LAGUNA = _ALTERNATING | SPARSE | {"head_dim": 16, "shared_expert_intermediate_size": 32}
_LAGUNA |= {"num_attention_heads_per_layer": [6, 4], "moe_routed_scaling_factor": 2.5}
_LAGUNA["rope_parameters"] = {
    FULL: _YARN | {"partial_rotary_factor": 0.5},
    SLIDING: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
}
_MAMBA = {"mamba_num_heads": 12, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 24, "head_dim": 32}
_NEMOTRON_3 = _MAMBA | GROUPED | {"hybrid_override_pattern": "ME*ME", "moe_shared_expert_intermediate_size": 64}
_BIASES = {"use_bias": True, "mlp_bias": True}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": list(sections), **more}}


MODELS = {
    "gemma3": (
        "gemma3",
        _GEMMA | {"query_pre_attn_scalar": 40, "rope_parameters": _GEMMA3_ROPE, "final_logit_softcapping": None},
    ),
    "gemma3-text": ("gemma3_text", _GEMMA | {"query_pre_attn_scalar": 40}),
    "gemma4": ("gemma4", _GEMMA4 | _ONE_GLOBAL_HEAD),
    "gemma4-experts": ("gemma4", _GEMMA4 | _ONE_GLOBAL_HEAD | _GEMMA_EXPERTS),
    "gemma4-sharing": ("gemma4", _GEMMA4 | _SHARING),
    "gemma4-unified": ("gemma4_unified", _GEMMA | _ONE_GLOBAL_HEAD | {"global_head_dim": 512}),
    "glm4v": ("glm4v", _mrope(2, 1, 1, partial_rotary_factor=0.5)),
    "glm4v-moe": ("glm4v_moe", GROUPED | _mrope(2, 1, 1, partial_rotary_factor=0.5)),
    "laguna": ("laguna", _LAGUNA),
    "laguna-gate-per-feature": ("laguna", _LAGUNA | {"gating": "per-element"}),
    "minimax-m2": (
        "minimax_m2",
        {"head_dim": 32, "partial_rotary_factor": 0.5, "num_local_experts": 6, "num_experts_per_tok": 2},
    ),
    "muse-glimmer": (
        "muse_glimmer",
        _ALTERNATING | {"head_dim": 32, "final_logit_softcapping": 0.5, "post_norm_eps": 0.1},
    ),
    "nemotron-h": (
        "nemotron_h",
        _MAMBA | _BIASES | {"hybrid_override_pattern": "M-*M-", "conv_kernel": 3, "use_conv_bias": False},
    ),
    "nemotron-3": ("nemotron_h", _NEMOTRON_3),
    "nemotron-3-latent": ("nemotron_h", _NEMOTRON_3 | _BIASES | {"moe_latent_size": 48}),
    "nemotron-3-omni": ("nemotron_h_omni", _NEMOTRON_3 | {"moe_shared_expert_intermediate_size": 32}),
    # For each layer: KV heads, ffn_mult, and the MLP's width that this stands for.
    "nemotron-nas": ("nemotron-nas", [(2, 1.3125, 256), (None, 6.5, 512), (None, None, None), (4, None, None)]),
    "qwen2.5-vl": ("qwen2_5_vl", _mrope(2, 3, 3)),
    "qwen3-vl": ("qwen3_vl", _mrope(4, 6, 6, mrope_interleaved=True) | {"head_dim": 32}),
    "qwen3-vl-moe": ("qwen3_vl_moe", SPARSE | _mrope(2, 3, 3) | {"moe_intermediate_size": 48}),
}


def small_model(name):
    model_type, settings = deepcopy(MODELS[name])
    if model_type == DeciLMConfig.model_type:
        return randomized(_searched_llama(settings).eval())
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type not in _WRAPPERS:
        return random_model(model_type, **_TEXT | settings)
    config = AutoConfig.for_model(model_type, text_config=_TEXT | settings, **deepcopy(_WRAPPERS[model_type]))
    return randomized(AutoModelForImageTextToText.from_config(config).eval())


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"


class DeciLMForCausalLM(LlamaForCausalLM):
    """transformers has no such class, so this oracle is put together from its Llama blocks."""


class _Removed(torch.nn.Module):
    def forward(self, hidden_states, **attention_arguments):
        zeros = torch.zeros_like(hidden_states)
        return (zeros, None) if attention_arguments else zeros


def _searched_llama(layers):
    blocks = [
        {
            "attention": {"no_op": not kv_heads, "n_heads_in_group": kv_heads and 4 // kv_heads, "window_length": None},
            "ffn": {"no_op": not width, "ffn_mult": multiplier, "replace_with_linear": False},
        }
        for kv_heads, multiplier, width in layers
    ]
    sizes = _TEXT | {"num_hidden_layers": len(layers), "use_cache": False}
    model = DeciLMForCausalLM(DeciLMConfig(**sizes, block_configs=blocks))
    for index, (kv_heads, _, width) in enumerate(layers):
        own = sizes | {"num_key_value_heads": kv_heads or 1, "intermediate_size": width or 1}
        layer = model.model.layers[index] = LlamaDecoderLayer(LlamaConfig(**own, attn_implementation="sdpa"), index)
        if not kv_heads:
            layer.input_layernorm, layer.self_attn = torch.nn.Identity(), _Removed()
        if not width:
            layer.post_attention_layernorm, layer.mlp = torch.nn.Identity(), _Removed()
    return model
