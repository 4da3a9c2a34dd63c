"""The shapes of large models, and checkpoints that have their headers and no weights."""

import json
import math
from pathlib import Path
from typing import Any

from fp8_loaders.plan.layout import ModelLayout

BLOCK = 128
_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}


def _model(model_type: str, layers: int, hidden: int, heads: int, kv_heads: int, vocab: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab}
    return sizes | {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads}


def _experts(count: int, size: int, key: str = "n_routed_experts", dense_size: int | None = None) -> dict[str, Any]:
    return {key: count, "moe_intermediate_size": size, "num_experts_per_tok": 8, "intermediate_size": dense_size}


def _qwen3_5(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, *experts: int) -> dict[str, Any]:
    config = _model("qwen3_5_moe_text", layers, hidden, heads, kv_heads, 248320) | _experts(*experts, "num_experts")
    return config | {"linear_num_value_heads": value_heads, "shared_expert_intermediate_size": experts[1]}


def _nemotron(pattern: str, hidden: int, heads: int, mamba_heads: int, size: int) -> dict[str, Any]:
    config = _model("nemotron_h", len(pattern), hidden, heads, 2, 131072) | _experts(512, size, dense_size=size)
    config |= {"moe_latent_size": hidden // 4, "moe_shared_expert_intermediate_size": 2 * size}
    return config | {"hybrid_override_pattern": pattern, "mamba_num_heads": mamba_heads}


def _gemma4(layers: int, hidden: int, heads: int, kv_heads: int, inner: int) -> dict[str, Any]:
    config = _model("gemma4_text", layers, hidden, heads, kv_heads, 262144) | {"intermediate_size": inner}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": kv_heads // 4}
    return config | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}


_HEAD = {"head_dim": 128}
_YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}}
_DEEPSEEK = _model("deepseek_v3", 61, 7168, 128, 128, 129280) | _experts(256, 2048, dense_size=18432)
_GLM_5 = _model("glm_moe_dsa", 78, 6144, 64, 64, 154880) | _experts(256, 2048, dense_size=12288)
_LAGUNA = _model("laguna", 48, 3072, 48, 8, 100352) | _experts(256, 1024, "num_experts", 12288) | _HEAD
_LAGUNA |= {"layer_types": ["full_attention", *["sliding_attention"] * 3] * 12, "sliding_window": 512}
_LAGUNA |= {"num_attention_heads_per_layer": [48, 72, 72, 72] * 12, "shared_expert_intermediate_size": 1024}
_LAGUNA |= {"mlp_layer_types": ["dense"] + ["sparse"] * 47, "gating": "per-head"}
_GLM_4 = _HEAD | {"attention_bias": True}
# Only what sets the sizes of weights and caches. The rest is left to each family's defaults.
MODELS = {
    "Llama-3.1-8B": _model("llama", 32, 4096, 32, 8, 128256) | {"intermediate_size": 14336},
    "Llama-3.1-70B": _model("llama", 80, 8192, 64, 8, 128256) | {"intermediate_size": 28672},
    "Llama-3.1-405B": _model("llama", 126, 16384, 128, 8, 128256) | {"intermediate_size": 53248},
    "Devstral-2-123B": _model("ministral3", 88, 12288, 96, 8, 131072) | _YARN | {"intermediate_size": 28672},
    "Mistral-Small-4-119B": _model("mistral4", 36, 4096, 32, 32, 131072) | _experts(128, 2048) | _YARN,
    "Qwen3-30B-A3B": _model("qwen3_moe", 48, 2048, 32, 4, 151936) | _experts(128, 768, "num_experts") | _HEAD,
    "Qwen3-235B-A22B": _model("qwen3_moe", 94, 4096, 64, 4, 151936) | _experts(128, 1536, "num_experts") | _HEAD,
    "Qwen3-Coder-480B": _model("qwen3_moe", 62, 6144, 96, 8, 151936) | _experts(160, 2560, "num_experts") | _HEAD,
    "Qwen3-Next-80B": _qwen3_5(48, 2048, 16, 2, 32, 512, 512) | {"model_type": "qwen3_next", "vocab_size": 151936},
    "Qwen3.5-27B": _model("qwen3_5_text", 64, 5120, 24, 4, 248320)
    | {"intermediate_size": 17408, "linear_num_value_heads": 48},
    "Qwen3.5-35B-A3B": _qwen3_5(40, 2048, 16, 2, 32, 256, 512),
    "Qwen3.5-122B-A10B": _qwen3_5(48, 3072, 32, 2, 64, 256, 1024),
    "Qwen3.5-397B-A17B": _qwen3_5(60, 4096, 32, 2, 64, 512, 1024),
    "Qwen3.8-2.4T-A95B": _qwen3_5(92, 8192, 64, 4, 128, 512, 2048),
    "Gemma-4-26B-A4B": _gemma4(30, 2816, 16, 8, 2112)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma-4-31B": _gemma4(60, 5376, 32, 16, 21504),
    "GLM-4.5-Air": _model("glm4_moe", 46, 4096, 96, 8, 151552) | _experts(128, 1408, dense_size=10944) | _GLM_4,
    "GLM-4.7": _model("glm4_moe", 92, 5120, 96, 8, 151552)
    | _experts(160, 1536, dense_size=12288)
    | _GLM_4
    | {"first_k_dense_replace": 3, "use_qk_norm": True},
    "GLM-5": _GLM_5,
    "GLM-5.2": _GLM_5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "MiniMax-M2": _model("minimax_m2", 62, 3072, 48, 8, 200064) | {"num_local_experts": 256, "intermediate_size": 1536},
    "Laguna-S-2.1": _LAGUNA,
    "Nemotron-3-Nano-30B": _nemotron("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", 2688, 32, 64, 1856)
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_latent_size": None},
    "Nemotron-3-Super-120B": _nemotron("ME" * 40 + "*" * 8, 4096, 32, 128, 2688),
    "Nemotron-3-Ultra-550B": _nemotron("ME" * 48 + "*" * 12, 8192, 64, 256, 5120),
    "DeepSeek-V3, R1": _DEEPSEEK,
    "DeepSeek-V3.2": _DEEPSEEK | {"model_type": "deepseek_v32"},
    "Kimi-K2": _model("kimi_k2", 61, 7168, 64, 64, 163840)
    | _experts(384, 2048, dense_size=18432)
    | {"first_k_dense_replace": 1},
}


def write_hollow_checkpoint(folder: Path, config: dict[str, Any], layout: ModelLayout) -> None:
    """A sparse file, with block scales for all that `quantize` would round."""
    tensors = {name: ("BF16", shape) for name, shape in layout.tensors.items()}
    for slot in (slot for group in layout.linears.values() for slot in group):
        shape = (slot.out_features, slot.in_features)
        quantized = not (slot.router or slot.small or slot.module == "lm_head")
        tensors[f"{slot.module}.weight"] = ("F8_E4M3" if quantized else "BF16", shape)
        if quantized:
            tensors[f"{slot.module}.weight_scale_inv"] = ("F32", tuple(-(-size // BLOCK) for size in shape))
        if slot.bias:
            tensors[f"{slot.module}.bias"] = ("BF16", shape[:1])
    header, end = {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: item[1][0]):
        size = math.prod(shape) * _BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
