"""Writes named tensors over a loaded model's, in its own FP8 scheme and into the same memory."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fp8 import ScaledTensor, fp8_quantize
from fp8.numbers.formats import FP8_DTYPES
from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.dialects.description import Scheme
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.values import holds_nan
from fp8_loaders.plan.layout import ModelLayout
from fp8_loaders.plan.linears import describe_granularity
from fp8_loaders.plan.load_plan import LoadPlan, some_of
from fp8_loaders.plan.shards import Slice
from fp8_loaders.updates.names import Names
from fp8_loaders.weights import LinearWeights, LoadedWeights

Weight = Tensor | ScaledTensor

_STACK = re.compile(r"(?P<parent>.+\.experts)\.(?P<stack>gate_up|down)_proj")


def by_tensor_name(weights: Mapping[str, Weight] | Iterable[tuple[str, Weight]]) -> Iterable[tuple[str, Weight]]:
    """Codes may come under their module's name. In a mapping, they then take the place of an earlier weight."""
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    named = (
        (f"{name.removesuffix('.weight')}.weight" if isinstance(value, ScaledTensor) else name, value)
        for name, value in pairs
    )
    return dict(named).items() if isinstance(weights, Mapping) else named


class _Place(NamedTuple):
    """Where some rows and columns of a module's weight lie in a product."""

    product: LinearWeights
    first: int
    rows: range
    columns: range
    has_bias: bool


class TensorWriter:
    """Tensors come whole, and each rank keeps its part. Stored scales of inputs and of the KV cache stay."""

    def __init__(
        self, layout: ModelLayout, whole: LoadPlan, own: LoadPlan, slices: Mapping[str, Slice], weights: LoadedWeights
    ) -> None:
        self._layout = layout
        self._names = Names(layout)
        self._tensors = weights.tensors
        self._schemes = {part.module: part.scheme for product in whole.products() for part in product.parts}
        self._places: dict[str, list[_Place]] = defaultdict(list)
        self._sharers: dict[str, list[str]] = {}  # Modules that have one scale between them.
        self._waiting: dict[str, Weight] = {}  # For the others that share their scale.
        self._written: set[str] = set()
        runs: Counter[str] = Counter()
        for name, plans in own.linears.items():
            for plan, product in zip(plans, weights.linears[name], strict=True):
                first = 0
                for part in plan.parts:
                    slot, kept = self._names.slots[part.module], slices.get(part.module, Slice())
                    rows = kept.rows[runs[part.module]] if kept.rows else range(slot.out_features)
                    columns = kept.columns or range(slot.in_features)
                    self._places[part.module].append(_Place(product, first, rows, columns, part.bias is not None))
                    runs[part.module] += 1
                    first += len(rows)
                if plan.scheme and plan.granularity == "tensor":
                    modules = list(dict.fromkeys(part.module for part in plan.parts))
                    self._sharers |= dict.fromkeys(modules, modules)

    def block_shape(self, name: str) -> tuple[int, int] | None:
        """Of the scales that the checkpoint had for this weight."""
        scheme = self._schemes.get((self._names.find(name) or "").rpartition(".")[0])
        return scheme.weights if scheme and isinstance(scheme.weights, tuple) else None

    def check(self, name: str, value: Weight) -> None:
        for _ in self._checked(name, value):
            pass

    def write(self, name: str, value: Weight) -> None:
        for found, piece in self._checked(name, value):
            module, _, role = found.rpartition(".")
            if isinstance(piece, Tensor) and found in self._layout.tensors:
                self._write_tensor(found, piece)
            elif isinstance(piece, Tensor) and role == "bias":
                for product, first, rows, _, has_bias in self._places[module]:
                    if has_bias and product.bias is not None:
                        product.bias[first : first + len(rows)] = piece[rows.start : rows.stop]
            elif self._places[module]:
                self._write_weight(module, piece)

    def finish(self) -> None:
        if waiting := list(self._waiting):
            sharers = some_of(self._sharers[waiting[0]])
            raise CheckpointError(f"{sharers} have one scale between them here. Send all of them, or none.")

    def _checked(self, name: str, value: Weight) -> Iterator[tuple[str, Weight]]:
        if not isinstance(value, Tensor | ScaledTensor):
            raise CheckpointError(f"{name} is a {type(value).__name__}. Pass a tensor or a ScaledTensor.")
        for each, piece in _unstacked(name, value):
            if (found := self._names.find(each)) is None:
                continue
            found = self._layout.tied.get(found, found)
            if tuple(piece.data.shape) != (shape := self._shape_of(found)):
                raise CheckpointError(f"{each} has shape {list(piece.data.shape)}, but the model's has {list(shape)}.")
            if isinstance(piece, ScaledTensor):
                self._check_codes(found, piece)
            elif not piece.is_floating_point() or piece.dtype in FP8_DTYPES:
                raise CheckpointError(f"{each} is {piece.dtype}. Pass floats, or FP8 codes together with their scales.")
            values = piece.scale if isinstance(piece, ScaledTensor) else piece.detach()
            if not all(math.isfinite(extreme) for extreme in values.aminmax()) or holds_nan(piece.data):
                raise CheckpointError(f"{each} holds NaN or infinity, which would spoil every answer.")
            yield found, piece if isinstance(piece, ScaledTensor) else piece.detach()

    def _shape_of(self, name: str) -> tuple[int, ...]:
        module, _, role = name.rpartition(".")
        slot = self._names.slots.get(module)
        if name in self._layout.tensors:
            return self._layout.tensors[name]
        if slot and role == "weight":
            return slot.out_features, slot.in_features
        if slot and role == "bias" and slot.bias:
            return (slot.out_features,)
        raise CheckpointError(f"This model has no {name}. Name the tensors as transformers' named_parameters() does.")

    def _check_codes(self, name: str, value: ScaledTensor) -> None:
        module = name.removesuffix(".weight")
        if self._schemes.get(module) is None:
            raise CheckpointError(
                f"{name} is FP8, but is served in 16 bits. Send floats, or start with --quantize fp8."
            )
        for place in self._places[module]:
            served = place.product.weight
            assert isinstance(served, ScaledTensor)
            if value.data.dtype != served.data.dtype or _scale_indices(value, served, place) is None:
                raise CheckpointError(
                    f"{name} is {value.data.dtype} scaled {describe_granularity(value.granularity)}, which does not "
                    f"fit the {served.data.dtype} scaled {describe_granularity(served.granularity)} that is served. "
                    "Send it as floats."
                )

    def _write_tensor(self, name: str, value: Tensor) -> None:
        if (target := self._tensors.get(name)) is None:
            return  # Another rank's.
        if name in self._written and name in self._layout.tied.values() and not torch.equal(target, value.to(target)):
            raise CheckpointError(f"The output layer is tied to {name} here, but the two that were sent differ.")
        self._written.add(name)
        target.copy_(value)

    def _write_weight(self, module: str, value: Weight) -> None:
        served = self._places[module][0].product.weight
        if (scheme := self._schemes[module]) is None or not isinstance(served, ScaledTensor):
            for place in self._places[module]:
                _write_values(place, value.data)
            return
        self._waiting[module] = value
        modules = self._sharers.get(module, [module])
        if all(each in self._waiting for each in modules):
            values = [self._waiting.pop(each) for each in modules]
            for each, codes in zip(modules, _quantized(modules, values, scheme, served), strict=True):
                for place in self._places[each]:
                    _write_codes(place, codes)


def _unstacked(name: str, value: Weight) -> Iterator[tuple[str, Weight]]:
    """transformers holds a layer's experts as two parameters."""
    if (stack := _STACK.fullmatch(name)) is None or isinstance(value, ScaledTensor) or value.ndim != 3:
        yield name, value
        return
    projections = ("gate", "up") if stack["stack"] == "gate_up" else ("down",)
    for index, expert in enumerate(value):
        for projection, weight in zip(projections, expert.tensor_split(len(projections)), strict=True):
            yield f"{stack['parent']}.{index}.{projection}_proj.weight", weight


def _quantized(modules: list[str], values: list[Weight], scheme: Scheme, served: ScaledTensor) -> list[ScaledTensor]:
    """As the checkpoint was. Several `values` get one scale."""
    given = [value for value in values if isinstance(value, ScaledTensor)]
    if given:
        if len(given) < len(values) or any(not torch.equal(each.scale, given[0].scale) for each in given):
            raise CheckpointError(f"{some_of(modules)} have one scale between them here. Send them as floats.")
        return given
    floats = [value.data.to(served.data.device) for value in values]
    whole = fp8_quantize(
        torch.cat(floats) if len(floats) > 1 else floats[0],
        granularity=scheme.weights or "row",
        power_of_two=scheme.power_of_two,
        dtype=served.data.dtype,
    )
    if len(floats) == 1:
        return [whole]
    return [ScaledTensor(codes, whole.scale) for codes in whole.data.split([len(each) for each in floats])]


def _write_values(place: _Place, values: Tensor) -> None:
    kept = values[place.rows.start : place.rows.stop, place.columns.start : place.columns.stop]
    place.product.weight.data[place.first : place.first + len(kept)] = kept


def _write_codes(place: _Place, value: ScaledTensor) -> None:
    served = place.product.weight
    assert isinstance(served, ScaledTensor)
    indices = _scale_indices(value, served, place)
    assert indices is not None
    _write_values(place, value.data)
    first = place.first // _block(served.granularity, served.data.shape)[0]
    rows, columns = indices
    served.scale[first : first + len(rows)] = value.scale[rows][:, columns]


def _scale_indices(value: ScaledTensor, served: ScaledTensor, place: _Place) -> list[Tensor] | None:
    """Along each axis, which of `value`'s scales each served one is. None if a served one would stand for several."""
    indices = []
    blocks = (_block(each.granularity, each.data.shape) for each in (value, served))
    for kept, given, wanted in zip((place.rows, place.columns), *blocks, strict=True):
        firsts = torch.arange(kept.start, kept.stop, wanted)
        indices.append(firsts // given)
        if not torch.equal(indices[-1], ((firsts + wanted).clamp(max=kept.stop) - 1) // given):
            return None
    return indices


def _block(granularity: Granularity, shape: torch.Size) -> tuple[int, int]:
    return granularity if isinstance(granularity, tuple) else (1 if granularity == "row" else shape[0], shape[1])
