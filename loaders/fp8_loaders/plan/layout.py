"""What a model asks of a checkpoint. Names are the checkpoint's module or tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class LinearSlot:
    """One linear module, whose weight is [out_features, in_features]."""

    module: str
    out_features: int
    in_features: int
    bias: bool = False
    expert: int | None = None  # A group of experts' modules is loaded as one stack.
    router: bool = False  # It keeps its stored precision.
    small: bool = False  # It is not worth quantizing.


@dataclass(frozen=True, slots=True)
class ModelLayout:
    # Modules in one group read the same input, and their outputs are wanted side by side, in this order.
    linears: Mapping[str, tuple[LinearSlot, ...]]
    # Everything else, such as embeddings and norms: tensor name -> shape.
    tensors: Mapping[str, tuple[int, ...]]
    # Attention modules, which may have KV scales: module name -> KV heads.
    attentions: Mapping[str, int] = field(default_factory=dict)
    # Tensors that the model shares with another: name of the copy -> name in `tensors`.
    tied: Mapping[str, str] = field(default_factory=dict)
    # Stored tensors that the model has no use for: regular expression, searched in the name -> reason.
    unused: Mapping[str, str] = field(default_factory=dict)
    # Other spellings of these names: regular expression, searched in a stored name -> its replacement.
    renames: Mapping[str, str] = field(default_factory=dict)
    # Those of `tensors` that are held in float32, whatever the model's dtype.
    float32: frozenset[str] = frozenset()
