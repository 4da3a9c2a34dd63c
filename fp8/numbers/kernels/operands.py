"""The two ends of a fused kernel: reading an unfinished `Product`, and writing the next layer's input.

Such a kernel's grid has one row of the batch per index of its first axis.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.codes import as_argument, encode, format_name, round_up_to_power_of_two, scale_for
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput, Rounding
from fp8.numbers.scaled_tensor import ScaledTensor


class Source(NamedTuple):
    parts: Any
    row_scale: Any
    column_scale: Any
    bias: Any
    PARTS: tl.constexpr
    COLS: tl.constexpr


class Target(NamedTuple):
    data: Any
    scale: Any
    COLS: tl.constexpr
    MODE: tl.constexpr  # "plain", "static", "given" (a scale for each row), "row" or "group".
    GROUP: tl.constexpr
    FORMAT: tl.constexpr
    LIMIT: tl.constexpr
    UPPER_BOUND: tl.constexpr
    POWER_OF_TWO: tl.constexpr
    unrounded: Any = None


def source_of(product: Product) -> Source:
    parts, _, cols = product.parts.shape
    return Source(
        product.parts, product.row_scale, product.column_scale, product.bias, tl.constexpr(parts), tl.constexpr(cols)
    )


class Output:
    """Memory for `rows` x `cols` activations: hand `target` to a kernel, then take `result()`."""

    def __init__(
        self, rows: int, cols: int, dtype: torch.dtype, device: torch.device, rounding: Rounding | None
    ) -> None:
        self._rounding = rounding
        self.mode, self.group = _fused_mode(rounding)
        if rounding is None or self.mode == "plain":
            self.data = torch.empty((rows, cols), dtype=dtype, device=device)
            self.target = Target(self.data, None, *map(tl.constexpr, (cols, "plain", 0, "", 0, 0, False)))
            return
        self.data = torch.empty((rows, cols), dtype=rounding.dtype, device=device)
        self._scale: Tensor
        if rounding.scale is not None:
            self._scale = rounding.scale
        else:
            # One group's scales for all rows lie together, as cuBLAS and fbgemm want them.
            groups = -(-cols // self.group) if self.group else 1
            self._scale = torch.empty_strided((rows, groups), (1, rows), dtype=torch.float32, device=device)
        settings = (format_name(rounding.dtype), rounding.limit, rounding.upper_bound or 0, rounding.power_of_two)
        constants = map(tl.constexpr, (cols, self.mode, self.group, *settings))
        self.target = Target(as_argument(self.data), self._scale, *constants)
        if rounding.kept_as:
            self.target = self.target._replace(unrounded=torch.empty_like(self.data, dtype=rounding.kept_as))

    def result(self) -> Activations:
        if self._rounding is None:
            return self.data
        if self.mode == "plain":
            return self._rounding.apply(self.data)
        rounded = ScaledTensor._unchecked(self.data, self._scale, (1, self.group) if self.group else None)
        return rounded if self.target.unrounded is None else KeptInput.of(rounded, self.target.unrounded)


def _fused_mode(rounding: Rounding | None) -> tuple[str, int]:
    """Scales that span rows cannot be computed by a program that sees one row; torch rounds those afterwards."""
    match rounding:
        case Rounding(granularity="tensor", scale=Tensor()):
            return "static", 0
        case Rounding(granularity="row"):
            return "row" if rounding.scale is None else "given", 0
        case Rounding(granularity=(1, int(group)), scale=None) if group.bit_count() == 1:
            return "group", group
    return "plain", 0


@triton.jit
def column_range(COUNT: tl.constexpr) -> tl.tensor:
    """`tl.arange(0, COUNT)`, dealt to threads in fours. With more, each load of float32 would straddle cache lines."""
    return tl.multiple_of(tl.max_contiguous(tl.arange(0, COUNT), 4), 4)


@triton.jit
def load_row(source: Source, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """This program's row of the finished product, at `columns`, in float32. Masked places are zero."""
    return load_at(source, tl.program_id(0), columns, mask, tl.num_programs(0))


@triton.jit
def load_at(source: Source, row: tl.tensor, columns: tl.tensor, mask: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """The same for any rows that exist, which broadcast against `columns`."""
    start = source.parts + row.to(tl.int64) * source.COLS
    values = tl.load(start + columns, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
    for _ in tl.static_range(1, source.PARTS):
        start += row_count.to(tl.int64) * source.COLS
        values += tl.load(start + columns, mask, 0.0)
    if source.row_scale is not None:
        values *= tl.load(source.row_scale + row)
    if source.column_scale is not None:
        values *= tl.load(
            source.column_scale + tl.broadcast_to(columns, values.shape), mask, 0.0, eviction_policy="evict_last"
        )
    if source.bias is not None:
        values += tl.load(source.bias + tl.broadcast_to(columns, values.shape), mask, 0.0).to(tl.float32)
    return values


@triton.jit
def store_row(target: Target, values: tl.tensor, first_column: tl.tensor) -> None:
    """Round and store float32 `values` [BLOCK], which are zero past the row's end. "row" mode needs the whole row."""
    BLOCK: tl.constexpr = values.shape[0]
    AS: tl.constexpr = target.data.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    if target.MODE == "plain":
        stored = values.to(AS)
    elif target.MODE == "static":
        stored = encode(values, tl.load(target.scale), target.LIMIT, target.FORMAT, AS)
    elif target.MODE == "given":
        stored = encode(values, tl.load(target.scale + row), target.LIMIT, target.FORMAT, AS)
    elif target.MODE == "row":
        scale = dynamic_scale(target, tl.max(tl.abs(values)))
        tl.store(target.scale + row, scale)
        stored = encode(values, scale, target.LIMIT, target.FORMAT, AS)
    else:
        grouped = tl.reshape(values, (BLOCK // target.GROUP, target.GROUP))
        scales = dynamic_scale(target, tl.max(tl.abs(grouped), 1))
        groups = first_column // target.GROUP + tl.arange(0, BLOCK // target.GROUP)
        tl.store(target.scale + groups * tl.num_programs(0) + row, scales, groups * target.GROUP < target.COLS)
        stored = tl.reshape(encode(grouped, scales[:, None], target.LIMIT, target.FORMAT, AS), (BLOCK,))
    columns = first_column + column_range(BLOCK)
    tl.store(target.data + row * target.COLS + columns, stored, columns < target.COLS)
    if target.unrounded is not None:
        tl.store(target.unrounded + row * target.COLS + columns, values, columns < target.COLS)


@triton.jit
def dynamic_scale(target: Target, absmax: tl.tensor) -> tl.tensor:
    if target.UPPER_BOUND != 0:
        absmax = tl.minimum(absmax, target.UPPER_BOUND)
    scale = scale_for(absmax, target.LIMIT)
    if target.POWER_OF_TWO:
        scale = round_up_to_power_of_two(scale)
    return scale
