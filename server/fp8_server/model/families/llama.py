"""Llama, and the many models that borrow its code."""

from dataclasses import replace

from fp8_server.model.architecture import Architecture
from fp8_server.model.families.reading.common import (
    read_attention,
    read_mlp,
    read_norm,
    transformer,
    with_biases,
    with_windows,
)
from fp8_server.model.families.reading.config import Family, ModelConfig


def llama(config: ModelConfig) -> Architecture:
    mlp = replace(read_mlp(config), bias=config.flag("mlp_bias"))
    attention = with_biases(config, read_attention(config))
    return transformer(config, read_norm(config), with_windows(config, attention, None), mlp)


MODEL_TYPES = {
    "llama": Family(
        "LlamaForCausalLM",
        llama,
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
        ignored_keys=("sliding_window", "use_sliding_window", "max_window_layers"),
    )
}
