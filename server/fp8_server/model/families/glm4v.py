"""The text of GLM-4.1V to 4.6V and Glyph, dense or with experts."""

from dataclasses import replace

from fp8.ops.rope import Pairing
from fp8_server.model.architecture import After, Architecture, Branch
from fp8_server.model.families.glm4_moe import DEFAULTS, glm4_moe
from fp8_server.model.families.reading.common import decoder, layer_count, read_attention, read_mlp, read_norm
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.rope import skip_mrope


def glm4v(config: ModelConfig) -> Architecture:
    skip_mrope(config)
    norm = read_norm(config)
    mlp = replace(read_mlp(config), stored_fused=True)
    attention = read_attention(config, partial_rope=True)
    assert attention.rope
    attention = replace(attention, rope=replace(attention.rope, pairing=Pairing.NEIGHBOURS), qkv_bias=True)
    layer = (
        Branch("input_layernorm", norm, attention, After("post_self_attn_layernorm", norm)),
        Branch("post_attention_layernorm", norm, mlp, After("post_mlp_layernorm", norm)),
    )
    return decoder(config, [layer] * layer_count(config), norm)


def glm4v_moe(config: ModelConfig) -> Architecture:
    skip_mrope(config)
    return glm4_moe(config)


_DENSE = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "num_key_value_heads": 2}
_SPARSE = DEFAULTS | {"max_position_embeddings": 65536, "attention_bias": True}
_VISION = r"^(model\.)?visual\."
MODEL_TYPES = {
    "glm4v_text": Family("Glm4vForConditionalGeneration", glm4v, _DENSE),
    "glm4v_moe_text": Family("Glm4vMoeForConditionalGeneration", glm4v_moe, _SPARSE),
    "glm4v": Wrapper("Glm4vForConditionalGeneration", "glm4v_text", _VISION),
    "glm46v": Wrapper("Glm46VForConditionalGeneration", "glm4v_text", _VISION),
    "glm4v_moe": Wrapper("Glm4vMoeForConditionalGeneration", "glm4v_moe_text", _VISION),
}
