"""A recurrent layer's small weights, and where its products put each head."""

from typing import NamedTuple, Self

from torch import Tensor


class Columns(NamedTuple):
    """Where the first key head's features begin, and how far it is to the next key head's.

    A key head serves adjacent value heads. Queries, keys, values and output gates are in one product. Each value
    head's time step is in the same one in Mamba-2, and with its write strength in another in the delta net.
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

    @classmethod
    def of_mamba(cls, key_heads: int, key_size: int, heads: int, value_size: int) -> Self:
        """Gates, values, keys, queries, time steps."""
        keys, values = key_heads * key_size, heads * value_size
        key, step = 2 * values, 2 * (values + keys)
        return cls(key + keys, key, key_size, values, 0, values // key_heads, step, heads // key_heads)


class RecurrentWeights(NamedTuple):
    convolution: Tensor  # [width, channels], oldest tap first. Channels are all queries, all keys, then all values.
    decay_rates: Tensor  # float32 [heads], negative.
    step_biases: Tensor  # float32 [heads]
    key_heads: int
    columns: Columns
    convolution_bias: Tensor | None = None  # [channels]
    skips: Tensor | None = None  # Mamba-2's D, float32 [heads]: how much of a value is added to what its token reads.

    @property
    def is_delta_net(self) -> bool:
        return self.skips is None
