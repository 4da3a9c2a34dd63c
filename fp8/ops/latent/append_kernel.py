"""The norms after a layer's first product, fused with RoPE and with writing the cache."""

import triton
import triton.language as tl

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above
from fp8.numbers.kernels.operands import Output, Source, Target, column_range, load_row, source_of, store_row
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.latent.cache import LatentCache
from fp8.ops.latent.operands import Angles, Store, angles_of, load_rotated, store_of, store_vector
from fp8.ops.norms import Norm
from fp8.ops.rope import Rotary


def append(
    down: Product,
    norms: tuple[Norm | None, Norm],
    rotary: Rotary,
    cache: LatentCache,
    batch: AttentionBatch,
    rounding: Rounding | None,
) -> Activations | None:
    query_norm, norm = norms
    rows, device = down.shape[0], down.parts.device
    output = query_norm and Output(rows, len(query_norm.weight), cache.dtype, device, rounding)
    _append_latents_kernel[(rows,)](
        source_of(down),
        *(query_norm or (None, 0.0)),
        *norm,
        angles_of(rotary, batch),
        batch.slots,
        store_of(cache.latents),
        store_of(cache.rotated),
        cache.stored_scale,
        output and output.target,
        max(power_of_two_above(output.data.shape[1]), output.group) if output else 0,
        **launch_options(device),
    )
    return output.result() if output else None


@triton.jit
def _append_latents_kernel(
    down: Source,
    query_gains: tl.tensor,
    query_eps: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    angles: Angles,
    slots: tl.tensor,
    latents: Store,
    rotated: Store,
    stored_scale: tl.tensor,
    target: Target,
    QUERY_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    latent = _load_normalized(down, down.COLS - rotated.SIZE - latents.SIZE, gains, eps, latents.SIZE, latents.SIZE)
    key = load_rotated(down, angles, row, down.COLS - rotated.SIZE, tl.arange(0, rotated.SIZE), tl.num_programs(0))
    if QUERY_BLOCK > 0:
        store_row(target, _load_normalized(down, 0, query_gains, query_eps, target.COLS, QUERY_BLOCK), 0)
    if slot >= 0:
        store_vector(latents, slot, latent, stored_scale)
        store_vector(rotated, slot, key, None)


@triton.jit
def _load_normalized(
    source: Source, START: tl.constexpr, gains: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    dims = column_range(BLOCK)
    values = load_row(source, dims + START, dims < SIZE)
    inverse = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    return values * inverse * tl.load(gains + dims, dims < SIZE, 0.0).to(tl.float32)
