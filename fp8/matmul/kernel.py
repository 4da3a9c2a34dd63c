"""The Triton product. It computes W x^T, with the weight as the tall operand, so that few rows waste little."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.matmul.backends.base import ProductSpec
from fp8.matmul.expert_tiles import Groups, find_tile, groups_of
from fp8.matmul.routing import Routing
from fp8.matmul.tiling import FOLLOWING_BYTES, launch_settings
from fp8.numbers.kernels.codes import as_argument, widen
from fp8.numbers.kernels.launch import await_inputs, power_of_two_above, release_next_kernel
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, KeptInput
from fp8.numbers.scaled_tensor import ScaledTensor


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
        self._settings: dict[tuple[int, bool], dict[str, Any]] = {}
        self._following = self._weight[0].view(torch.uint8)
        self._following_bytes = 0

    def precede(self, weight: Tensor) -> None:
        """As it ends, each product is to fetch the start of `weight` into the L2 cache."""
        if weight.is_contiguous() and weight.data_ptr() % 16 == 0:  # As the instruction demands.
            self._following = weight.view(torch.uint8)
            self._following_bytes = min(weight.nbytes, FOLLOWING_BYTES)

    def __call__(self, x: Activations, beside: bool = False) -> Product:
        """With `beside`, it overlaps the product launched last, which `starts_next_safely` and did not make `x`."""
        rows = x.data.shape[0]
        settings = self._settings_for(rows, accompanied=isinstance(x, KeptInput))
        splits = settings["SPLITS"]
        dtype = torch.float32 if splits > 1 or self._exact else self._spec.dtype
        parts = torch.empty((splits, rows, self._spec.out_features), dtype=dtype, device=x.data.device)
        if beside:
            settings = settings | {"BESIDE": True}
        self._launch(x, parts, -(-rows // settings["TILE_M"]), None, settings)
        return Product(parts, starts_next_safely=not beside)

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
        following = (self._following, self._following_bytes // max(settings["LAST_WAVE"], 1) // 128 * 128)
        _matmul_kernel[grid](data.contiguous(), scale, *self._weight, out, *sizes, groups, *following, **settings)

    def _settings_for(self, rows: int, accompanied: bool = False) -> dict[str, Any]:
        tile_rows = min(max(power_of_two_above(rows), 16), 64 if self._spec.experts else 128)
        if self._spec.batch_invariant:  # Another tile would sum in another order.
            tile_rows = 64 if self._spec.experts or self._exact else 128
        key = (tile_rows, accompanied)
        if key not in self._settings:
            self._settings[key] = launch_settings(self._spec, self._weight[0], *key)
        return self._settings[key]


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
    following: tl.tensor,
    following_share: tl.tensor,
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
    FIRST_WAVE: tl.constexpr,
    LAST_WAVE: tl.constexpr,
    ACCOMPANIED: tl.constexpr,
    BESIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    n = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    split = tl.program_id(2)
    turn = split * tl.num_programs(1) + tl.program_id(1)  # Programs start in this order.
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
    SCALES_IN_ROW: tl.constexpr = (K + W_BLOCK_COLS - 1) // W_BLOCK_COLS if W_BLOCK_COLS > 0 else 1
    if W_BLOCK_ROWS > 0 and W_BLOCK_COLS > 0 and W_BLOCK_ROWS % TILE_N == 0 and N % TILE_N == 0:
        # The whole tile shares each scale. A load for each of its rows would slow the loop by a twentieth.
        w_scale += (tl.program_id(1) * TILE_N + (expert * N if GROUPED else 0)) // W_BLOCK_ROWS * SCALES_IN_ROW
    elif W_BLOCK_ROWS > 0:
        w_scale += safe_n // W_BLOCK_ROWS * SCALES_IN_ROW
    else:
        w_scale += tl.zeros_like(n)
    w_factors = tl.load(w_scale)
    k = tl.arange(0, TILE_K)
    if PRELOAD > 0:
        early_w = [tl.load(w_rows[:, None] + (at + k)[None, :], eviction_policy="evict_first") for at in (0, STEP)]
    if PREFETCH > 0 and turn < FIRST_WAVE:
        _prefetch(w_rows + PRELOAD, PREFETCH, TILE_N)
    if not (GROUPED or BESIDE):
        await_inputs(EARLY, RELEASE=False)
    if ACCOMPANIED or BESIDE:
        release_next_kernel(EARLY)  # Never before that wait: see `Product.starts_next_safely`.
    X_CACHE: tl.constexpr = ".cg" if BESIDE else ""  # Without a wait, the L1 cache may be stale.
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
            x_tile = tl.load(x_rows[:, None] + (done + k)[None, :], exists[:, None], 0.0, cache_modifier=X_CACHE)
        else:
            inside = ((k < STEP) & (start + k < K))[None, :]
            w_tile = tl.load(w_rows[:, None] + (done + k)[None, :], inside, 0.0)
            x_tile = tl.load(x_rows[:, None] + (done + k)[None, :], inside, 0.0, cache_modifier=X_CACHE)
            start = tl.minimum(start, K - 1)
        if x_scale is None and w_tile.dtype.primitive_bitwidth == 8:
            w_tile = widen(w_tile, W_FORMAT, x_tile.dtype)
        elif w_tile.dtype.is_int() or x_tile.dtype.is_int():
            w_tile, x_tile = widen(w_tile, W_FORMAT, tl.float16), widen(x_tile, X_FORMAT, tl.float16)
        sums = _add_tile(sums, w_tile, x_tile, w_scale, x_scale, start, rows, W_BLOCK_COLS, X_BLOCK_ROWS, X_BLOCK_COLS)
    # Not sooner: the next product's prefetch should fill the time in which small kernels leave the memory idle.
    if not (ACCOMPANIED or BESIDE):
        release_next_kernel(EARLY)
    # Used last, or the loop's first loads would wait for the input. `where` keeps that in registers until here.
    for tile in tl.static_range(PRELOAD // STEP):
        held = tl.where(exists[:, None], early_x[tile], tl.zeros_like(early_x[tile]))
        first = split * SHARE + tile * STEP
        sums = _add_tile(
            sums, early_w[tile], held, w_scale, x_scale, first, rows, W_BLOCK_COLS, X_BLOCK_ROWS, X_BLOCK_COLS
        )

    if W_BLOCK_COLS == 0:
        sums *= w_factors[:, None]
    if x_scale is not None and X_BLOCK_COLS == 0:
        sums *= x_factors[None, :]
    if GROUPED:  # noqa: SIM102 - the second test cannot be compiled without the first.
        if groups.weights is not None:
            sums *= tl.load(groups.weights + m)[None, :]
    if bias is not None:
        sums += tl.load(bias + safe_n, split == 0, 0.0).to(tl.float32)[:, None]
    if BESIDE:  # `parts` may lie where the other product still reads.
        await_inputs(EARLY, RELEASE=False)
    places = parts + (split * rows + m).to(tl.int64)[None, :] * N + n[:, None]
    tl.store(places, sums.to(parts.dtype.element_ty), exists[None, :] & (n < N)[:, None])
    if LAST_WAVE > 0:
        place = turn - (SPLITS * tl.num_programs(1) - LAST_WAVE)
        if (place >= 0) & (following_share > 0):
            _prefetch(following + place * following_share, following_share, 1)


@triton.jit
def _add_tile(
    sums: tl.tensor,
    w_tile: tl.tensor,
    x_tile: tl.tensor,
    w_scale: tl.tensor,
    x_scale: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    W_BLOCK_COLS: tl.constexpr,
    X_BLOCK_ROWS: tl.constexpr,
    X_BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    """Applies the scales that change along K, for tiles that begin at column `start`."""
    if W_BLOCK_COLS > 0 or X_BLOCK_COLS > 0:
        factors = 1.0
        if W_BLOCK_COLS > 0:
            factors = tl.load(w_scale + start // W_BLOCK_COLS)
            if len(factors.shape) > 0:
                factors = factors[:, None]
        if X_BLOCK_COLS > 0:
            factors *= tl.load(x_scale + start // X_BLOCK_COLS * tl.cdiv(rows, X_BLOCK_ROWS))[None, :]
        sums += tl.dot(w_tile, x_tile.T, input_precision="ieee") * factors
    else:
        sums = _dot(w_tile, x_tile, sums)
    return sums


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
def _prefetch(starts: tl.tensor, size: tl.tensor, COUNT: tl.constexpr) -> None:
    """Ask the L2 cache for `size` bytes at each of `COUNT` places. Further threads hold repeats of those."""
    instruction: tl.constexpr = """{
        .reg .pred own; .reg .b32 thread;
        mov.u32 thread, %tid.x; setp.lt.u32 own, thread, $3;
        @own cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;
    }"""
    operands = [starts.to(tl.int64), size, COUNT]
    tl.inline_asm_elementwise(instruction, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
