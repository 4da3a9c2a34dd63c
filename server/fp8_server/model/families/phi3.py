"""Phi-3 and Phi-4, which store their projections fused."""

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
from fp8_server.model.families.reading.config import Family, ModelConfig


def phi3(config: ModelConfig) -> Architecture:
    mlp = replace(read_mlp(config), stored_fused=True)
    attention = replace(read_attention(config), stored_fused=True)
    return transformer(config, read_norm(config), with_windows(config, attention, read_window(config)), mlp)


MODEL_TYPES = {
    "phi3": Family(
        "Phi3ForCausalLM",
        phi3,
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        ignored_keys=("use_sliding_window", "max_window_layers"),
    )
}
