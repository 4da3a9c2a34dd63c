"""Small random models of the families with latent attention."""

from transformers import Mistral4ForCausalLM

from exports import GROUPED, random_model

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "mscale_all_dim": 1.0}
_DENSE = GROUPED | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "max_position_embeddings": 128}
_DENSE |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 32}
# With few heads, many tokens would tie at a score of zero, and transformers breaks ties in no fixed way.
_SPARSE = _DENSE | {"index_topk": 20, "index_n_heads": 24, "index_head_dim": 32}
_MISTRAL_ROPE = _YARN | {"mscale": 1.0, "llama_4_scaling_beta": 0.3, "rope_theta": 10000.0}
LATENT_MODELS = {
    "deepseek-v3": ("deepseek_v3", _DENSE | {"rope_parameters": _YARN | {"mscale": 0.7}}),
    "deepseek-v3-plain-queries": (
        "deepseek_v3",
        _DENSE | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "deepseek-v3.2": ("deepseek_v32", _SPARSE | {"rope_parameters": _YARN | {"mscale": 1.0}}),
    "glm-5": ("glm_moe_dsa", _SPARSE | {"indexer_types": ["full", "shared"], "attention_bias": True}),
    "mistral4": ("mistral4", _DENSE | {"first_k_dense_replace": 0, "rope_parameters": _MISTRAL_ROPE}),
}


def latent_model(name):
    """transformers' automatic classes know Mistral 4 only inside its wrapper."""
    model_type, settings = LATENT_MODELS[name]
    return random_model(model_type, Mistral4ForCausalLM if model_type == "mistral4" else None, **settings)
