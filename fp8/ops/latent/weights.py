"""What a layer of latent attention computes with, besides its products."""

from dataclasses import dataclass

from torch import Tensor

from fp8.numbers.scaled_tensor import ScaledTensor
from fp8.ops.rope import Rotary

# Queries of this many heads read the cache together.
HEADS_AT_ONCE = 16
# The indexer scores as many rows at a time as fit in this.
MOST_SCORE_BYTES = 512 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Heads:
    """One rank's heads. A query is `key_size` plain features, and then those that RoPE turns."""

    count: int
    key_size: int
    value_size: int
    expansion: ScaledTensor | Tensor  # [count * (key_size + value_size), latent]: a head's key, then its value.
    rotary: Rotary
    score_scale: float


@dataclass(frozen=True, slots=True, eq=False)
class IndexHeads:
    """The indexer's heads, which share one key. RoPE turns the first features of each."""

    count: int
    kept: int  # How many tokens a query attends to.
    key_gains: Tensor  # These three are those of the key's LayerNorm.
    key_biases: Tensor
    eps: float
    rotary: Rotary


def padded(size: int) -> int:
    """As the kernels' products need it."""
    return max(1 << (size - 1).bit_length(), 16)


def table_heads(heads: int) -> int:
    """The KV heads to build a step's tables for. A program here takes the room of four of ordinary attention's."""
    return 4 * -(-heads // HEADS_AT_ONCE)
