"""Moving a step's single tokens to later positions, by amounts that only the device knows."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.ops.attention.batch import AttentionBatch
from fp8.ops.attention.kv_cache import PAGE_SIZE


class Shift(NamedTuple):
    """Each is int32 [decode rows], and 0 for a row that holds no single token."""

    ahead: Tensor  # How much later than its tables say a row lies. Its pages must reach that far.
    depths: Tensor | None = None  # How many rows of the same sequence come right before it.
    beyond: Tensor | None = None  # How many later positions it sees too, in layers without a window.


def shift_attention(batch: AttentionBatch, shift: Shift) -> AttentionBatch:
    """A row keeps its parts, which are fractions of whatever length the kernels find."""
    beyond = None if batch.window else shift.beyond
    if not shift.ahead.is_cuda:
        return shift_attention_torch(batch, shift.ahead, beyond)
    from fp8.ops.attention import shift_kernel

    return shift_kernel.shift_attention(batch, shift.ahead, beyond)


def shift_attention_torch(batch: AttentionBatch, ahead: Tensor, beyond: Tensor | None) -> AttentionBatch:
    count = sum(span.length == 1 for span in batch.spans)
    positions, slots, parts = batch.positions.clone(), batch.slots.clone(), batch.parts.clone()
    parts[:, 3] += torch.where(parts[:, 0] < 0, 0, (ahead if beyond is None else ahead + beyond)[parts[:, 0]])
    lengths = parts[batch.part_starts[:count], 3]
    moved = positions[:count].add_(ahead[:count])
    pages = [span.pages[position // PAGE_SIZE] for span, position in zip(batch.spans, moved.tolist(), strict=False)]
    slots[:count] = slots.new_tensor(pages) * PAGE_SIZE + moved % PAGE_SIZE
    singles = [span._replace(start=length - 1) for span, length in zip(batch.spans, lengths.tolist(), strict=False)]
    return replace(batch, spans=[*singles, *batch.spans[count:]], positions=positions, slots=slots, parts=parts)
