"""The convolution over a prompt's chunks, and keeping its last inputs."""

import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.operands import Source, load_at
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.recurrent.operands import Net, ring_entry, value_offset
from fp8.ops.recurrent.state import CHUNK, SPAN_FIELDS, RecurrentBatch

ROWS_PER_PROGRAM = 16
# A delta net's chunks use float16, which has three more bits than bfloat16. Its queries and keys are unit vectors.
# Its values and state are held in this unit, so they reach 4e6, and what underflows is far below the norm's epsilon.
VALUE_UNIT = tl.constexpr(64.0)
_CHUNK = tl.constexpr(CHUNK)
_FIELDS = tl.constexpr(SPAN_FIELDS)


def convolve(qkvz: Source, net: Net, batch: RecurrentBatch, mixed: Tensor) -> None:
    """Fill the longer spans' rows of `mixed` [rows, channels]: activated. A delta net's queries and keys are unit."""
    heads = 2 * net.KEY_HEADS.value + net.HEADS.value
    block = max(net.KEY_BLOCK.value, net.VALUE_BLOCK.value)
    options = launch_options(mixed.device)
    rows = mixed.shape[0]
    _convolve_kernel[(heads, batch.chunks.shape[0], CHUNK // ROWS_PER_PROGRAM)](
        qkvz, net, batch.longer, batch.chunks, mixed, rows, ROWS_PER_PROGRAM, block, num_warps=4, **options
    )
    # Apart, since a span's first tokens read the ring that its last ones replace.
    _keep_inputs_kernel[(heads, batch.longer.shape[0])](qkvz, net, batch.longer, rows, block, num_warps=1, **options)


@triton.jit
def locate_chunk(longer: tl.tensor, index: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of the span at `index`: its first row, start, end and source slot, and the position where `chunk` begins."""
    span = longer + index * _FIELDS
    start = tl.load(span + 1)
    first = (start // _CHUNK + chunk - tl.load(span + 3)) * _CHUNK
    return tl.load(span), start, tl.load(span + 3 + 2 * tl.load(span + 4)), tl.load(span + 2), first


@triton.jit
def locate_head(net: Net, index: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The channels of a query, key or value head, in that order, its columns in the product, and which exist."""
    dims = tl.arange(0, BLOCK)
    head = index - 2 * net.KEY_HEADS
    is_value = head >= 0
    key_column = tl.where(index < net.KEY_HEADS, net.QUERY, net.KEY) + index % net.KEY_HEADS * net.KEY_STRIDE
    column = tl.where(is_value, value_offset(net, head) + net.VALUE, key_column)
    channel = tl.where(is_value, head * net.VALUE_SIZE + 2 * net.KEY_HEADS * net.KEY_SIZE, index * net.KEY_SIZE)
    return channel + dims, column + dims, dims < tl.where(is_value, net.VALUE_SIZE, net.KEY_SIZE)


@triton.jit(do_not_specialize=["row_count"])
def _convolve_kernel(
    qkvz: Source,
    net: Net,
    longer: tl.tensor,
    chunks: tl.tensor,
    mixed: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    index = tl.load(chunks + tl.program_id(1))
    if index < 0:
        return
    first_row, start, end, source, first = locate_chunk(longer, index, tl.program_id(1))
    channels, columns, exists = locate_head(net, tl.program_id(0), BLOCK)
    first += tl.program_id(2) * ROWS
    positions = first + tl.arange(0, ROWS)[:, None]
    real = (positions >= start) & (positions < end)
    AS: tl.constexpr = net.rings.dtype.element_ty
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for back in tl.static_range(net.WIDTH):
        fresh = real & (positions - back >= start)
        rows = tl.where(fresh, first_row + positions - back - start, 0)
        inputs = load_at(qkvz, rows, columns[None, :], fresh & exists[None, :], row_count).to(AS)
        if first - back < start:
            held = real & (positions - back < start) & (positions >= back) & exists[None, :]
            inputs += tl.load(ring_entry(net, source, positions - back) + channels[None, :], held, 0.0)
        tap = tl.load(net.taps + (net.WIDTH - 1 - back) * net.CHANNELS + channels, exists, 0.0)
        sums += inputs.to(tl.float32) * tap.to(tl.float32)[None, :]
    if net.tap_biases is not None:
        sums += tl.load(net.tap_biases + channels, exists, 0.0).to(tl.float32)[None, :]
    sums *= sigmoid(sums)
    if net.DELTA:
        if tl.program_id(0) < 2 * net.KEY_HEADS:
            sums *= tl.rsqrt(tl.sum(sums * sums, 1, keep_dims=True) + 1e-6)
        else:
            sums *= 1.0 / VALUE_UNIT
    places = mixed + (first_row + positions - start).to(tl.int64) * net.CHANNELS + channels[None, :]
    tl.store(places, sums.to(mixed.dtype.element_ty), real & exists[None, :])


@triton.jit(do_not_specialize=["row_count"])
def _keep_inputs_kernel(
    qkvz: Source, net: Net, longer: tl.tensor, row_count: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    span = longer + tl.program_id(1) * _FIELDS
    first_row, start, source = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    channels, columns, exists = locate_head(net, tl.program_id(0), BLOCK)
    for save in range(tl.load(span + 4)):
        end, slot = tl.load(span + 5 + 2 * save), tl.load(span + 6 + 2 * save)
        for back in tl.static_range(1, net.WIDTH):
            position = end - back
            if position >= start:
                kept = load_at(qkvz, first_row + position - start, columns, exists, row_count)
            else:
                kept = tl.load(ring_entry(net, source, position) + channels, exists).to(tl.float32)
            tl.store(ring_entry(net, slot, position) + channels, kept.to(net.rings.dtype.element_ty), exists)
        tl.debug_barrier()  # The last save may overwrite what an earlier one read.
