"""A delta net's small weights, and where its products put each head."""

from typing import NamedTuple, Self

from torch import Tensor


class Columns(NamedTuple):
    """Where the first key head's features begin, and how far it is to the next key head's.

    A key head serves adjacent value heads. Queries, keys, values and output gates are in one product, and each value
    head's write strength and time step in another.
    """

    query: int
    key: int
    key_stride: int
    value: int
    gate: int
    value_stride: int
    step: int  # Strengths begin at 0.
    step_stride: int

    @classmethod
    def by_kind(cls, key_heads: int, key_size: int, heads: int, value_size: int) -> Self:
        keys, values = key_heads * key_size, heads * value_size
        return cls(0, keys, key_size, 2 * keys, 2 * keys + values, values // key_heads, heads, heads // key_heads)

    @classmethod
    def by_key_head(cls, key_heads: int, key_size: int, heads: int, value_size: int) -> Self:
        group = heads // key_heads
        gate = 2 * key_size + group * value_size
        stride = gate + group * value_size
        return cls(0, key_size, stride, 2 * key_size, gate, stride, group, 2 * group)


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [width, channels], oldest tap first. Channels are all queries, all keys, then all values.
    decay_rates: Tensor  # float32 [heads], negative.
    step_biases: Tensor  # float32 [heads]
    key_heads: int
    columns: Columns
