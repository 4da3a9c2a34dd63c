"""How the Triton product cuts its work into tiles, and how much of its weight it fetches ahead."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fp8.matmul.backends.base import NARROW, ProductSpec
from fp8.numbers.hardware import Hardware, hardware_of
from fp8.numbers.kernels.codes import format_name
from fp8.numbers.kernels.launch import launch_options, power_of_two_above, power_of_two_below
from fp8.numbers.scaled_tensor import Granularity

# Small kernels leave the memory idle, so while they run a product already fetches its weight: each program's first
# two tiles into shared memory, and this many bytes more into the L2 cache. More would hold the small kernels up.
PREFETCH_BYTES = 7 << 20
# Its last programs leave the memory half idle too, so as they end they fetch this much of the next product's weight.
FOLLOWING_BYTES = 6 << 20
PROGRAMS_PER_PROCESSOR = 2  # Reading at full speed takes about so many at once.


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
    unrolled = 1 if tile_rows == 128 else 2
    if spec.experts:  # Measured with benchmarks/experts.py.
        unrolled = 2 if tile_rows == 16 and spec.in_features >= 2048 else 1
        outputs, depth, splits, warps, stages = 128 if tile_rows == 64 else 64, 128, 1, 4, 3
    elif spec.out_features <= NARROW and spec.weight_dtype.itemsize > 1:
        # Too few outputs to fill the GPU, unless tiles are low and sums are split.
        outputs, depth, warps, stages = 16 if tile_rows < 64 else 64, 128, 4, 3
        splits = min(power_of_two_below(spec.in_features // 512), 4) if tile_rows < 128 else 1
        splits = max(splits, 1)
    elif spec.sums_in_order:
        # With no sums to split, few programs must keep the memory busy, and each has its processor to itself.
        outputs, depth, splits, warps = 64, 128, 1, 4
        stages = 7 if spec.out_features <= outputs * hardware.processors else 4
        stages = min(stages, hardware.shared_memory // (depth * unrolled * (outputs + tile_rows)))
    elif tile_rows == 128:
        outputs, depth, splits, warps, stages = 128, 128, 1, 8, 3
    else:
        outputs, depth, warps, stages = 64, 128, 4, 3 if tile_rows == 64 else 4
        resident, tiles = PROGRAMS_PER_PROCESSOR * hardware.processors, -(-spec.out_features // outputs)
        waves, stragglers = divmod(tiles, resident)
        # A last wave of a few programs reads slowly, so it is made shorter.
        ends_thinly = tile_rows == 16 and 0 < waves < 4 and 0 < stragglers < resident // 4
        splits = min(2 if ends_thinly else power_of_two_below(resident // tiles), 4, spec.in_features // 512) or 1
        if ends_thinly:
            unrolled, stages = 1, 5
        elif tile_rows == 32 and spec.in_features > 2048 * splits:
            stages = 3  # A little faster in whole steps of Llama-3.1-8B, where shorter sums lose by it.
    input_bytes = 1 if spec.activations else spec.dtype.itemsize
    widened_bytes = 0 if spec.activations and spec.weight_dtype in hardware.native_formats else 2 * max(input_bytes, 2)
    tile_bytes = outputs * spec.weight_dtype.itemsize + tile_rows * input_bytes
    while depth * unrolled * (stages * tile_bytes + outputs * widened_bytes) > hardware.shared_memory:
        depth //= 2
    return Tiling(tile_rows, outputs, depth, unrolled, splits, warps, stages)


def launch_settings(spec: ProductSpec, weight: Tensor, tile_rows: int, accompanied: bool) -> dict[str, Any]:
    """A product is `accompanied` if its input has another reader, which works beside it."""
    hardware = hardware_of(weight.device)
    tiling = tiling_for(tile_rows, spec, hardware)
    x_rows, x_cols = _block_of(spec.activations, spec.in_features)
    w_rows, w_cols = _block_of(spec.weight_granularity, spec.in_features)
    # A step along K must not cross the edge of a scale's block.
    shared = math.gcd(x_cols, w_cols)
    step = next(size for size in range(tiling.depth, 0, -1) if shared % size == 0)
    share = -(-spec.in_features // (step * tiling.splits)) * step
    least_share = spec.in_features - share * (tiling.splits - 1)  # The last split's.
    aligned = share % 16 == spec.in_features % 16 == weight.data_ptr() % 16 == 0
    early = aligned and least_share > 0 and hardware.dependent_launch and tile_rows < 128 and not spec.experts
    native = spec.activations and {spec.weight_dtype, spec.activation_dtype} <= set(hardware.native_formats)
    # Two programs would fill a processor's shared memory, and leave none for a kernel beside them.
    stages = min(tiling.stages, 3) if accompanied else tiling.stages
    # Preloaded tiles are added last.
    may_preload = (tile_rows == 16 or not accompanied) and not spec.sums_in_order
    preload = 2 * step if early and native and may_preload and step == tiling.depth and least_share >= 2 * step else 0
    programs = -(-spec.out_features // tiling.outputs) * tiling.splits
    first_wave = min(programs, PROGRAMS_PER_PROCESSOR * hardware.processors)
    prefetch = min(least_share - preload, PREFETCH_BYTES // (first_wave * tiling.outputs)) // 128 * 128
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
        "STAGES": stages,
        "UNROLLED": tiling.unrolled,
        "PRELOAD": preload,
        "PREFETCH": prefetch if early else 0,
        "FIRST_WAVE": first_wave,
        "LAST_WAVE": min(programs, hardware.processors) if early else 0,
        "ACCOMPANIED": accompanied,
        "BESIDE": False,
        "num_warps": tiling.warps,
        **launch_options(weight.device),
    }


def _block_of(granularity: Granularity | None, in_features: int) -> tuple[int, int]:
    """The rows and columns that share a scale, with 0 for all of them."""
    if isinstance(granularity, tuple):
        return granularity[0], granularity[1] if granularity[1] < in_features else 0
    return int(granularity == "row"), 0
