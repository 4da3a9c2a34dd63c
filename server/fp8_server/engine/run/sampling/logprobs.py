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
        asking = [row for row, count in enumerate(self._alternatives) if count is not None]
        table = self._table.numpy()[asking]
        ids, values = np.hsplit(table[:, 2:], 2)
        # Flat lists are quicker to make than a list for each row.
        pairs = list(zip(ids.ravel().tolist(), values.view(np.float32).ravel().tolist(), strict=True))
        most = ids.shape[1]
        columns = zip(asking, table[:, 0].view(np.float32).tolist(), table[:, 1].tolist(), strict=True)
        return {
            row: Logprobs(chosen, pairs[index * most : (index + 1) * most][: self._alternatives[row]], rank)
            for index, (row, chosen, rank) in enumerate(columns)
        }
