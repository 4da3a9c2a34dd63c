"""A recurrent step for one new token per sequence: convolution, gates and update, in one pass over the state."""

import triton
import triton.language as tl
from torch import Tensor

from fp8.numbers.kernels.launch import await_inputs, launch_options, release_next_kernel
from fp8.numbers.kernels.operands import Source, load_at
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.recurrent.operands import Net, load_steps, ring_entry, state_of, value_offset
from fp8.ops.recurrent.state import RecurrentBatch

VALUES_PER_PROGRAM = 64
WARPS = 4


def advance_single_tokens(qkvz: Source, steps: Source, net: Net, batch: RecurrentBatch, read: Tensor) -> None:
    """Fill the first `batch.decode_rows` rows of `read`."""
    _, heads, _, value_size = net.states.shape
    block = min(VALUES_PER_PROGRAM, net.VALUE_BLOCK.value)
    _recurrent_step_kernel[(-(-value_size // block), heads, batch.decode_rows)](
        qkvz, steps, net, batch.singles, read, read.shape[0], block, num_warps=WARPS, **launch_options(read.device)
    )


@triton.jit(do_not_specialize=["row_count"])
def _recurrent_step_kernel(
    qkvz: Source,
    steps: Source,
    net: Net,
    singles: tl.tensor,
    read: tl.tensor,
    row_count: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next_kernel(EARLY)
    part, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, source, target = (
        tl.load(singles + 3 * row),
        tl.load(singles + 3 * row + 1),
        tl.load(singles + 3 * row + 2),
    )
    keys, values = tl.arange(0, net.KEY_BLOCK), part * BLOCK + tl.arange(0, BLOCK)
    is_key, is_value = keys < net.KEY_SIZE, values < net.VALUE_SIZE
    out = read + (row.to(tl.int64) * net.HEADS + head) * net.VALUE_SIZE + values
    if target < 0:
        await_inputs(EARLY, RELEASE=False)
        tl.store(out, 0.0, is_value)
        return
    places, inside = keys[:, None] * net.VALUE_SIZE + values[None, :], is_key[:, None] & is_value[None, :]
    # An earlier step wrote the state and the ring, so they can be read while the kernels before this one still run.
    state = tl.load(state_of(net, source, head) + places, inside & (position > 0), 0.0, eviction_policy="evict_first")
    key_head = head // net.GROUP
    query_channels = key_head * net.KEY_SIZE + keys
    key_channels = query_channels + net.KEY_HEADS * net.KEY_SIZE
    value_channels = head * net.VALUE_SIZE + values + 2 * net.KEY_HEADS * net.KEY_SIZE
    shares_first = is_key & (part == 0) & (head % net.GROUP == 0)
    query, query_tap = _earlier_taps(net, query_channels, is_key, position, source)
    key, key_tap = _earlier_taps(net, key_channels, is_key, position, source)
    value, value_tap = _earlier_taps(net, value_channels, is_value, position, source)
    skip = 0.0 if net.DELTA else tl.load(net.skips + head)
    await_inputs(EARLY, RELEASE=False)

    AS: tl.constexpr = net.rings.dtype.element_ty
    key_columns = key_head * net.KEY_STRIDE + keys
    new_query = load_at(qkvz, row, key_columns + net.QUERY, is_key, row_count).to(AS)
    new_key = load_at(qkvz, row, key_columns + net.KEY, is_key, row_count).to(AS)
    new_value = load_at(qkvz, row, value_offset(net, head) + values + net.VALUE, is_value, row_count).to(AS)
    rows = row + tl.zeros((1,), tl.int32)
    strength, log_decay = load_steps(net, steps, rows, head, rows >= 0, row_count)
    query, key = _silu(query + query_tap * new_query), _silu(key + key_tap * new_key)
    value = _silu(value + value_tap * new_value)

    state = state.to(tl.float32) * tl.exp(log_decay)[:, None]
    if net.DELTA:
        query, key = _unit(query), _unit(key)
        written = strength * (value - tl.sum(state * key[:, None], 0))
    else:
        written = strength * value
    state += key[:, None] * written[None, :]
    tl.store(state_of(net, target, head) + places, state.to(net.states.dtype.element_ty), inside)
    found = tl.sum(state * query[:, None], 0)
    tl.store(out, (found * net.KEY_SIZE**-0.5 if net.DELTA else found + skip * value).to(AS), is_value)
    _append(net, query_channels, shares_first, new_query, position, source, target)
    _append(net, key_channels, shares_first, new_key, position, source, target)
    _append(net, value_channels, is_value, new_value, position, source, target)


@triton.jit
def _earlier_taps(
    net: Net, channels: tl.tensor, mask: tl.tensor, position: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The convolution's sum over the tokens before this one, and the weight of this one."""
    sums = tl.zeros(channels.shape, tl.float32)
    if net.tap_biases is not None:
        sums += tl.load(net.tap_biases + channels, mask, 0.0).to(tl.float32)
    for back in tl.static_range(1, net.WIDTH):
        held = tl.load(ring_entry(net, slot, position - back) + channels, mask & (position >= back), 0.0)
        tap = tl.load(net.taps + (net.WIDTH - 1 - back) * net.CHANNELS + channels, mask, 0.0)
        sums += held.to(tl.float32) * tap.to(tl.float32)
    return sums, tl.load(net.taps + (net.WIDTH - 1) * net.CHANNELS + channels, mask, 0.0).to(tl.float32)


@triton.jit
def _append(
    net: Net,
    channels: tl.tensor,
    mask: tl.tensor,
    newest: tl.tensor,
    position: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
) -> None:
    tl.store(ring_entry(net, target, position) + channels, newest, mask)
    if source != target:
        for back in tl.static_range(1, net.WIDTH - 1):
            held = tl.load(ring_entry(net, source, position - back) + channels, mask)
            tl.store(ring_entry(net, target, position - back) + channels, held, mask)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)
