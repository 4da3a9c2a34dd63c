"""GLM-4.5 to 4.7."""

from dataclasses import replace

from fp8_server.model.architecture import Architecture
from fp8_server.model.families.reading.common import read_attention, read_norm, transformer
from fp8_server.model.families.reading.config import Family, ModelConfig
from fp8_server.model.families.reading.experts import after_dense_layers, read_experts


def glm4_moe(config: ModelConfig) -> Architecture:
    norm = read_norm(config)
    attention = replace(
        read_attention(config, partial_rope=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm=norm if config.flag("use_qk_norm") else None,
    )
    mlps = after_dense_layers(config, read_experts(config))
    return transformer(config, norm, [attention] * len(mlps), mlps)


DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
DEFAULTS |= {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 1408}
DEFAULTS |= {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "topk_group": 1}
MODEL_TYPES = {"glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe, DEFAULTS, ("num_mtp_layers",))}
