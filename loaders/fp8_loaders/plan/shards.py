"""Narrows a load plan to one rank's slices. Scales are cut or repeated with their weights, and no code changes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fp8_loaders.plan.fusion import fuse
from fp8_loaders.plan.linears import LinearPlan
from fp8_loaders.plan.load_plan import LoadPlan
from fp8_loaders.plan.spellings import rows_of
from fp8_loaders.weights import SharedInput


@dataclass(frozen=True, slots=True)
class Slice:
    """What a rank keeps of a weight: runs of its rows, or one run of its columns."""

    rows: tuple[range, ...] = ()
    columns: range | None = None


def shard_plan(plan: LoadPlan, slices: Mapping[str, Slice], kv_heads: Mapping[str, range]) -> LoadPlan:
    """Both go by module. Modules that `slices` does not name stay whole."""
    linears = {
        name: fuse(_slice_group([part for product in group for part in product.parts], slices))
        for name, group in plan.linears.items()
    }
    kv_scales = {
        name: replace(kv, key=kv.key[kv_heads[name]], value=kv.value[kv_heads[name]])
        for name, kv in plan.kv_scales.items()
    }
    return replace(plan, linears=linears, kv_scales=kv_scales)


def _slice_group(parts: Sequence[LinearPlan], slices: Mapping[str, Slice]) -> Iterator[LinearPlan]:
    runs = {rows for part in parts for rows in slices.get(part.module, Slice()).rows}
    # One block height for the whole group, so that its parts still fuse.
    common = math.gcd(*(edge for rows in runs for edge in (rows.start, rows.stop)))
    for part in parts:
        kept = slices.get(part.module, Slice())
        if kept.rows:
            yield from (_keep_rows(part, rows, common) for rows in kept.rows)
        else:
            yield part if kept.columns is None else _keep_columns(part, kept.columns)


def _keep_rows(part: LinearPlan, rows: range, common: int) -> LinearPlan:
    scheme, scale = part.scheme, part.weight_scale
    if scheme and scale is not None and scheme.weights != "tensor":
        height = 1
        if isinstance(block := scheme.weights, tuple):
            height = math.gcd(block[0], common)
            scheme, scale = replace(scheme, weights=(height, block[1])), scale.repeat_interleave(block[0] // height, 0)
        scale = scale[rows.start // height : rows.stop // height]
    bias = part.bias and rows_of(part.bias, rows)
    return replace(part, weight=rows_of(part.weight, rows), bias=bias, scheme=scheme, weight_scale=scale)


def _keep_columns(part: LinearPlan, columns: range) -> LinearPlan:
    scheme, scale = part.scheme, part.weight_scale
    total = part.weight.shape[1]
    shared = None
    if scheme and scale is not None and isinstance(block := scheme.weights, tuple):
        width = math.gcd(block[1], columns.start, columns.stop)
        scale = scale.repeat_interleave(block[1] // width, 1)[:, columns.start // width : columns.stop // width]
        scheme = replace(scheme, weights=(block[0], width))
    if scheme and isinstance(group := scheme.activations, tuple):
        # Judged by the width, which all ranks share: either all of them exchange their largest values, or none.
        width = math.gcd(group[1], len(columns))
        shared = SharedInput(columns.start, total, group[1]) if width < group[1] else None
        scheme = replace(scheme, activations=(1, width))
    elif scheme and scheme.activations and not scheme.static:
        shared = SharedInput(columns.start, total, total)
    bias = part.bias if columns.start == 0 else None  # The ranks' results are added, so only one may hold it.
    return replace(part, bias=bias, scheme=scheme, weight_scale=scale, columns=columns, shared_input=shared)
