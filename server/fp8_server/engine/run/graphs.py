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
        self, device: torch.device, steps: Mapping[Any, tuple[Tables, Callable[..., Any]]], spare: int
    ) -> None:
        """Record each function on its tables. Later the last of those may grow by `spare` entries."""
        size = max(sum(table.size + 4 for table in tables.values()) for tables, _ in steps.values()) + spare
        self._inputs = torch.empty(size, dtype=torch.int32, device=device)
        self._pool: Any = None
        torch.cuda.empty_cache()  # The graphs' pool cannot use what other steps have freed.
        self._recorded = {
            key: self._record(functools.partial(run, upload(tables, device, self._inputs)))
            for key, (tables, run) in steps.items()
        }
        torch.cuda.empty_cache()

    def replay(self, key: Hashable, tables: Tables) -> Any:
        upload(tables, self._inputs.device, self._inputs)
        replay, result = self._recorded[key]
        replay()
        return result

    def _record(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        run()  # Compiling is not allowed during capture.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would wait for the device and empty the allocator's cache for every graph.
        with torch.cuda.stream(_stream(self._inputs.device)):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has a thread of its own.
            try:
                return graph.replay, run()
            finally:
                graph.capture_end()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's default lies on whichever GPU captured first. One is kept, as cuBLAS holds a workspace for each."""
    return torch.cuda.Stream(device)
