"""The delta net for a step that may hold both single tokens and prompt chunks."""

import torch
import triton
import triton.language as tl

from fp8.numbers.kernels.launch import await_inputs, launch_options, power_of_two_above, warps_for
from fp8.numbers.kernels.operands import Output, Source, Target, load_row, source_of, store_row
from fp8.numbers.kernels.rows import COLUMNS_PER_PROGRAM, ELEMENTS_PER_THREAD, quantize
from fp8.numbers.product import Product
from fp8.numbers.rounding import Activations, Rounding
from fp8.ops.activations.kernel import sigmoid
from fp8.ops.norms import Norm
from fp8.ops.recurrent.decode_kernel import advance_single_tokens
from fp8.ops.recurrent.operands import Net, net_of, padded, value_offset
from fp8.ops.recurrent.prefill_kernel import advance_chunks
from fp8.ops.recurrent.state import RecurrentBatch, RecurrentCache
from fp8.ops.recurrent.weights import DeltaWeights


def delta_net(
    qkvz: Product,
    steps: Product,
    weights: DeltaWeights,
    norm: Norm,
    cache: RecurrentCache,
    batch: RecurrentBatch,
    rounding: Rounding | None,
) -> Activations:
    _, heads, _, size = cache.states.shape
    rows, device = qkvz.shape[0], cache.states.device
    net, source, step_source = net_of(weights, cache), source_of(qkvz), source_of(steps)
    read = torch.empty((rows, heads * size), dtype=cache.inputs.dtype, device=device)
    if batch.decode_rows:
        advance_single_tokens(source, step_source, net, batch, read)
    if rows > batch.decode_rows:
        advance_chunks(source, step_source, net, batch, read)

    fused = size == padded(size)
    output = Output(rows, heads * size, read.dtype, device, rounding if fused else None)
    block = power_of_two_above(heads * size) if output.mode == "row" else max(COLUMNS_PER_PROGRAM, output.group)
    heads_at_once = max(block // padded(size), 1)
    _gated_norm_kernel[(rows, -(-heads // heads_at_once))](
        read,
        source,
        net,
        norm.weight,
        norm.eps,
        output.target,
        heads_at_once,
        num_warps=warps_for(block, ELEMENTS_PER_THREAD),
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
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, net.VALUE_BLOCK)[None, :]
    mask = (heads < net.HEADS) & (dims < net.VALUE_SIZE)
    gains = tl.load(weight + dims, dims < net.VALUE_SIZE, 0.0).to(tl.float32)
    await_inputs(EARLY)
    offsets = tl.program_id(0).to(tl.int64) * target.COLS + heads * net.VALUE_SIZE + dims
    values = tl.load(read + offsets, mask, 0.0).to(tl.float32)
    gates = load_row(qkvz, value_offset(net, heads) + dims + net.GATE, mask)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / net.VALUE_SIZE + eps) * gains
    values *= gates * sigmoid(gates)
    if net.VALUE_SIZE == net.VALUE_BLOCK:
        store_row(target, tl.reshape(values, (HEADS * net.VALUE_BLOCK,)), tl.program_id(1) * HEADS * net.VALUE_BLOCK)
    else:
        tl.store(target.data + offsets, values.to(target.data.dtype.element_ty), mask)
