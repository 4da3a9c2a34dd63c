"""The ledger of a checkpoint's tensors: each is taken for a role, skipped by a named rule, or left to be refused."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.dtypes import FLOATS
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import PARALLEL_READS, StoredTensor

EXPORT_AGAIN = "Export the model again."

_SMALL_TENSOR = re.compile(r"(scale|scale_inv|zero_point)$")
# Scales this close together are read at once, since over HTTP a request costs more than the norm between them.
_LARGEST_GAP = 32 << 10
_LARGEST_SCALE = 64 << 20


class Inventory:
    def __init__(self, files: Folder, tensors: dict[str, StoredTensor]) -> None:
        self.files = files
        self.left = dict(tensors)
        self.skipped: dict[str, str] = {}
        small = [t for t in tensors.values() if _SMALL_TENSOR.search(t.name) and 0 < t.nbytes <= _LARGEST_SCALE]
        self._bytes = _read_together(files, small)

    def take(self, name: str) -> StoredTensor | None:
        return self.left.pop(name, None)

    def take_all(self, module: str, spellings: Iterable[str]) -> list[StoredTensor]:
        return [tensor for spelling in spellings if (tensor := self.take(f"{module}.{spelling}"))]

    def skip(self, tensor: StoredTensor, reason: str) -> None:
        self.left.pop(tensor.name, None)
        self.skipped[tensor.name] = reason

    def is_zero(self, tensor: StoredTensor) -> bool:
        return tensor.name in self._bytes and not any(self._bytes[tensor.name])

    def scale(self, tensor: StoredTensor, *, exponent_bytes: bool = False) -> Tensor:
        """A scale's values as flat float32, known to be finite and not negative."""
        if tensor.name not in self._bytes:
            raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, which no scale has. {EXPORT_AGAIN}")
        raw = self._bytes[tensor.name]
        if tensor.dtype == "F8_E8M0" or (tensor.dtype == "U8" and exponent_bytes):
            values = torch.frombuffer(raw, dtype=torch.float8_e8m0fnu).float()
        elif tensor.dtype in FLOATS:
            values = torch.frombuffer(raw, dtype=FLOATS[tensor.dtype]).float()
        else:
            raise CheckpointError(
                f"{tensor.name} is stored as {tensor.dtype}, but this scheme's scales are floats. Correct the "
                "quantization config if the checkpoint is MXFP8. 4-bit schemes are not supported."
            )
        array = values.numpy()
        if (bad := array[~np.isfinite(array) | (array < 0)]).size:
            raise CheckpointError(
                f"{tensor.name} holds {bad[0]:g}, but a scale must be finite and not negative. {EXPORT_AGAIN}"
            )
        return values


def _read_together(files: Folder, tensors: list[StoredTensor]) -> dict[str, bytearray]:
    runs: list[list[StoredTensor]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.file, tensor.offset)):
        last = runs[-1][-1] if runs else None
        if last and last.file == tensor.file and tensor.offset - last.end <= _LARGEST_GAP:
            runs[-1].append(tensor)
        else:
            runs.append([tensor])

    def read(run: list[StoredTensor]) -> dict[str, bytearray]:
        start, length = run[0].offset, max(tensor.end for tensor in run) - run[0].offset
        content = memoryview(files.read(run[0].file, start, length)[0])
        if len(content) != length:
            raise CheckpointError(f"{files.describe(run[0].file)} changed while it was read. Try again.")
        return {t.name: t.values_in(content[t.offset - start : t.end - start]) for t in run}

    def read_share(first: int) -> dict[str, bytearray]:
        """One task for each thread, since a task costs more than a read from the page cache."""
        return {name: content for run in runs[first::PARALLEL_READS] for name, content in read(run).items()}

    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        parts = pool.map(read_share, range(min(len(runs), PARALLEL_READS)))
        return {name: content for part in parts for name, content in part.items()}
