"""The recurrence over prompts, a chunk at a time, on the tensor cores.

In a chunk, with Q, K and V as rows, b the write strengths and G the running sum of the log decays, let
D[i, j] = exp(G[i] - G[j]) for i >= j, and T the inverse of I + (the part of b * K K' * D below the diagonal).
From the state S, the tokens write U = T (b * R), where R = V - exp(G) * K S, and read exp(G) * Q S + (Q K' * D) U.
What multiplies R needs no state, so all chunks compute it at once, and a scan then does the rest. U itself is never
rounded: where keys repeat, its rows cancel and their errors would not.
Mamba-2 needs no T: its tokens write U = b * V, where b is the time step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.hardware import hardware_of
from fp8.numbers.kernels.launch import await_inputs, launch_options
from fp8.numbers.kernels.operands import Source
from fp8.ops.recurrent.convolution_kernel import VALUE_UNIT, convolve, locate_chunk
from fp8.ops.recurrent.operands import Net, load_steps, state_of
from fp8.ops.recurrent.state import CHUNK, SPAN_FIELDS, RecurrentBatch

SOLVE_WARPS = 4
_CHUNK = tl.constexpr(CHUNK)
_FIELDS = tl.constexpr(SPAN_FIELDS)


class ScanTiling(NamedTuple):
    values: int
    warps: int
    stages: int


def scan_tiling(net: Net, device: torch.device) -> ScanTiling:
    """So that one prompt fills the GPU once."""
    hardware, keys = hardware_of(device), net.KEY_BLOCK.value
    block = 32 if net.HEADS.value * net.VALUE_BLOCK.value <= 32 * hardware.processors else 64
    warps = 4
    if keys > 128:  # With 4 warps, Triton 3.6 makes code that reads out of bounds on an H100.
        block, warps = 64, 8
    stage_bytes = 2 * CHUNK * ((2 + net.DELTA.value) * keys + CHUNK + block)
    stages = min(max((hardware.shared_memory - 2 * (keys + 2 * CHUNK) * block) // stage_bytes, 1), 3)
    return ScanTiling(min(block, net.VALUE_BLOCK.value), warps, stages)


def advance_chunks(qkvz: Source, steps: Source, net: Net, batch: RecurrentBatch, read: Tensor) -> None:
    """Fill the rows of `read` that belong to longer spans."""
    rows, device = read.shape[0], read.device
    chunks, heads = batch.chunks.shape[0], net.HEADS.value
    mixed = read.new_empty(rows, net.CHANNELS.value, dtype=torch.float16 if net.DELTA.value else read.dtype)
    scores = mixed.new_empty(chunks, heads, CHUNK, CHUNK)
    log_decays = torch.empty((chunks, heads, CHUNK), dtype=torch.float32, device=device)
    # What turns R into the state's change. Mamba-2 has only the strengths.
    writes = (
        mixed.new_empty(*log_decays.shape, net.KEY_BLOCK.value) if net.DELTA.value else torch.empty_like(log_decays)
    )
    solved = (scores, writes, log_decays)
    options = launch_options(device)
    convolve(qkvz, net, batch, mixed)
    _solve_kernel[(heads, chunks)](
        mixed, steps, net, batch.longer, batch.chunks, *solved, rows, num_warps=SOLVE_WARPS, **options
    )
    block, warps, stages = scan_tiling(net, device)
    _scan_kernel[(-(-net.VALUE_SIZE.value // block), heads, batch.longer.shape[0])](
        mixed, *solved, net, batch.longer, read, block, num_warps=warps, num_stages=stages, **options
    )


@triton.jit
def _load_queries_and_keys(
    net: Net, mixed: tl.tensor, rows: tl.tensor, real: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    dims = tl.arange(0, net.KEY_BLOCK)[None, :]
    places = mixed + rows.to(tl.int64)[:, None] * net.CHANNELS + head // net.GROUP * net.KEY_SIZE + dims
    mask = real[:, None] & (dims < net.KEY_SIZE)
    return tl.load(places, mask, 0.0), tl.load(places + net.KEY_HEADS * net.KEY_SIZE, mask, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def _solve_kernel(
    mixed: tl.tensor,
    steps: Source,
    net: Net,
    longer: tl.tensor,
    chunks: tl.tensor,
    scores: tl.tensor,
    writes: tl.tensor,
    log_decays: tl.tensor,
    row_count: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    head, chunk = tl.program_id(0), tl.program_id(1)
    index = tl.load(chunks + chunk)
    if index < 0:
        return
    first_row, start, end, _, first = locate_chunk(longer, index, chunk)
    tokens = tl.arange(0, _CHUNK)
    real = (first + tokens >= start) & (first + tokens < end)
    rows = tl.where(real, first_row + first + tokens - start, 0)
    queries, keys = _load_queries_and_keys(net, mixed, rows, real, head)
    strengths, log_decay = load_steps(net, steps, rows, head, real, row_count)
    running = tl.cumsum(log_decay)
    at = (chunk * net.HEADS + head).to(tl.int64) * _CHUNK
    tl.store(log_decays + at + tokens, running)

    later, earlier = tokens[:, None], tokens[None, :]
    decays = tl.exp(tl.where(later >= earlier, running[:, None] - running[None, :], float("-inf")))
    AS: tl.constexpr = scores.dtype.element_ty
    square = scores + (at + later) * _CHUNK + earlier
    reads = (tl.dot(queries, keys.T) * decays).to(AS)
    if net.DELTA:
        inverse = _invert(tl.dot(keys, keys.T) * decays * strengths[:, None]).to(AS)
        tl.store(square, (tl.dot(reads, inverse) * strengths[None, :]).to(AS))
        whole = tl.sum(tl.where(tokens == _CHUNK - 1, running, 0.0))
        lasting = (inverse * tl.exp(whole - running)[:, None]).to(AS)
        places = writes + (at + later) * net.KEY_BLOCK + tl.arange(0, net.KEY_BLOCK)[None, :]
        tl.store(places, (tl.dot(lasting.T, keys) * strengths[:, None]).to(AS))
    else:
        tl.store(square, reads)
        tl.store(writes + at + tokens, strengths)


@triton.jit
def _invert(matrix: tl.tensor) -> tl.tensor:
    """The inverse of I plus the part of `matrix` below the diagonal."""
    later, earlier = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    overlaps = tl.where(later > earlier, matrix, 0.0).to(tl.float16)
    # Inverses of blocks on the diagonal are joined in pairs. Unlike a power series, every entry stays about 1 or less.
    apart = later ^ earlier
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -overlaps.to(tl.float32), 0.0))
    for level in tl.static_range(1, 6):
        between = tl.where(apart >> level == 1, -overlaps, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, between).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
def _scan_kernel(
    mixed: tl.tensor,
    scores: tl.tensor,
    writes: tl.tensor,
    log_decays: tl.tensor,
    net: Net,
    longer: tl.tensor,
    read: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The state's columns are independent, so a program follows some of them through a whole span."""
    await_inputs(EARLY)
    AS: tl.constexpr = mixed.dtype.element_ty
    head, span = tl.program_id(1), longer + tl.program_id(2) * _FIELDS
    first_row, start, saves = tl.load(span), tl.load(span + 1), tl.load(span + 4)
    if saves == 0:
        return
    chunk_offset = tl.load(span + 3) - start // _CHUNK
    tokens, dims = tl.arange(0, _CHUNK), tl.arange(0, net.KEY_BLOCK)[:, None]
    values = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_value = values < net.VALUE_SIZE
    places, inside = dims * net.VALUE_SIZE + values, (dims < net.KEY_SIZE) & is_value
    state = tl.load(state_of(net, tl.load(span + 2), head) + places, inside & (start > 0), 0.0).to(tl.float32)
    UNIT: tl.constexpr = VALUE_UNIT if net.DELTA else 1.0
    state *= 1.0 / UNIT
    columns = head * net.VALUE_SIZE + values
    skip = 0.0 if net.DELTA else tl.load(net.skips + head)
    done = start
    for save in range(saves):
        end = tl.load(span + 5 + 2 * save)
        for chunk in range(done // _CHUNK, tl.cdiv(end, _CHUNK)):
            positions = chunk * _CHUNK + tokens
            real = (positions >= start) & (positions < end)
            rows, mask = first_row + positions - start, real[:, None] & is_value
            queries, keys = _load_queries_and_keys(net, mixed, rows, real, head)
            wide_rows = rows.to(tl.int64)[:, None]
            given = tl.load(mixed + wide_rows * net.CHANNELS + 2 * net.KEY_HEADS * net.KEY_SIZE + columns, mask, 0.0)
            at = ((chunk_offset + chunk) * net.HEADS + head).to(tl.int64) * _CHUNK
            score = tl.load(scores + (at + tokens[:, None]) * _CHUNK + tokens[None, :])
            running, whole = tl.load(log_decays + at + tokens)[:, None], tl.load(log_decays + at + _CHUNK - 1)

            before, decay = state.to(AS), tl.exp(running)
            if net.DELTA:
                write = tl.load(writes + (at + tokens[:, None]) * net.KEY_BLOCK + tl.arange(0, net.KEY_BLOCK)[None, :])
                written = (given - decay * tl.dot(keys, before)).to(AS)
                state = tl.dot(write.T, written, state * tl.exp(whole))
            else:
                written = tl.load(writes + at + tokens)[:, None] * given
                state = tl.dot(keys.T, (written * tl.exp(whole - running)).to(AS), state * tl.exp(whole))
            out = tl.dot(score, written.to(AS), decay * tl.dot(queries, before))
            out = out * (UNIT * net.KEY_SIZE**-0.5) if net.DELTA else out + skip * given.to(tl.float32)
            tl.store(read + wide_rows * (net.HEADS * net.VALUE_SIZE) + columns, out.to(read.dtype.element_ty), mask)
        target = state_of(net, tl.load(span + 6 + 2 * save), head)
        tl.store(target + places, (state * UNIT).to(net.states.dtype.element_ty), inside)
        done = end
