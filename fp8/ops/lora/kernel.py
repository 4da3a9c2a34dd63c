"""Two grouped products. A program takes one tile of rows, which share an adapter."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.product import Product
from fp8.ops.lora.operands import RANK_BLOCK, LoraStack


class Tiling(NamedTuple):
    splits: int  # At most. The inputs are cut into parts that `expand` adds, since atomics would sum in any order.
    depth: int
    shrink_warps: int
    outputs: int
    repeats: int  # Tiles of outputs for each program, which reads its shrunk rows once.
    expand_warps: int


# By the height of a tile.
TILINGS = {16: Tiling(16, 256, 4, 128, 1, 4), 64: Tiling(8, 128, 4, 128, 4, 4)}


def shrink(x: Tensor, stack: LoraStack, tiles: Tensor) -> Tensor:
    _, modules, most_rank, inputs = stack.a.shape
    height = tiles.shape[1] - 1
    tiling = TILINGS[height]
    depth = tiling.depth * 2 // x.itemsize
    share = -(-inputs // (depth * tiling.splits)) * depth
    splits = -(-inputs // share)
    shrunk = torch.empty((splits, len(x), modules, most_rank), dtype=torch.float32, device=x.device)
    _shrink_kernel[(len(tiles), splits, most_rank // RANK_BLOCK)](
        x.contiguous(),
        stack.a,
        stack.ranks,
        tiles,
        shrunk,
        len(x),
        inputs,
        modules,
        most_rank,
        share,
        height,
        power_of_two_above(modules) * RANK_BLOCK,
        depth,
        RANK_BLOCK,
        num_warps=tiling.shrink_warps,
        num_stages=2,
        **launch_options(x.device),
    )
    return shrunk


def expand(product: Product, shrunk: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    """The product's scales are applied here, to all rows: dividing the update by them would fail where one is 0."""
    splits, rows, _, most_rank = shrunk.shape
    height = tiles.shape[1] - 1
    tiling = TILINGS[height]
    assert product.parts.is_contiguous()
    assert len(product.parts) == 1 or (product.row_scale is None and product.column_scale is None)
    programs = sum(-(-width // (tiling.outputs * tiling.repeats)) for width in stack.widths)
    _expand_kernel[(len(tiles), programs)](
        product.parts,
        product.row_scale,
        product.column_scale,
        shrunk,
        stack.b,
        stack.gains,
        stack.ranks,
        tiles,
        rows,
        stack.widths,
        len(stack.widths),
        sum(stack.widths),
        most_rank,
        splits,
        height,
        tiling.outputs,
        tiling.repeats,
        RANK_BLOCK,
        num_warps=tiling.expand_warps,
        **launch_options(shrunk.device),
    )
    return Product(product.parts, bias=product.bias)


@triton.jit
def _read_tile(tiles: tl.tensor, ranks: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    tile = tiles + tl.program_id(0) * (1 + HEIGHT)
    slot = tl.load(tile).to(tl.int64)
    return slot, tl.load(ranks + slot, slot >= 0, 0), tl.load(tile + 1 + tl.arange(0, HEIGHT)).to(tl.int64)


@triton.jit(do_not_specialize=["row_count"])
def _shrink_kernel(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    row_count: tl.tensor,
    K: tl.constexpr,
    MODULES: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SHARE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    slot, rank, rows = _read_tile(tiles, ranks, HEIGHT)
    is_wanted = tl.program_id(2) * BLOCK < rank
    # One block of ranks of every module, so that x is read once for all of them.
    modules = tl.arange(0, WIDTH) // BLOCK
    columns = modules * MOST_RANK + tl.program_id(2) * BLOCK + tl.arange(0, WIDTH) % BLOCK
    exists = (modules < MODULES) & is_wanted
    k = tl.program_id(1) * SHARE + tl.arange(0, DEPTH)
    a_rows = a + (slot * MODULES * MOST_RANK + columns[None, :]) * K
    x_rows = x + rows[:, None] * K
    first = tl.load(a_rows + k[:, None], exists[None, :] & (k[:, None] < K), 0.0)
    await_inputs(EARLY)
    if is_wanted:
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        first_x = tl.load(x_rows + k[None, :], (rows[:, None] >= 0) & (k[None, :] < K), 0.0)
        for offset in range(DEPTH, SHARE, DEPTH):
            at = k + offset
            inputs = tl.load(x_rows + at[None, :], (rows[:, None] >= 0) & (at[None, :] < K), 0.0)
            weights = tl.load(a_rows + at[:, None], exists[None, :] & (at[:, None] < K), 0.0)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        sums = tl.dot(first_x, first, sums, input_precision="ieee")
        places = (tl.program_id(1) * row_count + rows[:, None]) * (MODULES * MOST_RANK) + columns[None, :]
        tl.store(shrunk + places, sums, (rows[:, None] >= 0) & exists[None, :])


@triton.jit(do_not_specialize=["row_count"])
def _expand_kernel(
    sums: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    gains: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    row_count: tl.tensor,
    WIDTHS: tl.constexpr,
    MODULES: tl.constexpr,
    N: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    slot, rank, rows = _read_tile(tiles, ranks, HEIGHT)
    # Each module's outputs begin with a program of their own.
    module, start, stop = 0, tl.program_id(1) * (OUTPUTS * REPEATS), WIDTHS[0]
    for index in tl.static_range(1, MODULES):
        is_past = start >= stop
        module += is_past.to(tl.int32)
        start -= is_past * (-WIDTHS[index - 1] % (OUTPUTS * REPEATS))
        stop += is_past * WIDTHS[index]
    columns = start + tl.arange(0, OUTPUTS)
    b_rows = b + (slot * MOST_RANK + tl.arange(0, BLOCK)[:, None]) * N
    weights = tl.load(b_rows + columns[None, :], (columns[None, :] < stop) & (rank > 0), 0.0)
    gain = tl.load(gains + slot * MODULES + module, rank > 0, 0.0)
    is_used = tl.max(rows) >= 0 if row_scale is not None or column_scale is not None else rank > 0
    await_inputs(EARLY)
    if is_used:
        exists = rows[:, None] >= 0
        own = shrunk + (rows[:, None] * MODULES + module) * MOST_RANK + tl.arange(0, BLOCK)[None, :]
        stride = row_count * (MODULES * MOST_RANK)
        first = _add_splits(own, exists & (rank > 0), stride, SPLITS).to(weights.dtype)
        for repeat in tl.static_range(REPEATS):
            at = (columns + repeat * OUTPUTS)[None, :]
            places = sums + rows[:, None] * N + at
            values = tl.load(places, exists & (at < stop), 0.0).to(tl.float32)
            if repeat > 0:
                weights = tl.load(b_rows + at, (at < stop) & (rank > 0), 0.0)
            update = tl.dot(first, weights, input_precision="ieee")
            if MOST_RANK > BLOCK:
                for block in range(BLOCK, rank, BLOCK):
                    more = _add_splits(own + block, exists, stride, SPLITS).to(weights.dtype)
                    update = tl.dot(more, tl.load(b_rows + block * N + at, at < stop, 0.0), update, "ieee")
            if row_scale is not None:
                values *= tl.load(row_scale + rows[:, None], exists, 0.0)
            if column_scale is not None:
                values *= tl.load(column_scale + at, at < stop, 0.0)
            tl.store(places, values + update * gain, exists & (at < stop))


@triton.jit
def _add_splits(places: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(places, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(places + split * stride, mask, 0.0)
    return total
