"""A drafter's output layer. Reading it is most of what a draft costs, so it may be rounded, or cover fewer tokens."""

import torch
from torch import Tensor

from fp8 import ScaledTensor, fp8_quantize
from fp8.numbers.rows import finish, quantize
from fp8.ops.activations import soft_cap
from fp8_loaders.weights import LinearWeights
from fp8_server.model.architecture import SoftCap
from fp8_server.model.blocks.projection import Dense, Execution, Projection, build_projection
from fp8_server.model.blocks.weights import Role

ROWS_ROUNDED_AT_ONCE = 8192


class OutputLayer:
    def __init__(self, head: Projection, cap: SoftCap | None, ids: Tensor | None = None, vocab_size: int = 0) -> None:
        """`ids` says which of the target's `vocab_size` tokens its rows stand for, unless they stand for all."""
        self._head = head
        self._cap = cap
        self._ids = ids
        self._vocab_size = vocab_size

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, the target's vocabulary]."""
        product = self._head.multiply(quantize(hidden, self._head.rounding))
        logits = soft_cap(product, self._cap.gain, self._cap.cap) if self._cap else finish(product, torch.float32)
        if self._ids is None:
            return logits
        return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._ids, logits)


def rounded_copy(head: Projection, execution: Execution) -> Projection:
    if not isinstance(head, Dense):
        return head
    pieces = [fp8_quantize(rows, granularity="row") for rows in head.weight.split(ROWS_ROUNDED_AT_ONCE)]
    codes = torch.cat([piece.data.view(torch.uint8) for piece in pieces]).view(pieces[0].data.dtype)
    weight = ScaledTensor(codes, torch.cat([piece.scale for piece in pieces]))
    return build_projection([LinearWeights(weight, None, "row")], execution, Role.LOGITS)
