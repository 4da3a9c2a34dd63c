"""A recurrent step for a token and its drafts. The state is read and written once, and never has to be wound back."""

import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, release_next_kernel
from fp8.numbers.kernels.operands import Source, load_at
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.recurrent.convolution_kernel import locate_head
from fp8.ops.recurrent.operands import Net, load_steps, ring_entry, state_of
from fp8.ops.recurrent.state import RecurrentBatch

VALUES_PER_PROGRAM = 32
WARPS = 4


def advance_rounds(qkvz: Source, steps: Source, net: Net, batch: RecurrentBatch, read: Tensor) -> None:
    """Fill the first `batch.decode_rows` rows of `read`."""
    assert batch.shift is not None
    _, heads, _, value_size = net.states.shape
    tables = (batch.singles, batch.shift.ahead, batch.shift.depths)
    options = launch_options(read.device)
    block = max(net.KEY_BLOCK.value, net.VALUE_BLOCK.value)
    _journal_kernel[(2 * net.KEY_HEADS.value + heads, batch.decode_rows)](
        qkvz, steps, net, *tables, read.shape[0], block, num_warps=1, **options
    )
    block = min(VALUES_PER_PROGRAM, net.VALUE_BLOCK.value)
    most_rows = power_of_two_above(net.JOURNAL.value // 2 + 1)
    _round_kernel[(-(-value_size // block), heads, batch.decode_rows)](
        net, *tables, read, most_rows, block, num_warps=WARPS, **options
    )


@triton.jit
def _journal_entry(net: Net, slot: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The convolution's results, and then each head's write strength and decay."""
    return net.journals + (slot.to(tl.int64) * net.JOURNAL + position % net.JOURNAL) * (net.CHANNELS + 2 * net.HEADS)


@triton.jit(do_not_specialize=["row_count"])
def _journal_kernel(
    qkvz: Source,
    steps: Source,
    net: Net,
    singles: tl.tensor,
    ahead: tl.tensor,
    depths: tl.tensor,
    row_count: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    index, row = tl.program_id(0), tl.program_id(1)
    position, depth = tl.load(singles + 3 * row) + tl.load(ahead + row), tl.load(depths + row)
    source, target = tl.load(singles + 3 * row + 1), tl.load(singles + 3 * row + 2)
    await_inputs(EARLY)
    if target < 0:
        return
    channels, columns, exists = locate_head(net, index, BLOCK)
    AS: tl.constexpr = net.rings.dtype.element_ty
    sums = tl.zeros((BLOCK,), tl.float32)
    if net.tap_biases is not None:
        sums += tl.load(net.tap_biases + channels, exists, 0.0).to(tl.float32)
    newest = load_at(qkvz, row, columns, exists, row_count).to(AS)
    for back in tl.static_range(net.WIDTH):
        fresh = load_at(qkvz, tl.maximum(row - back, 0), columns, exists & (depth >= back), row_count).to(AS)
        from_ring = exists & (depth < back) & (position >= back)
        held = tl.load(ring_entry(net, source, position - back) + channels, from_ring, 0.0)
        tap = tl.load(net.taps + (net.WIDTH - 1 - back) * net.CHANNELS + channels, exists, 0.0)
        sums += tl.where(depth >= back, fresh.to(tl.float32), held.to(tl.float32)) * tap.to(tl.float32)
    tl.store(ring_entry(net, target, position) + channels, newest, exists)
    if (source != target) & (depth == 0):
        for back in tl.static_range(1, net.WIDTH - 1):
            kept = tl.load(ring_entry(net, source, position - back) + channels, exists)
            tl.store(ring_entry(net, target, position - back) + channels, kept, exists)
    sums = tl.where(exists, sums * sigmoid(sums), 0.0)
    entry = _journal_entry(net, target, position)
    head = index - 2 * net.KEY_HEADS
    if head >= 0:
        one = tl.zeros((1,), tl.int32)
        strength, log_decay = load_steps(net, steps, row + one, head, one == 0, row_count)
        tl.store(entry + net.CHANNELS + 2 * head + one, strength)
        tl.store(entry + net.CHANNELS + 2 * head + one + 1, tl.exp(log_decay))
    elif net.DELTA:
        sums *= tl.rsqrt(tl.sum(sums * sums) + 1e-6)
    tl.store(entry + channels, sums, exists)


@triton.jit
def _load_entry(
    net: Net, slot: tl.tensor, position: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    entry = _journal_entry(net, slot, position)
    queries = entry + head // net.GROUP * net.KEY_SIZE + keys
    first_value = entry + 2 * net.KEY_HEADS * net.KEY_SIZE + head * net.VALUE_SIZE
    return (
        tl.load(queries, keys < net.KEY_SIZE, 0.0),
        tl.load(queries + net.KEY_HEADS * net.KEY_SIZE, keys < net.KEY_SIZE, 0.0),
        tl.load(first_value + values, values < net.VALUE_SIZE, 0.0),
        tl.load(entry + net.CHANNELS + 2 * head),
        tl.load(entry + net.CHANNELS + 2 * head + 1),
    )


@triton.jit
def _round_kernel(
    net: Net,
    singles: tl.tensor,
    ahead: tl.tensor,
    depths: tl.tensor,
    read: tl.tensor,
    MOST_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The programs of a sequence's first row run all its rows."""
    release_next_kernel(EARLY)
    part, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, behind = tl.load(singles + 3 * row), tl.load(ahead + row)
    source, target = tl.load(singles + 3 * row + 1), tl.load(singles + 3 * row + 2)
    keys, values = tl.arange(0, net.KEY_BLOCK), part * BLOCK + tl.arange(0, BLOCK)
    is_value = values < net.VALUE_SIZE
    out = read + (row.to(tl.int64) * net.HEADS + head) * net.VALUE_SIZE + values
    if target < 0:
        await_inputs(EARLY, RELEASE=False)
        tl.store(out, 0.0, is_value)
        return
    if tl.load(depths + row) > 0:
        return
    later = tl.arange(0, MOST_ROWS)
    rows = tl.sum((tl.load(depths + row + later, row + later < tl.num_programs(2), -1) == later).to(tl.int32))
    places = keys[:, None] * net.VALUE_SIZE + values[None, :]
    inside = (keys < net.KEY_SIZE)[:, None] & is_value[None, :]
    # An earlier step wrote the state, so it can be read while the kernels before this one still run.
    stored = tl.load(state_of(net, source, head) + places, inside & (first > 0), 0.0, eviction_policy="evict_first")
    skip = 0.0 if net.DELTA else tl.load(net.skips + head)
    await_inputs(EARLY, RELEASE=False)

    last = behind + rows - 1
    query, key, value, strength, decay = _load_entry(net, target, first, head, keys, values)
    for offset in range(last + 1):
        following = _load_entry(net, target, first + tl.minimum(offset + 1, last), head, keys, values)
        state = stored.to(tl.float32) * decay
        written = value - tl.sum(state * key[:, None], 0) if net.DELTA else value
        state += key[:, None] * (strength * written)[None, :]
        stored = state.to(net.states.dtype.element_ty)  # As between two steps of plain decoding.
        if offset == behind:
            tl.store(state_of(net, target, head) + places, stored, inside)
        if offset >= behind:
            found = tl.sum(state * query[:, None], 0)
            found = found * net.KEY_SIZE**-0.5 if net.DELTA else found + skip * value
            tl.store(out + (offset - behind) * (net.HEADS * net.VALUE_SIZE), found.to(read.dtype.element_ty), is_value)
        query, key, value, strength, decay = following
