"""What a dialect tells the planner. Stored dtypes decide which layers are FP8; this says how those are meant."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from itertools import islice, permutations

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


@dataclass(frozen=True)
class Dialect:
    name: str
    schemes: tuple[tuple[re.Pattern[str] | str, Scheme], ...] = ()  # The first that names a module applies.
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
        names, (by_name, patterns) = self._names(module), self._targets
        places = [by_name[name] for name in names if name in by_name]
        places += islice((place for place, pattern in patterns if any(map(pattern.match, names))), 1)
        return self.schemes[min(places)][1] if places else None

    def ignores(self, module: str) -> bool:
        return any(map(self._ignored.covers, self._names(module)))

    # A model of experts has tens of thousands of modules, and its config may list each. So names are looked up.
    @cached_property
    def _targets(self) -> tuple[dict[str, int], list[tuple[int, re.Pattern[str]]]]:
        targets = [(place, target) for place, (target, _) in enumerate(self.schemes)]
        by_name = {target: place for place, target in reversed(targets) if isinstance(target, str)}
        return by_name, [(place, target) for place, target in targets if not isinstance(target, str)]

    @cached_property
    def _ignored(self) -> "_ModuleList":
        return _ModuleList(self.ignore)

    def _names(self, module: str) -> tuple[str, ...]:
        names = (module, *self.aliases.get(module, ()))
        for stored, loaded in permutations(_WRAPPED_BODIES):
            if module.startswith(stored):
                return (*names, *(loaded + name.removeprefix(stored) for name in names))
        return names


def regex(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(f"config.json: {entry} is not a regular expression ({error}). Correct it.") from None


class _ModuleList:
    """Regular expressions, globs and paths."""

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._expressions = [regex(entry) for entry in entries if entry.startswith("re:")]
        others = [_unwrapped(entry) for entry in entries if not entry.startswith("re:")]
        self._globs = re.compile("|".join(translate(entry) for entry in others if "*" in entry) or "(?!)")
        # Whole path components only: `mlp.gate` is not `mlp.gate_proj`, nor `layers.1` `layers.10`.
        self._paths = {tuple(entry.split(".")) for entry in others if "*" not in entry}
        self._depths = set(map(len, self._paths))

    def covers(self, module: str) -> bool:
        plain = _unwrapped(module)
        if self._globs.match(plain) or any(expression.match(module) for expression in self._expressions):
            return True
        path = tuple(plain.split("."))
        pieces = (path[start : start + depth] for depth in self._depths for start in range(len(path) - depth + 1))
        return not self._paths.isdisjoint(pieces)


def _unwrapped(name: str) -> str:
    """A list written for a multimodal parent names the same layers under another prefix."""
    return name.replace("language_model.", "")
