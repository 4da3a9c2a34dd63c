"""Streams stored tensors into their final places: large reads, on several threads, with no copy kept on the host."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import torch
from torch import Tensor

from fp8 import fp8_quantize
from fp8_loaders.errors import CheckpointError
from fp8_loaders.folder import Folder
from fp8_loaders.headers import StoredTensor
from fp8_loaders.inventory import FLOATS, FP8_CODES

# One thread copies out of the page cache at a fraction of what the bus to a GPU carries.
THREADS = 12
PIECE_BYTES = 16 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Transfer:
    """Fills `target`, which is contiguous, casting if its dtype is another."""

    stored: StoredTensor
    target: Tensor
    row_scales: Tensor | None = None  # If given, rows are quantized, and their scales go here.
    columns: range | None = None  # If given, `target` holds only these.

    @property
    def stored_dtype(self) -> torch.dtype:
        return FP8_CODES.get(self.stored.dtype) or FLOATS[self.stored.dtype]


@dataclass(frozen=True, slots=True, eq=False)
class _Piece:
    transfer: Transfer
    start: int  # In bytes, from the start of the stored tensor.
    stop: int

    @property
    def rows(self) -> slice:
        """Only for transfers that are cut at the ends of rows."""
        stored = self.transfer.stored
        return slice(self.start * stored.shape[0] // stored.nbytes, self.stop * stored.shape[0] // stored.nbytes)


def read_into(folder: Path, transfers: Sequence[Transfer], device: torch.device) -> None:
    in_file_order = sorted(transfers, key=lambda transfer: (transfer.stored.file, transfer.stored.offset))
    pieces = [piece for transfer in in_file_order for piece in _pieces(transfer)]
    if not pieces:
        return
    queue: SimpleQueue[_Piece] = SimpleQueue()
    for piece in pieces:
        queue.put(piece)
    buffer_bytes = max(piece.stop - piece.start for piece in pieces)
    threads = min(THREADS, os.cpu_count() or 1, len(pieces))
    converting = threading.Lock()
    _synchronize(device)  # The targets' memory may have been freed by work that is still queued.
    with ThreadPoolExecutor(threads) as pool:
        workers = [pool.submit(_work, folder, queue, buffer_bytes, device, converting) for _ in range(threads)]
        try:
            for worker in workers:
                worker.result()
        finally:
            # After a failure or Ctrl-C, the other threads stop at their next piece.
            for _ in _drain(queue):
                pass
    _synchronize(device)


def read_tensor(files: Folder, stored: StoredTensor) -> Tensor:
    """One tensor on the CPU, as it is stored."""
    files.fetch([stored.file])
    raw = torch.empty(stored.nbytes, dtype=torch.uint8, device="cpu")
    _read(files.path / stored.file, stored.offset, raw)
    return raw.view(FP8_CODES.get(stored.dtype) or FLOATS[stored.dtype]).view(stored.shape)


def _pieces(transfer: Transfer) -> Iterator[_Piece]:
    stored, step = transfer.stored, PIECE_BYTES
    if transfer.row_scales is not None or transfer.columns:
        row_bytes = stored.nbytes // stored.shape[0]
        step = max(1, step // row_bytes) * row_bytes
    return (_Piece(transfer, start, min(start + step, stored.nbytes)) for start in range(0, stored.nbytes, step))


def _drain(queue: SimpleQueue[_Piece]) -> Iterator[_Piece]:
    with suppress(Empty):
        while True:
            yield queue.get_nowait()


@torch.inference_mode()  # Lets a thread write to targets that were made in that mode.
def _work(
    folder: Path, queue: SimpleQueue[_Piece], buffer_bytes: int, device: torch.device, converting: threading.Lock
) -> None:
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else nullcontext():
        buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        own_stream = torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else nullcontext()
        for piece in _drain(queue):
            transfer, path = piece.transfer, folder / piece.transfer.stored.file
            # A row's computed scale depends on all of it, so a row that is quantized here is read whole.
            if transfer.columns and transfer.row_scales is None:
                raw = _read_columns(path, piece, transfer.columns, buffer)
                start = piece.rows.start * len(transfer.columns) * transfer.stored_dtype.itemsize
            else:
                raw, start = buffer[: piece.stop - piece.start], piece.start
                _read(path, transfer.stored.offset + start, raw)
            if transfer.target.dtype == transfer.stored_dtype:
                with own_stream:
                    # Blocks this thread alone, after which the buffer is free again.
                    transfer.target.view(-1).view(torch.uint8)[start : start + raw.shape[0]].copy_(raw)
            else:
                # One at a time and on one stream, so that only one piece's float32 temporaries exist.
                with converting:
                    _convert(piece, start, raw.to(device).view(transfer.stored_dtype))


def _convert(piece: _Piece, start: int, values: Tensor) -> None:
    transfer, first = piece.transfer, start // values.itemsize
    if transfer.row_scales is None:
        transfer.target.view(-1)[first : first + values.numel()].copy_(values)
        return
    codes, scales = fp8_quantize(values.view(-1, transfer.stored.shape[1]), granularity="row")
    columns = transfer.columns or range(codes.shape[1])
    transfer.row_scales[piece.rows].copy_(scales)
    transfer.target[piece.rows].copy_(codes[:, columns.start : columns.stop])


def _read_columns(path: Path, piece: _Piece, columns: range, buffer: Tensor) -> Tensor:
    """Mapped, since a read for each row would take millions of system calls."""
    size, rows = piece.transfer.stored_dtype.itemsize, piece.rows.stop - piece.rows.start
    try:
        mapped = np.memmap(path, np.uint8, "r", piece.transfer.stored.offset + piece.start, piece.stop - piece.start)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}. Copy or download it again.") from None
    raw = buffer[: rows * len(columns) * size]
    raw.view(rows, -1).numpy()[:] = mapped.reshape(rows, -1)[:, columns.start * size : columns.stop * size]
    return raw


def _read(path: Path, offset: int, into: Tensor) -> None:
    """Read, not mapped: page faults are several times slower, and a mapped file that shrinks kills the process."""
    left = into.numpy().data
    try:
        with path.open("rb", buffering=0) as file:
            while left:
                count = os.preadv(file.fileno(), [left], offset)
                if count == 0:
                    raise CheckpointError(f"{path} became shorter while it was read. Copy or download it again.")
                left, offset = left[count:], offset + count
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. Copy or download it again.") from None


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
