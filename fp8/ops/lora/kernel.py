"""Two grouped products around a base product. A program takes one tile of rows, which share an adapter.

With few rows, a kernel costs its place in the chain of dependent launches, so one of the two works beside the base:

- A base product that `starts_next_safely` lets the next kernel start only once all earlier ones have finished. That
  kernel may thus read their results before its own wait. It reads past the L1 cache, since it has not waited itself.
- Before the wait it writes only `shrunk`, which is allocated first and so is no memory that the base product uses.
- It still waits before it ends, so whoever waits for it has also waited for the base product.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import (
    await_inputs,
    launch_options,
    power_of_two_above,
    prefetch_lines,
    release_next_kernel,
)
from fp8.numbers.product import Product
from fp8.ops.lora.operands import RANK_BLOCK, LoraStack


class Tiling(NamedTuple):
    shrinks_first: bool  # Then the expansion works beside the base product. Otherwise the shrinking does.
    splits: int  # At most. The inputs are cut into parts that the expansion adds, since atomics sum in any order.
    depth: int
    joins_modules: bool  # Reads x once for all modules, in more shared memory than a base product leaves free.
    shrink_stages: int
    shrink_warps: int
    outputs: int
    most_outputs: int  # Tiles widen up to this, to keep to `RESIDENT_PROGRAMS`.
    repeats: int  # Tiles of outputs for each program, which reads its shrunk rows once.
    expand_stages: int
    expand_warps: int
    holds_next: bool  # Until the base product has ended, so that the next one prefetches while the memory is idle.
    activates: bool  # A gated activation joins the expansion.


# By the height of a tile.
TILINGS = {
    16: Tiling(False, 8, 256, False, 3, 2, 128, 512, 1, 1, 8, True, False),
    64: Tiling(True, 4, 128, True, 3, 4, 64, 64, 8, 3, 4, False, True),
}
RESIDENT_PROGRAMS = 400  # About as many as find room beside a base product. Later ones cannot load B ahead.


def add_updates(multiply: Callable[[], Product], x: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    return expand(*multiply_and_shrink(multiply, x, stack, tiles), stack, tiles)


def multiply_and_shrink(
    multiply: Callable[[], Product], x: Tensor, stack: LoraStack, tiles: Tensor
) -> tuple[Product, Tensor]:
    """The second is `x @ a.T`, as float32 [parts, rows, modules, most rank], written only up to each slot's rank."""
    _, modules, most_rank, inputs = stack.a.shape
    tiling = TILINGS[tiles.shape[1] - 1]
    depth = tiling.depth * 2 // x.itemsize
    share = -(-inputs // (depth * tiling.splits)) * depth
    x = x.contiguous()
    shrunk = torch.empty((-(-inputs // share), len(x), modules, most_rank), dtype=torch.float32, device=x.device)
    if tiling.shrinks_first:
        _shrink(x, shrunk, stack, tiles, tiling, share, depth, beside=False)
    product = multiply()
    if not tiling.shrinks_first:
        _shrink(x, shrunk, stack, tiles, tiling, share, depth, beside=product.starts_next_safely)
    return product, shrunk


def _shrink(
    x: Tensor, shrunk: Tensor, stack: LoraStack, tiles: Tensor, tiling: Tiling, share: int, depth: int, beside: bool
) -> None:
    splits, rows, modules, most_rank = shrunk.shape
    joined = power_of_two_above(modules) if tiling.joins_modules else 1
    _shrink_kernel[(splits, -(-modules // joined) * most_rank // RANK_BLOCK, len(tiles))](
        x,
        stack.a,
        stack.b,
        stack.ranks,
        tiles,
        shrunk,
        rows,
        x.shape[1],
        sum(stack.widths),
        modules,
        most_rank,
        share,
        tiles.shape[1] - 1,
        joined,
        depth,
        RANK_BLOCK,
        beside,
        num_stages=tiling.shrink_stages,
        num_warps=tiling.shrink_warps,
        **launch_options(x.device),
    )


def expand(product: Product, shrunk: Tensor, stack: LoraStack, tiles: Tensor) -> Product:
    """The product's scales are applied here, to all rows: dividing the update by them would fail where one is 0."""
    splits, rows, modules, most_rank = shrunk.shape
    tiling = TILINGS[tiles.shape[1] - 1]
    beside = tiling.shrinks_first and product.starts_next_safely
    assert product.parts.is_contiguous() and not (beside and product.row_scale is not None)
    assert len(product.parts) == 1 or (product.row_scale is None and product.column_scale is None)
    crowded = len(tiles) * sum(stack.widths) > RESIDENT_PROGRAMS * tiling.outputs
    outputs = tiling.most_outputs if crowded else tiling.outputs
    programs = sum(-(-width // (outputs * tiling.repeats)) for width in stack.widths)
    _expand_kernel[(programs, len(tiles))](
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
        modules,
        sum(stack.widths),
        most_rank,
        splits,
        tiles.shape[1] - 1,
        outputs,
        tiling.repeats,
        tiling.expand_stages,
        RANK_BLOCK,
        beside,
        tiling.holds_next,
        num_warps=tiling.expand_warps,
        **launch_options(shrunk.device),
    )
    return Product(product.parts, bias=product.bias)


@triton.jit
def read_tile(
    tiles: tl.tensor, index: tl.tensor, ranks: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    tile = tiles + index * (1 + HEIGHT)
    slot = tl.load(tile).to(tl.int64)
    return slot, tl.load(ranks + slot, slot >= 0, 0), tl.load(tile + 1 + tl.arange(0, HEIGHT)).to(tl.int64)


@triton.jit(do_not_specialize=["row_count"])
def _shrink_kernel(
    x: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    row_count: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    MODULES: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SHARE: tl.constexpr,
    HEIGHT: tl.constexpr,
    JOINED: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BESIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next_kernel(EARLY)
    slot, rank, rows = read_tile(tiles, tl.program_id(2), ranks, HEIGHT)
    GROUPS: tl.constexpr = (MODULES + JOINED - 1) // JOINED
    split, group, first_rank = tl.program_id(0), tl.program_id(1) % GROUPS, tl.program_id(1) // GROUPS * BLOCK
    modules = group * JOINED + tl.arange(0, JOINED * BLOCK) // BLOCK
    columns = modules * MOST_RANK + first_rank + tl.arange(0, JOINED * BLOCK) % BLOCK
    exists = (modules < MODULES)[None, :]
    a_start = a + slot * MODULES * MOST_RANK * K
    if EARLY and HEIGHT == 16:  # noqa: SIM102 - the first test is made when compiling.
        if first_rank < rank:
            SPLITS: tl.constexpr = (K + SHARE - 1) // SHARE
            lines = split * SHARE + tl.arange(0, triton.next_power_of_2(SHARE // 64)) * 64
            own_rows = tl.minimum(columns, MODULES * MOST_RANK - 1)[:, None]
            prefetch_lines(a_start + own_rows * K + tl.minimum(lines, tl.minimum((split + 1) * SHARE, K) - 1)[None, :])
            _prefetch_piece(b + (slot * MOST_RANK + first_rank) * N, BLOCK * N, group * SPLITS + split, GROUPS * SPLITS)
    if not BESIDE:
        await_inputs(EARLY, RELEASE=False)
    if first_rank < rank:
        sums = tl.zeros((HEIGHT, JOINED * BLOCK), tl.float32)
        for offset in range(0, SHARE, DEPTH):
            k = split * SHARE + offset + tl.arange(0, DEPTH)
            inside = (rows[:, None] >= 0) & (k[None, :] < K)
            inputs = tl.load(x + rows[:, None] * K + k[None, :], inside, 0.0, cache_modifier=".cg")
            weights = tl.load(a_start + columns[None, :] * K + k[:, None], exists & (k[:, None] < K), 0.0)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        places = (split * row_count + rows[:, None]) * (MODULES * MOST_RANK) + columns[None, :]
        tl.store(shrunk + places, sums, (rows[:, None] >= 0) & exists)
    # A kernel ends with its last program, so one waits and the others make room.
    if BESIDE:  # noqa: SIM102
        if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
            await_inputs(EARLY, RELEASE=False)


@triton.jit
def _prefetch_piece(start: tl.tensor, SIZE: tl.constexpr, piece: tl.tensor, PIECES: tl.constexpr) -> None:
    LINES: tl.constexpr = (SIZE + 64 * PIECES - 1) // (64 * PIECES)
    lines = piece * LINES + tl.minimum(tl.arange(0, triton.next_power_of_2(LINES)), LINES - 1)
    prefetch_lines(start + tl.minimum(lines * 64, SIZE - 1))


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
    STAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    BESIDE: tl.constexpr,
    HOLDS_NEXT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if not HOLDS_NEXT:
        release_next_kernel(EARLY)
    slot, rank, rows = read_tile(tiles, tl.program_id(1), ranks, HEIGHT)
    # Each module's outputs begin with a program of their own.
    module, start, stop = 0, tl.program_id(0) * (OUTPUTS * REPEATS), WIDTHS[0]
    for index in tl.static_range(1, MODULES):
        is_past = start >= stop
        module += is_past.to(tl.int32)
        start -= is_past * (-WIDTHS[index - 1] % (OUTPUTS * REPEATS))
        stop += is_past * WIDTHS[index]
    columns = (start + tl.arange(0, OUTPUTS))[None, :]
    exists = rows[:, None] >= 0
    b_rows = b + (slot * MOST_RANK + tl.arange(0, BLOCK)[:, None]) * N
    own = shrunk + (rows[:, None] * MODULES + module) * MOST_RANK + tl.arange(0, BLOCK)[None, :]
    stride = row_count * (MODULES * MOST_RANK)
    gain = tl.load(gains + slot * MODULES + module, rank > 0, 0.0)
    is_used = tl.max(rows) >= 0 if row_scale is not None or column_scale is not None else rank > 0
    if REPEATS == 1:
        weights = tl.load(b_rows + columns, (columns < stop) & (rank > 0), 0.0)
    if not BESIDE or REPEATS > 1:
        _await_base(EARLY, HOLDS_NEXT)
    row_factors = 1.0 if row_scale is None else tl.load(row_scale + tl.maximum(rows, 0))[:, None]
    if is_used:
        if REPEATS == 1 and not BESIDE:
            values = load_scaled(sums, row_factors, column_scale, rows, columns, stop, N)
        first = add_splits(own, exists & (rank > 0), stride, SPLITS).to(b.dtype.element_ty)
        if REPEATS == 1:
            update = tl.dot(first, weights, input_precision="ieee")
            if MOST_RANK > BLOCK:
                update = add_ranks(update, own, exists, stride, b_rows + columns, columns < stop, rank, N, SPLITS)
            if BESIDE:
                _await_base(EARLY, HOLDS_NEXT)
                values = load_scaled(sums, row_factors, column_scale, rows, columns, stop, N)
            tl.store(sums + rows[:, None] * N + columns, values + update * gain, exists & (columns < stop))
        else:
            for repeat in tl.range(REPEATS, num_stages=STAGES):
                at = columns + repeat * OUTPUTS
                values = load_scaled(sums, row_factors, column_scale, rows, at, stop, N)
                update = tl.dot(first, tl.load(b_rows + at, (at < stop) & (rank > 0), 0.0), input_precision="ieee")
                if MOST_RANK > BLOCK:
                    update = add_ranks(update, own, exists, stride, b_rows + at, at < stop, rank, N, SPLITS)
                tl.store(sums + rows[:, None] * N + at, values + update * gain, exists & (at < stop))
    elif BESIDE and REPEATS == 1:
        _await_base(EARLY, HOLDS_NEXT)


@triton.jit
def _await_base(EARLY: tl.constexpr, HOLDS_NEXT: tl.constexpr) -> None:
    await_inputs(EARLY, RELEASE=False)
    if HOLDS_NEXT:
        release_next_kernel(EARLY)


@triton.jit
def load_scaled(
    sums: tl.tensor,
    row_factors: tl.tensor,
    column_scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    exists = rows[:, None] >= 0
    values = tl.load(sums + rows[:, None] * N + columns, exists & (columns < stop), 0.0).to(tl.float32)
    values *= row_factors
    if column_scale is not None:
        values *= tl.load(column_scale + columns, columns < stop, 0.0)
    return values


@triton.jit
def add_ranks(
    update: tl.tensor,
    own: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    b: tl.tensor,
    inside: tl.tensor,
    rank: tl.tensor,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Those past the first block."""
    BLOCK: tl.constexpr = own.shape[1]
    for block in tl.range(BLOCK, rank, BLOCK, num_stages=1):
        more = add_splits(own + block, exists, stride, SPLITS).to(b.dtype.element_ty)
        update = tl.dot(more, tl.load(b + block * N, inside, 0.0), update, "ieee")
    return update


@triton.jit
def add_splits(places: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    # In one load: Triton puts barriers between separate ones.
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None, None]
    parts = tl.load(
        places[None, :, :] + splits * stride, mask[None, :, :] & (splits < SPLITS), 0.0, cache_modifier=".cg"
    )
    return tl.sum(parts, 0)
