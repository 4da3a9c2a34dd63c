"""The text of Qwen2.5-VL and Qwen3-VL, which computes as Qwen2.5 and Qwen3 do."""

from fp8_server.model.architecture import Architecture
from fp8_server.model.families.qwen import qwen2, qwen3, qwen3_moe
from fp8_server.model.families.reading.config import Family, ModelConfig, Wrapper
from fp8_server.model.families.reading.rope import skip_mrope


def qwen2_5_vl(config: ModelConfig) -> Architecture:
    skip_mrope(config)
    return qwen2(config)


def qwen3_vl(config: ModelConfig) -> Architecture:
    _read_third_generation(config)
    return qwen3(config)


def qwen3_vl_moe(config: ModelConfig) -> Architecture:
    _read_third_generation(config)
    config.require(config.flag("norm_topk_prob"), "norm_topk_prob", "This family always renormalizes.")
    return qwen3_moe(config)


def _read_third_generation(config: ModelConfig) -> None:
    skip_mrope(config)
    config.require(not config.flag("use_sliding_window"), "use_sliding_window", "This family has no sliding window.")


_SECOND = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "rope_theta": 1e6}
_SECOND |= {"sliding_window": 4096, "max_window_layers": 80}
_THIRD = {"max_position_embeddings": 128000, "rms_norm_eps": 1e-6, "rope_theta": 5e5}
_DENSE = _THIRD | {"num_key_value_heads": 32, "head_dim": 128}
_SPARSE = _THIRD | {"num_key_value_heads": 16, "norm_topk_prob": True}
_SPARSE |= {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
_IGNORED = ("sliding_window", "max_window_layers", "intermediate_size")
_VISION = r"^(model\.)?visual\."
MODEL_TYPES = {
    "qwen2_5_vl_text": Family("Qwen2_5_VLForConditionalGeneration", qwen2_5_vl, _SECOND, _IGNORED),
    "qwen3_vl_text": Family("Qwen3VLForConditionalGeneration", qwen3_vl, _DENSE, _IGNORED),
    "qwen3_vl_moe_text": Family("Qwen3VLMoeForConditionalGeneration", qwen3_vl_moe, _SPARSE, _IGNORED),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", _VISION),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text", _VISION),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", _VISION),
}
