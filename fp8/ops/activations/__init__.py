"""Gates: an MLP's between its two products, and the one on attention's output."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding, as_input


def swiglu(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    """silu(gate) * up, where `gate_up` holds the two side by side."""
    if not gate_up.parts.is_cuda:
        return swiglu_torch(gate_up, dtype, rounding)
    from fp8.ops.activations import kernel

    return kernel.swiglu(gate_up, dtype, rounding)


def swiglu_torch(gate_up: Product, dtype: torch.dtype, rounding: Rounding | None) -> Activations:
    gate, up = gate_up.finish(torch.float32).chunk(2, dim=-1)
    return as_input(silu(gate) * up, dtype, rounding)


def gate_heads(attended: Tensor, qkv: Product, head_size: int, rounding: Rounding | None) -> Activations:
    """`attended` [rows, heads * size] times the sigmoid of the gates, each of which follows its query in `qkv`."""
    if not attended.is_cuda:
        return gate_heads_torch(attended, qkv, head_size, rounding)
    from fp8.ops.activations import kernel

    return kernel.gate_heads(attended, qkv, head_size, rounding)


def gate_heads_torch(attended: Tensor, qkv: Product, head_size: int, rounding: Rounding | None) -> Activations:
    gates = qkv.finish(torch.float32)[:, : 2 * attended.shape[1]].unflatten(1, (-1, 2, head_size))[:, :, 1]
    return as_input(attended * gates.flatten(1).sigmoid(), attended.dtype, rounding)
