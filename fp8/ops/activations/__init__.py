"""What an MLP does between its two products."""

import torch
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
