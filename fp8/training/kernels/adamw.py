"""The AdamW update of one tensor in one pass: clipping, moments, decay, rescaling and rounding."""

import torch
import triton
import triton.language as tl

from fp8.numbers.formats import largest
from fp8.numbers.kernels.codes import as_argument, format_name, scale_for, widen
from fp8.training.kernels.numbers import narrow, raise_to
from fp8.training.update import MIXERS, Step, UpdateTensors, spacing_of

BLOCK, WARPS = 1024, 4
_MIXERS = tl.constexpr(MIXERS)


def update(tensors: UpdateTensors, step: Step) -> None:
    weight, grad, first, second, master, clip, scales = tensors
    # A program keeps to the elements of one scale.
    rows = 1 if scales is None else len(scales.scale)
    cols = weight.numel() // rows
    _adamw_kernel[(rows * -(-cols // BLOCK),)](
        as_argument(weight.detach()),
        grad,
        first,
        second,
        master,
        clip,
        *(scales or (None,) * 4),
        cols,
        *map(float, (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2, step.eps)),
        *map(float, (step.decay, step.step_size, step.correction, step.max_update)),
        step.key,
        master is None and weight.dtype != torch.float32,
        *spacing_of(weight.dtype),
        *((0.0, "") if scales is None else (largest(weight.dtype), format_name(weight.dtype))),
        BLOCK,
        num_warps=WARPS,
    )


@triton.jit(do_not_specialize=["key"])
def _adamw_kernel(
    weight: tl.tensor,
    grad: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    master: tl.tensor,
    clip: tl.tensor,
    scale: tl.tensor,
    absmax: tl.tensor,
    new_scale: tl.tensor,
    new_absmax: tl.tensor,
    cols: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    eps: tl.tensor,
    kept: tl.tensor,
    rate: tl.tensor,
    correction: tl.tensor,
    reach: tl.tensor,
    key: tl.tensor,
    STOCHASTIC: tl.constexpr,
    GAP: tl.constexpr,
    LEAST: tl.constexpr,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(cols, BLOCK)
    row, part = tl.program_id(0) // across, tl.program_id(0) % across
    columns = part.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row.to(tl.int64) * cols + columns, columns < cols

    slope = tl.load(grad + places, inside, 0.0).to(tl.float32)
    if clip is not None:
        slope *= tl.load(clip)
    first = tl.load(first_moment + places, inside, 0.0) * beta1 + slope * rest1
    second = tl.load(second_moment + places, inside, 0.0) * beta2 + slope * slope * rest2
    if master is not None:
        values = tl.load(master + places, inside, 0.0)
    elif scale is not None:
        values = widen(tl.load(weight + places, inside, 0.0), FORMAT, tl.float32) * tl.load(scale + row)
    else:
        values = tl.load(weight + places, inside, 0.0).to(tl.float32)
    values = values * kept - rate * first / (tl.sqrt(second) * correction + eps)
    tl.store(first_moment + places, first, inside)
    tl.store(second_moment + places, second, inside)
    if master is not None:
        tl.store(master + places, values, inside)

    if scale is not None:
        needed = scale_for(tl.load(absmax + row) + reach, LIMIT).to(tl.int32, bitcast=True)
        power = ((needed + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(new_scale + row, power, part == 0)
        values *= _reciprocal_of_power(power)
        values = tl.minimum(tl.maximum(values, -LIMIT, tl.PropagateNan.ALL), LIMIT, tl.PropagateNan.ALL)
    if STOCHASTIC:
        binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        gaps = tl.maximum(binade, LEAST) * GAP
        steps = values * _reciprocal_of_power(gaps)
        below = tl.floor(steps)
        values = tl.where(_uniform(places, key) < steps - below, below + 1.0, below) * gaps
    if scale is not None:
        tl.store(weight + places, narrow(values, LIMIT, FORMAT, weight.dtype.element_ty), inside)
        raise_to(new_absmax + row, tl.max(tl.abs(values)) * power)
    else:
        tl.store(weight + places, values.to(weight.dtype.element_ty), inside)


@triton.jit
def _reciprocal_of_power(power: tl.tensor) -> tl.tensor:
    """Exact, which a GPU's quick division does not promise."""
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _uniform(places: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = places.to(tl.uint32)
    for turn in tl.static_range(3):
        bits = (bits ^ key.to(tl.uint32)) * _MIXERS[turn]
        bits ^= bits >> 15
    return (bits >> 8).to(tl.float32) * (1.0 / (1 << 24))
