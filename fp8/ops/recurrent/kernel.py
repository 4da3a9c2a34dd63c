"""A recurrent layer for a step that may hold both single tokens and prompt chunks."""

import torch
import triton
import triton.language as tl

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Output, Source, Target, column_range, load_row, source_of, store_row
from fp8.numbers.kernels.rows import COLUMNS_PER_PROGRAM, ELEMENTS_PER_THREAD, quantize
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.norms import Norm
from fp8.ops.recurrent.decode_kernel import advance_single_tokens
from fp8.ops.recurrent.operands import Net, net_of, padded, value_offset
from fp8.ops.recurrent.prefill_kernel import advance_chunks
from fp8.ops.recurrent.round_kernel import advance_rounds
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache
from fp8.ops.recurrent.weights import RecurrentWeights


def recur(
    qkvz: Product,
    steps: Product,
    weights: RecurrentWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    _, heads, _, size = cache.states.shape
    rows, device = qkvz.shape[0], cache.states.device
    net, source, step_source = net_of(weights, cache), source_of(qkvz), source_of(steps)
    read = torch.empty((rows, heads * size), dtype=cache.inputs.dtype, device=device)
    if batch.shift is not None:
        advance_rounds(source, step_source, net, batch, read)
    elif batch.decode_rows:
        advance_single_tokens(source, step_source, net, batch, read)
    if rows > batch.decode_rows:
        advance_chunks(source, step_source, net, batch, read)

    # A norm spans a head of the delta net, and a group of heads in Mamba-2.
    width = size if weights.is_delta_net else size * net.GROUP.value
    fused = width == padded(width)
    output = Output(rows, heads * size, read.dtype, device, rounding if fused else None)
    block = power_of_two_above(heads * size) if output.mode == "row" else max(COLUMNS_PER_PROGRAM, output.group)
    norms_at_once = max(block // padded(width), 1)
    _gated_norm_kernel[(rows, -(-heads * size // (width * norms_at_once)))](
        read,
        source,
        net,
        norm.weight,
        norm.eps,
        output.target,
        norms_at_once,
        width,
        padded(width),
        num_warps=warps_for(norms_at_once * padded(width), ELEMENTS_PER_THREAD),
        **launch_options(device),
    )
    return output.result() if fused else quantize(output.data, rounding)


@triton.jit
def _gated_norm_kernel(
    read: tl.tensor,
    qkvz: Source,
    net: Net,
    weight: tl.tensor,
    eps: tl.tensor,
    target: Target,
    NORMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    norms, dims = tl.program_id(1) * NORMS + tl.arange(0, NORMS)[:, None], column_range(BLOCK)[None, :]
    mask = (norms < target.COLS // WIDTH) & (dims < WIDTH)
    features = norms * WIDTH + dims
    gains = tl.load(weight + dims, dims < WIDTH, 0.0) if net.DELTA else tl.load(weight + features, mask, 0.0)
    await_inputs(EARLY)
    offsets = tl.program_id(0).to(tl.int64) * target.COLS + features
    values = tl.load(read + offsets, mask, 0.0).to(tl.float32)
    gates = load_row(qkvz, (value_offset(net, norms) + dims if net.DELTA else features) + net.GATE, mask)
    gated = values * gates * sigmoid(gates)
    measured = values if net.DELTA else gated
    values = gated * tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / WIDTH + eps) * gains.to(tl.float32)
    if WIDTH == BLOCK:
        store_row(target, tl.reshape(values, (NORMS * BLOCK,)), tl.program_id(1) * NORMS * BLOCK)
    else:
        tl.store(target.data + offsets, values.to(target.data.dtype.element_ty), mask)
