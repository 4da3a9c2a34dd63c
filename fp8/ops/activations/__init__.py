"""Functions of single values: an MLP's activation, the gate on a block's output, and the cap on logits."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, as_input


class Function(StrEnum):
    SILU = "silu"
    GELU = "gelu"  # In its tanh form.
    SQUARED_RELU = "squared_relu"
    SIGMOID = "sigmoid"
    SOFTPLUS = "softplus"

    def apply(self, x: Tensor) -> Tensor:
        match self:
            case Function.SILU:
                return silu(x)
            case Function.GELU:
                return gelu(x, approximate="tanh")
            case Function.SQUARED_RELU:
                return x.relu().square_()
            case Function.SIGMOID:
                return x.sigmoid()
            case Function.SOFTPLUS:
                return softplus(x)


class Activation(NamedTuple):
    """If it is `gated`, its input holds gate and up side by side, and its result is function(gate) * up."""

    function: Function
    gated: bool = True


SWIGLU = Activation(Function.SILU)
GEGLU = Activation(Function.GELU)
SQUARED_RELU = Activation(Function.SQUARED_RELU, gated=False)


class Gates(NamedTuple):
    """Where the gates of each head lie in a product."""

    function: Function
    head_size: int
    first: int  # The column of the first head's gates.
    stride: int  # From one head's to the next's.
    one_per_head: bool = False  # Otherwise there is one for each feature.


def activate(x: Product, activation: Activation, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    if not x.parts.is_cuda:
        return activate_torch(x, activation, dtype, rounding)
    from fp8.ops.activations import kernel

    return kernel.activate(x, activation, dtype, rounding)


def activate_torch(x: Product, activation: Activation, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    values = x.finish(torch.float32)
    if not activation.gated:
        return as_input(activation.function.apply(values), dtype, rounding)
    gate, up = values.chunk(2, dim=-1)
    return as_input(activation.function.apply(gate) * up, dtype, rounding)


def swiglu(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    return activate(gate_up, SWIGLU, dtype, rounding)


def gate_heads(heads: Tensor, product: Product, gates: Gates, rounding: Rounding | None) -> Activations:
    """`heads` [rows, heads * size] times the function of their gates."""
    if not heads.is_cuda:
        return gate_heads_torch(heads, product, gates, rounding)
    from fp8.ops.activations import kernel

    return kernel.gate_heads(heads, product, gates, rounding)


def gate_heads_torch(heads: Tensor, product: Product, gates: Gates, rounding: Rounding | None) -> Activations:
    by_head = heads.unflatten(1, (-1, gates.head_size))
    width = 1 if gates.one_per_head else gates.head_size
    values = product.finish(torch.float32)[:, gates.first :].unfold(1, width, gates.stride)[:, : by_head.shape[1]]
    return as_input((by_head * gates.function.apply(values)).flatten(1), heads.dtype, rounding)


def soft_cap(x: Product, gain: float, cap: float) -> Tensor:
    """cap * tanh(gain * x / cap), in float32."""
    if not x.parts.is_cuda:
        return soft_cap_torch(x, gain, cap)
    from fp8.ops.activations import kernel

    return kernel.soft_cap(x, gain, cap)


def soft_cap_torch(x: Product, gain: float, cap: float) -> Tensor:
    return (x.finish(torch.float32) * (gain / cap)).tanh_().mul_(cap)
