"""Ministral 3, and the multimodal wrapper that it shares with Mistral Small 3."""

from dataclasses import replace

from fp8_server.model.architecture import Architecture
from fp8_server.model.families.reading.common import (
    read_attention,
    read_mlp,
    read_norm,
    read_window,
    transformer,
    with_windows,
)
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.rope import optional_number, rope_section


def ministral3(config: ModelConfig) -> Architecture:
    mlp = read_mlp(config)
    attention = read_attention(config)
    stored = rope_section(config)
    growth = optional_number(stored, "llama_4_scaling_beta")
    trained = stored.count("original_max_position_embeddings")
    assert attention.rope
    attention = replace(attention, rope=replace(attention.rope, query_growth=growth, trained_length=trained))
    return transformer(config, read_norm(config), with_windows(config, attention, read_window(config)), mlp)


MODEL_TYPES = {
    "ministral3": Family(
        "Ministral3ForCausalLM",
        ministral3,
        {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
    ),
    "mistral3": Wrapper(
        "Mistral3ForConditionalGeneration", "mistral", r"^(model\.)?(vision_tower|multi_modal_projector)\."
    ),
}
