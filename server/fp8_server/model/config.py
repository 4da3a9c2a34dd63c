"""The decoder's settings, read from a checkpoint's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    context_length: int
    rope: Mapping[str, Any]  # In transformers 5's spelling: rope_type, rope_theta and the type's own keys.
    windows: tuple[int | None, ...]  # Per layer: how many positions a token attends to, itself included.
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    fused_on_disk: bool
    dtype: str | None
