"""What every backend is told, and what it provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8.numbers.hardware import Hardware
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor

# Up to here a product is bound by reading the weight, which Triton does fastest: see benchmarks/gemm.py.
FEW_ROWS = 32
# A 16-bit weight with at most so many outputs, such as a router's, runs on our kernel: cuBLAS is slow at odd sizes, and
# cannot start while the kernel before it runs.
NARROW = 1025
VECTOR_SCALES = ("tensor", "row")
Input = TypeVar("Input", bound=Activations)


@dataclass(frozen=True, slots=True)
class ProductSpec:
    """Everything about a layer that decides which backends can run it."""

    out_features: int
    in_features: int
    weight_dtype: torch.dtype
    weight_granularity: Granularity
    activations: Granularity | None  # A stored input scale is "tensor"; None is weight-only.
    activation_dtype: torch.dtype
    dtype: torch.dtype  # Of the layer's input and output.
    experts: int = 0  # If any, the sizes are those of one expert in a stack.
    batch_invariant: bool = False  # Whether a row's bits must not depend on the other rows, or on their number.
    sums_in_order: bool = False  # Whether Triton adds its tiles along K one after another, as cuBLAS does.

    @property
    def vector_scaled(self) -> bool:
        """Whether no scale changes along the summed axis."""
        return self.weight_granularity in VECTOR_SCALES and self.activations in VECTOR_SCALES

    @property
    def block_scaled(self) -> bool:
        """Whether it has the one block layout that the vendors' libraries implement."""
        return self.weight_granularity == (128, 128) and self.activations == (1, 128)


class Backend(ABC, Generic[Input]):
    """One weight, ready to be multiplied by. Its `refusal` keeps inputs of another type away."""

    def __init__(self, spec: ProductSpec, weight: ScaledTensor, bias: Tensor | None) -> None:
        self.spec = spec
        self.weight = weight
        self.bias = bias

    @staticmethod
    @abstractmethod
    def refusal(spec: ProductSpec, hardware: Hardware) -> str | None:
        """Why it cannot run such a layer, or None."""

    @staticmethod
    def multiples(spec: ProductSpec) -> tuple[int, int]:
        """What N and K must be multiples of. Other sizes run padded, at the cost of a copy for every product."""
        return 1, 1

    @abstractmethod
    def multiply(self, x: Input) -> Product:
        """x [M, K] times the transposed weight, plus the bias."""

    def precede(self, weight: Tensor) -> None:
        """A hint that the next product will soon read `weight`."""


def padded(tensor: ScaledTensor, row_multiple: int, col_multiple: int) -> ScaledTensor:
    """`tensor` grown with zeros to the given multiples."""
    rows, cols = tensor.data.shape
    more_rows, more_cols = -rows % row_multiple, -cols % col_multiple
    if not more_rows and not more_cols:
        return tensor
    data = pad(tensor.data.view(torch.uint8), (0, more_cols, 0, more_rows)).view(tensor.data.dtype)
    if tensor.granularity == "tensor":
        return ScaledTensor(data, tensor.scale)
    block_rows, block_cols = tensor.block_shape or (1, data.shape[1])
    grid_rows, grid_cols = -(-data.shape[0] // block_rows), -(-data.shape[1] // block_cols)
    scale = pad(tensor.scale, (0, grid_cols - tensor.scale.shape[1], 0, grid_rows - tensor.scale.shape[0]), value=1.0)
    return ScaledTensor(data, scale, tensor.block_shape)
