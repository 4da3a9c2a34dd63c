"""What a load hands to the model: tensors on their device, under the names of its `ModelLayout`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8 import ScaledTensor
from fp8.numbers.scaled_tensor import Granularity


class SharedInput(NamedTuple):
    """A rank's input features begin at `start` of `total`, and each `group` of those has one computed scale."""

    start: int
    total: int
    group: int


@dataclass(frozen=True, slots=True, eq=False)
class LinearWeights:
    """One product. The five fields after `bias` are the arguments of `Fp8Linear`, and apply to FP8 weights alone."""

    weight: ScaledTensor | Tensor
    bias: Tensor | None = None
    activations: Granularity | None = None
    input_scale: Tensor | None = None
    scale_upper_bound: float | None = None
    power_of_two: bool = False
    activation_dtype: torch.dtype | None = None
    experts: int = 0  # If any, their weights lie one below the other, and `input_scale` has an entry for each.
    shared_input: SharedInput | None = None


@dataclass(frozen=True, slots=True, eq=False)
class KvScales:
    """Stored scales of one layer's keys and values: float32 [kv_heads] each."""

    key: Tensor
    value: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class LoadedWeights:
    # One entry where a group could be fused exactly, otherwise one per run of modules that could.
    linears: dict[str, tuple[LinearWeights, ...]]
    tensors: dict[str, Tensor]
    # Only the attention modules that have stored scales.
    kv_scales: dict[str, KvScales]
