"""The keys of config.json that a family did not read: each is skipped by a rule, refused, or named in a warning."""

import re
from collections.abc import Collection
from types import MappingProxyType

from fp8_server.model.families.reading.config import ModelConfig

# Reason -> a regular expression for whole keys.
HARMLESS = MappingProxyType(
    {
        "describes the file": r"_.*|.*_version|architectures|auto_map|model_name|(torch_)?dtype|is_llama_config",
        "is read by the loader": r"(quantization|compression)_config|expert_dtype|num_nextn_predict_layers",
        "describes a drafter": r"mtp_.*",
        "names a token": r".*_token_(ids?|index)|tokenizer_class",
        "matters only in training": r".*(dropout|pdrop|aux_loss|jitter).*|initializer_range|pretraining_tp|unsloth_.*",
        "sets up another program": r"use_cache|output_(attentions|hidden_states|router_logits)|return_dict|id2label"
        r"|label2id|problem_type|chunk_size_feed_forward|is_encoder_decoder|transformers\.js_config|ep_size"
        r"|cache_implementation",
        "shows in the stored tensors": r"(attention|mlp|lm_head|use)_bias",
        "matters only beside a count of experts": r"num_experts_per_tok|moe_intermediate_size|norm_topk_prob"
        r"|decoder_sparse_step|mlp_only_layers",
        "matters only where RoPE is scaled": r"original_max_position_embeddings|max_position_embeddings",
    }
)
_MEDIA = r".*(image|video|vision|audio|sound|img_|vit_|projector|spatial|mm_).*"
_MEDIA += r"|downsample_ratio|patch_size|ps_version|use_thumbnail|norm_(mean|std)|template|max_sequence_length"
_MEDIA += r"|out_hidden_size"
# What other families compute -> the keys that ask for it, unless they are null, false or 0.
FEATURES = MappingProxyType(
    {
        "A mixture of experts": r"num_(local_)?experts|n_routed_experts|enable_moe_block|top_k_experts",
        "A shared expert": r"(moe_)?shared_(expert_)?intermediate_size|n_shared_experts",
        "A latent space for experts": r"moe_latent_size",
        "That kind of routing": r"n_group|topk_(group|method)|routed_scaling_factor|scoring_func|use_routing_bias"
        r"|moe_router_dtype"
        r"|moe_(routed_scaling_factor|apply_router_weight_on_input)",
        "Dense layers among those with experts": r"first_k_dense_replace|moe_layer_freq|mlp_layer_types",
        "Latent attention": r"(q|kv)_lora_rank|qk_(nope|rope)_head_dim|v_head_dim",
        "Sparse attention": r"index_(topk(_freq|_pattern)?|n_heads|head_dim|skip_topk_offset)|indexer_\w+",
        "A recurrent layer": r"linear_(conv|key|value|num)_.*|full_attention_interval|hybrid_override_pattern|mamba_.*"
        r"|attn_type_list|layers_block_type|ssm_state_size|n_groups|conv_kernel|use_conv_bias|time_step_limit",
        "Nemotron's kind of layer": r"mlp_hidden_act|layer_norm_epsilon|attention_head_dim",
        "A sliding window": r"(use_)?sliding_window(_pattern)?|max_window_layers|layer_types|attention_chunk_size",
        "Attention that differs by layer": r"(full|sliding)_attention|global_head_dim|num_kv_shared_layers"
        r"|rope_local_base_freq|no_rope_layers|block_configs|per_layer_config|num_global_key_value_heads"
        r"|num_attention_heads_per_layer|layer_rope_theta",
        "Attention to later tokens": r"use_bidirectional_attention",
        "Gemma's kind of layer": r"hidden_activation|attention_k_eq_v|use_double_wide_mlp|post_norm_eps",
        "RoPE over part of a head": r"rotary_(dim|pct)",
        "That kind of RoPE": r"mrope_section|rope_interleaved?|long_factor",
        "Scaling of queries by position": r"llama_4_scaling(_beta)?|attn_temperature_tuning",
        "Soft-capping": r"(attn|final|moe_router)_logit_softcapping",
        "Clipping of queries, keys and values": r"clip_qkv",
        "Dual chunk attention": r"dual_chunk_attention_config",
        "A norm of queries and keys": r"use_qk_norm|qk_layernorm|qk_norm_type",
        "A gate on a mixer's output": r"attn_output_gate|output_gate_type|gating(_types)?",
        "A constant multiplier": r"query_pre_attn_scalar|(attention|embedding|residual|output)_multiplier"
        r"|logits_scaling|qk_scale_factor",
        "Embeddings for each layer": r"(hidden|vocab)_size_per_layer_input",
    }
)


def describes_media(key: str) -> bool:
    return bool(re.fullmatch(_MEDIA, key))


def account_for_keys(config: ModelConfig, ignored: Collection[str] = (), *, wraps: bool = False) -> tuple[str, ...]:
    """Adds the refusals to `config.problems`, and returns the warnings."""
    harmless = "|".join([*HARMLESS.values(), _MEDIA] if wraps else HARMLESS.values())
    warnings = []
    for key in [key for key in config.values if key not in config.read and key not in ignored]:
        if feature := next((feature for feature, keys in FEATURES.items() if re.fullmatch(keys, key)), None):
            config.require(not config.values[key], key, f"{feature} is not supported in this family.")
        elif config.values[key] is not None and not re.fullmatch(harmless, key):
            warnings.append(f"{config.where}{key} is not a key that the server knows, and has no effect.")
    if not wraps:
        warnings += [warning for section in config.subsections.values() for warning in account_for_keys(section)]
    return tuple(warnings)
