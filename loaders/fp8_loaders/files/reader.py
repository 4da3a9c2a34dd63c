"""Streams stored tensors into their final places: large reads, on several threads, with no copy kept on the host."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from io import FileIO
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from fp8 import fp8_quantize
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.dtypes import FLOATS, FP8_CODES
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import StoredTensor
from fp8_loaders.files.values import holds_nan, nan_error

# One thread copies out of the page cache at a fraction of what the bus to a GPU carries.
THREADS = 12
# Pinning larger buffers delays the first read, and smaller pieces keep the threads waiting for Python.
PIECE_BYTES = 8 << 20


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
    # Where its bytes go, if they go unchanged. Made beforehand: each torch call in a thread hands Python's lock around.
    destination: Tensor | None

    @property
    def rows(self) -> slice:
        """Only for transfers that are cut at the ends of rows."""
        stored = self.transfer.stored
        return slice(self.start * stored.shape[0] // stored.nbytes, self.stop * stored.shape[0] // stored.nbytes)


def read_into(
    folder: Folder, transfers: Sequence[Transfer], device: torch.device, meanwhile: Callable[[], object] = lambda: None
) -> None:
    in_file_order = sorted(transfers, key=lambda transfer: (transfer.stored.file, transfer.stored.offset))
    pieces = [piece for transfer in in_file_order for piece in _pieces(transfer)]
    if not pieces:
        return
    queue = deque(pieces)
    buffer_bytes = max(piece.stop - piece.start for piece in pieces)
    threads = min(THREADS, os.cpu_count() or 1, len(pieces))
    converting = Lock()
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)  # The targets' memory may have been freed by work that is still queued.
    with ExitStack() as stack:
        files = {name: stack.enter_context(folder.open(name)) for name in {each.stored.file for each in transfers}}
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        workers = [pool.submit(_read_pieces, files, queue, buffer_bytes, device, converting) for _ in range(threads)]
        try:
            meanwhile()
            for worker in workers:
                worker.result()
        finally:
            queue.clear()  # After a failure or Ctrl-C, the other threads stop at their next piece.
    synchronize(device)


def read_tensor(files: Folder, stored: StoredTensor) -> Tensor:
    """One tensor on the CPU, as it is stored."""
    files.fetch([stored.file])
    raw = torch.empty(stored.end - stored.offset, dtype=torch.uint8, device="cpu")
    with files.open(stored.file) as file:
        _read(file, stored.offset, raw.numpy().data)
    if stored.column_stride:
        raw = torch.frombuffer(stored.values_in(raw.numpy().data), dtype=torch.uint8)
    tensor = raw.view(FP8_CODES.get(stored.dtype) or FLOATS[stored.dtype]).view(stored.shape)
    if stored.dtype in FP8_CODES and holds_nan(tensor):
        raise nan_error(stored.name)
    return tensor


def _pieces(transfer: Transfer) -> Iterator[_Piece]:
    stored = transfer.stored
    unchanged = transfer.target.dtype == transfer.stored_dtype and not (transfer.columns or stored.column_stride)
    step = PIECE_BYTES // 2 if unchanged else PIECE_BYTES  # A plain copy needs less of Python.
    if transfer.row_scales is not None or transfer.columns or stored.column_stride:
        row_bytes = stored.nbytes // stored.shape[0]
        step = max(1, step // row_bytes) * row_bytes
    target = transfer.target.view(-1).view(torch.uint8) if unchanged else None
    for start in range(0, stored.nbytes, step):
        stop = min(start + step, stored.nbytes)
        yield _Piece(transfer, start, stop, None if target is None else target[start:stop])


def _drain(queue: deque[_Piece]) -> Iterator[_Piece]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


@torch.inference_mode()  # Lets a thread write to targets that were made in that mode.
def _read_pieces(
    files: Mapping[str, FileIO], queue: deque[_Piece], buffer_bytes: int, device: torch.device, converting: Lock
) -> None:
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else nullcontext():
        buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        memory = buffer.numpy().data
        shared_stream = torch.cuda.current_stream() if on_gpu else None
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            for piece in _drain(queue):
                transfer = piece.transfer
                file = files[transfer.stored.file]
                size = piece.stop - piece.start
                # A row's computed scale depends on all of it, so a row that is quantized here is read whole.
                columns = transfer.columns if transfer.row_scales is None else None
                if transfer.stored.column_stride:
                    size = _read_transposed(file, piece, columns or range(transfer.stored.shape[1]), memory)
                elif columns:
                    size = _read_columns(file, piece, columns, memory)
                else:
                    _read(file, transfer.stored.offset + piece.start, memory[:size])
                raw = buffer if size == buffer_bytes else buffer[:size]
                # These copies block this thread alone, after which the buffer is free again.
                if piece.destination is not None:
                    piece.destination.copy_(raw)
                    continue
                # One at a time and on one stream, so that only one piece's float32 temporaries exist.
                with converting, torch.cuda.stream(shared_stream) if on_gpu else nullcontext():
                    _convert(piece, raw.to(device).view(transfer.stored_dtype))


def _convert(piece: _Piece, values: Tensor) -> None:
    transfer = piece.transfer
    columns = transfer.columns
    if transfer.stored.column_stride:
        values = values.view(-1, piece.rows.stop - piece.rows.start).T.flatten()
    if transfer.row_scales is not None:
        codes, scales = fp8_quantize(values.view(-1, transfer.stored.shape[1]), granularity="row")
        transfer.row_scales[piece.rows].copy_(scales)
        transfer.target[piece.rows].copy_(codes[:, columns.start : columns.stop] if columns else codes)
    else:
        first = piece.rows.start * len(columns) if columns else piece.start // values.itemsize
        transfer.target.view(-1)[first : first + values.numel()].copy_(values)


def _read(file: FileIO, offset: int, into: memoryview) -> None:
    """Read, not mapped: page faults are several times slower, and a mapped file that shrinks kills the process."""
    while into:
        try:
            count = os.preadv(file.fileno(), [into], offset)
        except OSError as error:
            raise _unreadable(file.name, error.strerror) from None
        if count == 0:
            raise CheckpointError(f"{file.name} became shorter while it was read. Copy or download it again.")
        into = into[count:]
        offset = offset + count


def _read_columns(file: FileIO, piece: _Piece, columns: range, into: memoryview) -> int:
    """Returns the bytes read. Mapped after all, since a read for each row would take millions of system calls."""
    size = piece.transfer.stored_dtype.itemsize
    rows = piece.rows.stop - piece.rows.start
    mapped = _mapped(file, piece.transfer.stored.offset + piece.start, piece.stop - piece.start)
    return _copy(mapped.reshape(rows, -1)[:, columns.start * size : columns.stop * size], into)


def _read_transposed(file: FileIO, piece: _Piece, columns: range, into: memoryview) -> int:
    """Leaves the piece transposed, since a GPU turns it far faster."""
    stored = piece.transfer.stored
    mapped = _mapped(file, stored.offset, stored.end - stored.offset)
    return _copy(stored.by_column(mapped)[columns.start : columns.stop, piece.rows], into)


def _mapped(file: FileIO, offset: int, size: int) -> np.ndarray:
    try:
        return np.memmap(file, np.uint8, "r", offset, size)
    except (OSError, ValueError) as error:
        raise _unreadable(file.name, error) from None


def _copy(kept: np.ndarray, into: memoryview) -> int:
    np.frombuffer(into, np.uint8, kept.size).reshape(kept.shape)[:] = kept
    return kept.size


def _unreadable(path: object, reason: object) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {reason}. Copy or download it again.")
