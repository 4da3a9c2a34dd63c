"""The table of rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8_server.model.config import DecoderConfig


def rotary_table(config: DecoderConfig, positions: int) -> Tensor:
    """float32 [positions, head_size] on the CPU: cosines in the first half of a row, sines in the second."""
    rope = config.rope
    # In float32 throughout, as the models were trained: exact angles would differ from those at far positions.
    pairs = torch.arange(config.head_size // 2, dtype=torch.float32, device="cpu")
    frequencies = 1.0 / rope["rope_theta"] ** (2 * pairs / config.head_size)
    if rope["rope_type"] != "default":
        frequencies = torch.lerp(frequencies, frequencies / rope["factor"], _stretched_share(rope, pairs, frequencies))
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device="cpu"), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(_attention_factor(rope))


def _stretched_share(rope: Mapping[str, Any], pairs: Tensor, frequencies: Tensor) -> Tensor:
    """For each pair of features, 0 if it keeps its frequency and 1 if it is slowed by the whole factor."""
    if rope["rope_type"] == "linear":
        return torch.ones_like(frequencies)
    trained = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        turns = frequencies * (trained / math.tau)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        return ((high - turns) / ((high - low) or 1e-6)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(trained / (times * math.tau), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
    return ((pairs - first) / ((last - first) or 1e-3)).clamp(0, 1)


def _attention_factor(rope: Mapping[str, Any]) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    if "attention_factor" in rope:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1.0))
    if "mscale" in rope and "mscale_all_dim" in rope:
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
