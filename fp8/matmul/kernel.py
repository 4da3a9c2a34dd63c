"""The Triton product. It computes W x^T, with the weight as the tall operand, so that few rows waste little."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.matmul.backends.base import NARROW, ProductSpec
from fp8.matmul.expert_tiles import Groups, find_tile, groups_of
from fp8.matmul.routing import Routing
from fp8.numbers.hardware import Hardware, hardware_of
from fp8.numbers.kernels.codes import as_argument, format_name, widen
from fp8.numbers.kernels.launch import (
    await_inputs,
    launch_options,
    power_of_two_above,
    power_of_two_below,
    release_next_kernel,
)
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput
from fp8.numbers.scaled_tensor import Granularity, ScaledTensor

# Small kernels leave the memory idle, so while they run a product already fetches its weight: each program's first
# two tiles into shared memory, and this many bytes more into the L2 cache. More would hold the small kernels up.
PREFETCH_BYTES = 4 << 20


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int  # Hopper's FP8 units sum in fewer bits than float32, so a tile ends after at most 128 products.
    unrolled: int  # Tiles in each stage of the pipeline.
    splits: int  # K is cut into this many parts, which the result's reader adds.
    warps: int
    stages: int


def tiling_for(tile_rows: int, spec: ProductSpec, hardware: Hardware) -> Tiling:
    """Settings for a tile of `tile_rows`; 128 stands for all larger batches. Measured with benchmarks/gemm.py."""
    if spec.experts:  # Measured with benchmarks/experts.py.
        outputs, depth, splits, warps, stages = 128 if tile_rows == 64 else 64, 128, 1, 4, 3
    elif spec.out_features <= NARROW and spec.weight_dtype.itemsize > 1:
        # Too few outputs to fill the GPU, unless tiles are low and sums are split.
        outputs, depth, warps, stages = 16 if tile_rows < 64 else 64, 128, 4, 3
        splits = min(power_of_two_below(spec.in_features // 512), 4) if tile_rows < 128 else 1
        splits = max(splits, 1)
    elif tile_rows == 128:
        outputs, depth, splits, warps, stages = 128, 128, 1, 8, 3
    else:
        outputs, depth, warps, stages = 64, 128, 4, 3 if tile_rows == 64 else 4
        # Reading at full speed takes about two programs on every processor.
        spare = 2 * hardware.processors // -(-spec.out_features // outputs)
        splits = min(power_of_two_below(spare), 4, spec.in_features // 512) or 1
    input_bytes = 1 if spec.activations else spec.dtype.itemsize
    widened_bytes = 0 if spec.activations and spec.weight_dtype in hardware.native_formats else 2 * max(input_bytes, 2)
    unrolled = 1 if tile_rows == 128 or spec.experts else 2
    tile_bytes = outputs * spec.weight_dtype.itemsize + tile_rows * input_bytes
    while depth * unrolled * (stages * tile_bytes + outputs * widened_bytes) > hardware.shared_memory:
        depth //= 2
    return Tiling(tile_rows, outputs, depth, unrolled, splits, warps, stages)


class Matmul:
    """Products with one weight. Launch settings are worked out once for each tile height."""

    def __init__(
        self, spec: ProductSpec, weight: ScaledTensor | Tensor, bias: Tensor | None, exact: bool = False
    ) -> None:
        """With `exact`, sums stay in float32."""
        self._spec = spec
        self._exact = exact
        scale = weight.scale.contiguous() if isinstance(weight, ScaledTensor) else weight.new_ones(1)
        self._weight = (as_argument(weight.data), scale, bias)
        self._settings: dict[int, dict[str, Any]] = {}

    def __call__(self, x: Activations) -> Product:
        rows = x.data.shape[0]
        settings = self._settings_for(rows)
        splits = settings["SPLITS"]
        dtype = torch.float32 if splits > 1 or self._exact else self._spec.dtype
        parts = torch.empty((splits, rows, self._spec.out_features), dtype=dtype, device=x.data.device)
        if isinstance(x, KeptInput):  # Its other reader works beside this product.
            settings = settings | {"ACCOMPANIED": True}
        self._launch(x, parts, -(-rows // settings["TILE_M"]), None, settings)
        return Product(parts, starts_next_safely=True)

    def by_expert(self, x: Activations, routing: Routing, weighted: bool) -> Tensor:
        """For a stack of experts: see `ExpertProduct.multiply`."""
        spec, pairs = self._spec, routing.experts.numel()
        # Room above the mean load, so that few experts' weights are read twice.
        settings = self._settings_for(min(2 * pairs // spec.experts, routing.experts.shape[1]))
        sums = torch.empty((*routing.experts.shape, spec.out_features), dtype=spec.dtype, device=x.data.device)
        most_tiles = min(pairs, pairs // settings["TILE_M"] + spec.experts)
        self._launch(x, sums, most_tiles, groups_of(routing, weighted), settings)
        return sums

    def _launch(self, x: Activations, out: Tensor, tiles: int, groups: Groups | None, settings: dict[str, Any]) -> None:
        data, scale = (as_argument(x.data), x.scale) if isinstance(x, ScaledTensor) else (x, None)
        if scale is not None and scale.stride(0) != 1:
            scale = scale.T.contiguous().T
        grid = (tiles, -(-self._spec.out_features // settings["TILE_N"]), settings["SPLITS"])
        sizes = (data.shape[0], out.shape[1])
        _matmul_kernel[grid](data.contiguous(), scale, *self._weight, out, *sizes, groups, **settings)

    def _settings_for(self, rows: int) -> dict[str, Any]:
        tile_rows = min(max(power_of_two_above(rows), 16), 64 if self._spec.experts else 128)
        if self._spec.batch_invariant:  # Another tile would sum in another order.
            tile_rows = 64 if self._spec.experts or self._exact else 128
        if tile_rows not in self._settings:
            self._settings[tile_rows] = self._work_out(tile_rows, self._weight[0].device)
        return self._settings[tile_rows]

    def _work_out(self, tile_rows: int, device: torch.device) -> dict[str, Any]:
        spec, hardware = self._spec, hardware_of(device)
        tiling = tiling_for(tile_rows, spec, hardware)
        x_rows, x_cols = _block_of(spec.activations, spec.in_features)
        w_rows, w_cols = _block_of(spec.weight_granularity, spec.in_features)
        # A step along K must not cross the edge of a scale's block.
        shared = math.gcd(x_cols, w_cols)
        step = next(size for size in range(tiling.depth, 0, -1) if shared % size == 0)
        share = -(-spec.in_features // (step * tiling.splits)) * step
        least_share = spec.in_features - share * (tiling.splits - 1)  # The last split's.
        aligned = share % 16 == spec.in_features % 16 == self._weight[0].data_ptr() % 16 == 0
        early = aligned and least_share > 0 and hardware.dependent_launch and tile_rows < 128 and not spec.experts
        native = spec.activations and {spec.weight_dtype, spec.activation_dtype} <= set(hardware.native_formats)
        preload = 2 * step if early and native and not shared and least_share >= 2 * step else 0
        prefetch = min(least_share - preload, PREFETCH_BYTES // (spec.out_features * tiling.splits)) // 128 * 128
        return {
            "N": spec.out_features,
            "K": spec.in_features,
            "X_FORMAT": format_name(spec.activation_dtype),
            "W_FORMAT": format_name(spec.weight_dtype),
            "X_BLOCK_ROWS": x_rows,
            "X_BLOCK_COLS": x_cols,
            "W_BLOCK_ROWS": w_rows,
            "W_BLOCK_COLS": w_cols,
            "TILE_M": tile_rows,
            "TILE_N": tiling.outputs,
            "TILE_K": max(power_of_two_above(step), 32),
            "STEP": step,
            "SHARE": share,
            "SPLITS": tiling.splits,
            "GROUPED": bool(spec.experts),
            "STAGES": tiling.stages,
            "UNROLLED": tiling.unrolled,
            "PRELOAD": preload,
            "PREFETCH": prefetch if early else 0,
            "ACCOMPANIED": False,
            "num_warps": tiling.warps,
            **launch_options(device),
        }


def _block_of(granularity: Granularity | None, in_features: int) -> tuple[int, int]:
    """The rows and columns that share a scale, with 0 for all of them."""
    if isinstance(granularity, tuple):
        return granularity[0], granularity[1] if granularity[1] < in_features else 0
    return int(granularity == "row"), 0


@triton.jit(do_not_specialize=["rows", "tokens"])
def _matmul_kernel(
    x: tl.tensor,
    x_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    groups: Groups,
    N: tl.constexpr,
    K: tl.constexpr,
    X_FORMAT: tl.constexpr,
    W_FORMAT: tl.constexpr,
    X_BLOCK_ROWS: tl.constexpr,
    X_BLOCK_COLS: tl.constexpr,
    W_BLOCK_ROWS: tl.constexpr,
    W_BLOCK_COLS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STEP: tl.constexpr,
    SHARE: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUPED: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLLED: tl.constexpr,
    PRELOAD: tl.constexpr,
    PREFETCH: tl.constexpr,
    ACCOMPANIED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    n = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    split = tl.program_id(2)
    # Rows past the end repeat the last one, and are never stored.
    safe_n = n if N % TILE_N == 0 else tl.minimum(n, N - 1)
    if GROUPED:
        await_inputs(EARLY, RELEASE=False)
        expert, m, exists = find_tile(groups, tokens, TILE_M)
        if expert >= groups.EXPERTS:
            return
        safe_m, safe_n = m % rows, expert * N + safe_n
    else:
        m = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
        safe_m, exists = tl.minimum(m, rows - 1), m < rows
    w_rows = w + safe_n.to(tl.int64) * K + split * SHARE
    x_rows = x + safe_m.to(tl.int64) * K + split * SHARE
    # The weight's scales are stored by rows and the input's by columns.
    if W_BLOCK_ROWS > 0:
        w_scale += safe_n // W_BLOCK_ROWS * ((K + W_BLOCK_COLS - 1) // W_BLOCK_COLS if W_BLOCK_COLS > 0 else 1)
    else:
        w_scale += tl.zeros_like(n)
    w_factors = tl.load(w_scale)
    k = tl.arange(0, TILE_K)
    if PRELOAD > 0:
        early_w = [tl.load(w_rows[:, None] + (at + k)[None, :], eviction_policy="evict_first") for at in (0, STEP)]
    if PREFETCH > 0:
        _prefetch(w_rows + PRELOAD, PREFETCH)
    if not GROUPED:
        await_inputs(EARLY, RELEASE=False)
    if ACCOMPANIED:
        release_next_kernel(EARLY)  # Never before the wait: see `Product.starts_next_safely`.
    if x_scale is not None:
        x_scale += safe_m // X_BLOCK_ROWS if X_BLOCK_ROWS > 0 else tl.zeros_like(m)
        x_factors = tl.load(x_scale)
    if PRELOAD > 0:
        early_x = [tl.load(x_rows[:, None] + (at + k)[None, :], exists[:, None], 0.0) for at in (0, STEP)]

    sums = tl.zeros((TILE_N, TILE_M), tl.float32)
    for done in tl.range(PRELOAD, SHARE, STEP, num_stages=STAGES, loop_unroll_factor=UNROLLED):
        start = split * SHARE + done
        if SHARE * SPLITS == K and STEP == TILE_K:
            w_tile = tl.load(w_rows[:, None] + (done + k)[None, :], eviction_policy="evict_first")
            x_tile = tl.load(x_rows[:, None] + (done + k)[None, :], exists[:, None], 0.0)
        else:
            inside = ((k < STEP) & (start + k < K))[None, :]
            w_tile = tl.load(w_rows[:, None] + (done + k)[None, :], inside, 0.0)
            x_tile = tl.load(x_rows[:, None] + (done + k)[None, :], inside, 0.0)
            start = tl.minimum(start, K - 1)
        if x_scale is None and w_tile.dtype.primitive_bitwidth == 8:
            w_tile = widen(w_tile, W_FORMAT, x_tile.dtype)
        elif w_tile.dtype.is_int() or x_tile.dtype.is_int():
            w_tile, x_tile = widen(w_tile, W_FORMAT, tl.float16), widen(x_tile, X_FORMAT, tl.float16)
        if W_BLOCK_COLS > 0 or X_BLOCK_COLS > 0:
            partial = _dot(w_tile, x_tile, tl.zeros_like(sums))
            if W_BLOCK_COLS > 0:
                partial *= tl.load(w_scale + start // W_BLOCK_COLS)[:, None]
            if X_BLOCK_COLS > 0:
                partial *= tl.load(x_scale + start // X_BLOCK_COLS * tl.cdiv(rows, X_BLOCK_ROWS))[None, :]
            sums += partial
        else:
            sums = _dot(w_tile, x_tile, sums)
    # Not sooner: the next product's prefetch should fill the time in which small kernels leave the memory idle.
    if not ACCOMPANIED:
        release_next_kernel(EARLY)
    # Used last, or the loop's first loads would wait for the input. `where` keeps that in registers until here.
    for tile in tl.static_range(PRELOAD // STEP):
        sums = _dot(early_w[tile], tl.where(exists[:, None], early_x[tile], tl.zeros_like(early_x[tile])), sums)

    if W_BLOCK_COLS == 0:
        sums *= w_factors[:, None]
    if x_scale is not None and X_BLOCK_COLS == 0:
        sums *= x_factors[None, :]
    if GROUPED:  # noqa: SIM102 - the second test cannot be compiled without the first.
        if groups.weights is not None:
            sums *= tl.load(groups.weights + m)[None, :]
    if bias is not None:
        sums += tl.load(bias + safe_n, split == 0, 0.0).to(tl.float32)[:, None]
    places = parts + (split * rows + m).to(tl.int64)[None, :] * N + n[:, None]
    tl.store(places, sums.to(parts.dtype.element_ty), exists[None, :] & (n < N)[:, None])


@triton.jit
def _dot(w_tile: tl.tensor, x_tile: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if w_tile.dtype.is_fp8():
        # Added apart, in float32. With `max_num_imprecise_acc` the tensor cores would run one instruction at a time.
        sums += tl.dot(w_tile, x_tile.T)
    elif w_tile.dtype.primitive_bitwidth > x_tile.dtype.primitive_bitwidth:
        # A float32 router. TF32 holds a 16-bit input exactly, and two pieces in it hold 21 bits of the weight.
        high = (w_tile.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        partial = tl.dot(w_tile - high, x_tile.to(tl.float32).T, input_precision="tf32")
        # Added apart, since tensor cores cut their sums off, and that error would grow with K.
        sums += tl.dot(high, x_tile.to(tl.float32).T, partial, input_precision="tf32")
    else:
        sums = tl.dot(w_tile, x_tile.T, sums, input_precision="ieee")
    return sums


@triton.jit
def _prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    sizes = tl.full(starts.shape, BYTES, tl.int32)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [starts.to(tl.int64), sizes], tl.int32, is_pure=False, pack=1)
