"""Rotary position embeddings, and their tables."""

import math
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from fp8.ops.rope import Pairing, Rotary


class Scaling(StrEnum):
    """How frequencies are slowed for a longer context, under config.json's names."""

    NONE = "default"
    LINEAR = "linear"
    LLAMA3 = "llama3"
    YARN = "yarn"


@dataclass(frozen=True, slots=True)
class Rope:
    size: int  # The features of a head that rotate.
    theta: float
    scaling: Scaling = Scaling.NONE
    factor: float = 1.0
    trained_length: int = 0
    # Turns in the trained length. Those with fewer than the first are slowed in full; past the second not at all.
    turns: tuple[float, float] = (1.0, 32.0)
    whole_pairs: bool = True  # Whether YaRN's ramp begins and ends at a whole pair of features.
    gain: float = 1.0  # On cosines and sines.
    query_growth: float = 0.0  # Queries are multiplied by 1 + this * ln(1 + position // trained_length).
    pairing: Pairing = Pairing.HALVES
    turning_pairs: int | None = None  # If only so many turn: the fastest of the `size` / 2.


def rotary_tables(rope: Rope, positions: int, device: torch.device) -> Rotary:
    # In float32 throughout, as the models were trained: exact angles would differ from those at far positions.
    pairs = torch.arange(rope.size // 2, dtype=torch.float32, device="cpu")
    frequencies = 1.0 / rope.theta ** (2 * pairs / rope.size)
    if rope.scaling != Scaling.NONE:
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, _stretched_share(rope, pairs, frequencies))
    places = torch.arange(positions, dtype=torch.float32, device="cpu")
    angles = torch.outer(places, frequencies[: rope.turning_pairs])
    table = torch.cat((angles.cos(), angles.sin()), dim=1).mul_(rope.gain).to(device)
    if not rope.query_growth:
        return Rotary(table, None, rope.pairing)
    query_gains = 1 + rope.query_growth * torch.log1p(places // rope.trained_length)
    return Rotary(table, query_gains.to(device), rope.pairing)


def _stretched_share(rope: Rope, pairs: Tensor, frequencies: Tensor) -> Tensor:
    """For each pair of features, 0 if it keeps its frequency and 1 if it is slowed by the whole factor."""
    if rope.scaling == Scaling.LINEAR:
        return torch.ones_like(frequencies)
    few, many = rope.turns
    if rope.scaling == Scaling.LLAMA3:
        turns = frequencies * (rope.trained_length / math.tau)
        return ((many - turns) / ((many - few) or 1e-6)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(rope.trained_length / (times * math.tau), rope.theta)

    first, last = pair_that_turns(many), pair_that_turns(few)
    if rope.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    return ((pairs - first) / ((last - first) or 1e-3)).clamp(0, 1)
