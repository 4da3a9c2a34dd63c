"""The families with latent attention: DeepSeek-V3 and V3.2, Kimi K2, Mistral Small 4 and GLM-5."""

from collections.abc import Sequence
from dataclasses import replace

from fp8.ops.rope import Pairing
from fp8_server.model.architecture import Architecture
from fp8_server.model.blocks.latent import LatentAttention
from fp8_server.model.families.reading.common import layer_count, read_norm, transformer
from fp8_server.model.families.reading.config import Family, ModelConfig
from fp8_server.model.families.reading.experts import after_dense_layers, read_experts
from fp8_server.model.families.reading.latent import read_latent_attention, read_pairing, with_indexer
from fp8_server.model.families.reading.rope import optional_number, rope_section


def deepseek_v3(config: ModelConfig) -> Architecture:
    return _with_experts(config, [read_latent_attention(config)] * layer_count(config))


def deepseek_v32(config: ModelConfig) -> Architecture:
    attention = with_indexer(config, read_latent_attention(config), Pairing.HALVES)
    return _with_experts(config, [attention] * layer_count(config))


def glm_moe_dsa(config: ModelConfig) -> Architecture:
    is_float32 = config.text("moe_router_dtype", "float32") == "float32"
    config.require(is_float32, "moe_router_dtype", "Routers always sum in float32.")
    full = with_indexer(config, read_latent_attention(config), read_pairing(config, "indexer_rope_interleave"))
    shared = replace(full, indexer=None)
    return _with_experts(config, [full if own else shared for own in _layers_with_own_indexer(config)])


def mistral4(config: ModelConfig) -> Architecture:
    attention = read_latent_attention(config, states_share=True)
    stored = rope_section(config)
    growth = optional_number(stored, "llama_4_scaling_beta")
    rope = replace(attention.rope, query_growth=growth, trained_length=stored.count("original_max_position_embeddings"))
    return _with_experts(config, [replace(attention, rope=rope)] * layer_count(config), sigmoid=False)


def _with_experts(config: ModelConfig, attentions: Sequence[LatentAttention], *, sigmoid: bool = True) -> Architecture:
    mlps = after_dense_layers(config, read_experts(config, sigmoid=sigmoid))
    return transformer(config, read_norm(config), attentions, mlps)


def _layers_with_own_indexer(config: ModelConfig) -> list[bool]:
    """Three spellings, of which the first that is given holds."""
    count = layer_count(config)
    every = config.count("index_topk_freq", 1, least=0) or 1
    offset = config.count("index_skip_topk_offset", 2, least=0)
    stated = [key for key in ("indexer_types", "index_topk_pattern") if config.has(key)]
    if not stated:
        key, kinds = "index_skip_topk_offset", ["S" if max(n + 1 - offset, 0) % every else "F" for n in range(count)]
    else:
        key = stated[0]
        kinds = list(config.text(key) if isinstance(config.get(key), str) else config.texts(key))
    if len(kinds) != count or not set(kinds) <= {"full", "shared", "F", "S"} or kinds[0] in ("shared", "S"):
        raise config.refuse(key, f"It must make each of {count} layers full or shared, and the first one full.")
    return [kind in ("full", "F") for kind in kinds]


_V3 = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "first_k_dense_replace": 3}
_V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_V3 |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
_V32 = _V3 | {"max_position_embeddings": 163840, "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
_GLM = _V32 | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "index_n_heads": 32}
_GLM |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}
_MISTRAL = _V3 | {"max_position_embeddings": 1048576, "first_k_dense_replace": 0}
_MISTRAL |= {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "n_routed_experts": 128}
_MISTRAL |= {"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
# transformers derives the first two from the sizes above. The others concern training and draft layers.
_IGNORED = ("head_dim", "qk_head_dim", "seq_aux", "num_mtp_layers", "index_share_for_mtp_iteration")
MODEL_TYPES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3, _V3, _IGNORED),
    "kimi_k2": Family("DeepseekV3ForCausalLM", deepseek_v3, _V3, _IGNORED),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", deepseek_v32, _V32, _IGNORED),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", glm_moe_dsa, _GLM, _IGNORED),
    "mistral4": Family("Mistral4ForCausalLM", mistral4, _MISTRAL, _IGNORED),
}
