"""What a dialect tells the planner. Stored dtypes decide which layers are FP8; this says how those are meant."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import permutations

import torch

from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.errors import CheckpointError

EVERY_MODULE = re.compile("")
# transformers saves a multimodal model's text layers under one of these, while configs name them by the other.
_WRAPPED_BODIES = ("language_model.model.", "model.language_model.")
USE_FP8 = "Use an FP8 or 16-bit checkpoint of this model."


@dataclass(frozen=True, slots=True)
class Scheme:
    weights: Granularity | None  # None: per tensor or per row, as the stored scale's shape says.
    activations: Granularity | None  # None: weight-only.
    static: bool = False  # Activations have one stored scale.
    upper_bound: float | None = None
    power_of_two: bool = False  # Computed scales round up to one, and stored scales may be exponent bytes.
    activation_dtype: torch.dtype | None = None  # None: the weight's format.


MX_GROUP = 32
# A power of two, stored as its exponent, for each 32 values along a row.
MXFP8 = Scheme((1, MX_GROUP), (1, MX_GROUP), power_of_two=True)


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    schemes: tuple[tuple[re.Pattern[str], Scheme], ...] = ()  # The first that matches a module's name applies.
    ignore: tuple[str, ...] = ()  # What the config says stayed in 16 bits; only a cross-check.
    declares_kv_scales: bool = False
    implied_kv_scale: float | None = None  # For a layer that stores none.
    dynamic_kv_scales: bool = False  # The cache is FP8, with scales that are computed.
    # Tensor names, after the module's name and a dot.
    codes: str = "weight"
    weight_scales: tuple[str, ...] = ("weight_scale",)
    input_scales: tuple[str, ...] = ("input_scale",)
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Other names that a config may call a module.

    def scheme_of(self, module: str) -> Scheme | None:
        names = self._names(module)
        return next((scheme for pattern, scheme in self.schemes if any(map(pattern.match, names))), None)

    def ignores(self, module: str) -> bool:
        return any(_covers(entry, name) for name in self._names(module) for entry in self.ignore)

    def _names(self, module: str) -> tuple[str, ...]:
        names = (module, *self.aliases.get(module, ()))
        for stored, loaded in permutations(_WRAPPED_BODIES):
            if module.startswith(stored):
                return (*names, *(loaded + name.removeprefix(stored) for name in names))
        return names


def exactly(module: str) -> re.Pattern[str]:
    return re.compile(re.escape(module) + "$")


def regex(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(f"config.json: {entry} is not a regular expression ({error}). Correct it.") from None


def _covers(entry: str, module: str) -> bool:
    if entry.startswith("re:"):
        return regex(entry).match(module) is not None
    # A list written for a multimodal parent names the same layers under another prefix.
    entry, module = (name.replace("language_model.", "") for name in (entry, module))
    # Whole path components only: `mlp.gate` is not `mlp.gate_proj`, nor `layers.1` `layers.10`.
    return fnmatchcase(module, entry) if "*" in entry else f".{entry}." in f".{module}."
