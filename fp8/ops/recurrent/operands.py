"""A recurrent layer as its kernels see it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8.numbers.kernels.launch import power_of_two_above
from fp8.numbers.kernels.operands import Source, load_at
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.recurrent.state import RecurrentCache
from fp8.ops.recurrent.weights import RecurrentWeights


class Net(NamedTuple):
    states: Any
    rings: Any
    journals: Any
    taps: Any
    decay_rates: Any
    step_biases: Any
    tap_biases: Any
    skips: Any
    DELTA: tl.constexpr  # Otherwise it is Mamba-2.
    HEADS: tl.constexpr
    KEY_HEADS: tl.constexpr
    GROUP: tl.constexpr
    KEY_SIZE: tl.constexpr
    VALUE_SIZE: tl.constexpr
    KEY_BLOCK: tl.constexpr  # The two sizes, padded to powers of two.
    VALUE_BLOCK: tl.constexpr
    WIDTH: tl.constexpr
    CHANNELS: tl.constexpr
    RING: tl.constexpr  # The lengths of the two rings.
    JOURNAL: tl.constexpr
    QUERY: tl.constexpr  # From here on, as in `Columns`.
    KEY: tl.constexpr
    KEY_STRIDE: tl.constexpr
    VALUE: tl.constexpr
    GATE: tl.constexpr
    VALUE_STRIDE: tl.constexpr
    STEP: tl.constexpr
    STEP_STRIDE: tl.constexpr


def padded(size: int) -> int:
    return max(power_of_two_above(size), 16)


def net_of(weights: RecurrentWeights, cache: RecurrentCache) -> Net:
    _, heads, key_size, value_size = cache.states.shape
    sizes = (heads, weights.key_heads, heads // weights.key_heads, key_size, value_size)
    rings = (cache.inputs.shape[1], 0 if cache.journal is None else cache.journal.shape[1])
    constants = (*sizes, padded(key_size), padded(value_size), *weights.convolution.shape, *rings, *weights.columns)
    small = (weights.convolution, weights.decay_rates, weights.step_biases, weights.convolution_bias, weights.skips)
    return Net(*cache, *small, *map(tl.constexpr, (weights.is_delta_net, *constants)))


@triton.jit
def value_offset(net: Net, head: tl.tensor) -> tl.tensor:
    """Of a value head's features, from `VALUE` or `GATE`."""
    return head // net.GROUP * net.VALUE_STRIDE + head % net.GROUP * net.VALUE_SIZE


@triton.jit
def ring_entry(net: Net, slot: tl.tensor, position: tl.tensor) -> tl.tensor:
    """For positions from -WIDTH on."""
    return net.rings + (slot.to(tl.int64) * net.RING + (position + net.RING) % net.RING) * net.CHANNELS


@triton.jit
def state_of(net: Net, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return net.states + (slot.to(tl.int64) * net.HEADS + head) * (net.KEY_SIZE * net.VALUE_SIZE)


@triton.jit
def load_steps(
    net: Net, steps: Source, rows: tl.tensor, head: tl.tensor, real: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For a vector of rows: the write strength and the log of the decay. Both are 0 where a row is not `real`."""
    column = head // net.GROUP * net.STEP_STRIDE + head % net.GROUP + tl.zeros_like(rows)
    raw = load_at(steps, rows, column + net.STEP, real, row_count) + tl.load(net.step_biases + head)
    # softplus. The series keeps the small steps that 1 + small would round away.
    small = tl.exp(-tl.abs(raw))
    step = tl.maximum(raw, 0.0) + tl.where(small < 0.002, small - 0.5 * small * small, tl.log(1.0 + small))
    strength = sigmoid(load_at(steps, rows, column, real, row_count)) if net.DELTA else step
    return tl.where(real, strength, 0.0), tl.where(real, step * tl.load(net.decay_rates + head), 0.0)
