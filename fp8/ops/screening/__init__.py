"""Finding the best tokens of a 16-bit output layer while reading half of its bytes.

An int8 copy bounds each token's score from both sides. Only the tokens whose upper bound reaches the best lower bound
can win, and their scores come from the stored weights. So the winner is that of the whole product, which is its twin.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# With more rows the copy's arithmetic takes as long as reading the stored weights.
MOST_ROWS = 32


class Screen(NamedTuple):
    weight: Tensor  # [vocab, size], as it is stored.
    codes: Tensor  # int8 [vocab, size]
    measures: Tensor  # float32 [3, vocab]: each row's scale, the length of its copy, and that of its error.

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        measures = torch.empty((3, len(weight)), dtype=torch.float32, device=weight.device)
        screen = cls(weight, torch.empty_like(weight, dtype=torch.int8), measures)
        screen.refresh()
        return screen

    def refresh(self) -> None:
        """After `weight` was written to."""
        from fp8.ops.screening import kernel  # A CPU build of torch brings no Triton.

        kernel.copy_weight(self)

    def contenders(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab]: `hidden @ weight.T`, with -inf for nearly all tokens that are not a row's best."""
        from fp8.ops.screening import kernel

        return kernel.score_contenders(self, hidden)
