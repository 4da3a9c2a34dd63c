"""Attention for a step that may hold both single tokens and prompt chunks."""

from torch import Tensor

from fp8.batch import AttentionBatch
from fp8.kernels.decode_attention import attend_single_tokens
from fp8.kernels.operands import Output
from fp8.kernels.prefill_attention import attend_chunks
from fp8.kernels.rows import quantize
from fp8.kv_cache import KvCache
from fp8.rounding import Activations, Rounding


def attend(
    queries: Tensor, cache: KvCache, batch: AttentionBatch, window: int | None, rounding: Rounding | None
) -> Activations:
    rows, heads, size = queries.shape
    # A prefill program sees one head, too little to scale a row, so a step with chunks rounds afterwards.
    fused = rows == batch.decode_rows and size.bit_count() == 1
    output = Output(rows, heads * size, queries.dtype, queries.device, rounding if fused else None)
    if batch.decode_rows:
        attend_single_tokens(queries, cache, batch, window, output)
    result = output.result()
    if fused:
        return result
    assert isinstance(result, Tensor)
    if rows > batch.decode_rows:
        attend_chunks(queries, cache, batch, window, result)
    return quantize(result, rounding)
