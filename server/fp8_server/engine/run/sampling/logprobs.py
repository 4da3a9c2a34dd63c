"""Log-probabilities, computed on the device and read once their step has ended."""

import numpy as np
from torch import Tensor

from fp8_server.engine.messages import Logprobs


class PendingLogprobs:
    def __init__(self, table: Tensor, alternatives: list[int | None]) -> None:
        """`table` is what `reference.logprobs` describes. `alternatives` says what each of its rows asked for."""
        self._table = table.to("cpu", non_blocking=True)
        self._alternatives = alternatives

    def read(self) -> dict[int, Logprobs]:
        """For each row that asked."""
        table = self._table.numpy()
        pairs = np.stack(np.hsplit(table[:, 2:], 2), axis=2)  # [rows, most, 2]
        chosen = table[:, 0].view(np.float32).tolist()
        ranks = table[:, 1].tolist()
        new = tuple.__new__  # A named tuple's own constructor is written in Python.
        return {
            row: new(Logprobs, (chosen[row], pairs[row, :count].tobytes(), ranks[row]))
            for row, count in enumerate(self._alternatives)
            if count is not None
        }
