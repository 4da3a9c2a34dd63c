"""CUDA graphs that read all their tables from one buffer, and share their working memory."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from fp8.ops.attention.batch import upload

Tables = Mapping[str, np.ndarray]


class Graphs:
    """What a graph returns is valid until the next replay of any of them."""

    def __init__(
        self,
        device: torch.device,
        steps: Mapping[Any, tuple[Tables, Callable[..., Any]]],
        spare: int,
        across_ranks: bool = False,
    ) -> None:
        """Record each function on its tables. Later the last of those may grow by `spare` entries."""
        size = max(sum(table.size + 4 for table in tables.values()) for tables, _ in steps.values()) + spare
        self._inputs = torch.empty(size, dtype=torch.int32, device=device)
        self._pool: Any = None
        self._recorded: dict[Hashable, tuple[Callable[[], None], Any]] = {}
        for key, (tables, run) in steps.items():
            step = functools.partial(run, upload(tables, device, self._inputs))
            # Kernels may be compiled during a recording, but cuBLAS cannot start then, and NCCL connects size by size.
            if across_ranks or not self._recorded:
                step()
            self._recorded[key] = self._record(step)

    def replay(self, key: Hashable, tables: Tables) -> Any:
        upload(tables, self._inputs.device, self._inputs)
        replay, result = self._recorded[key]
        replay()
        return result

    def _record(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # NCCL has a thread of its own.
        with torch.cuda.graph(graph, self._pool, _stream(self._inputs.device), capture_error_mode="thread_local"):
            return graph.replay, run()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default lies on whichever GPU captured first. One is kept, as cuBLAS holds a workspace for each."""
    return torch.cuda.Stream(device)
