"""Where each tensor lies, from the safetensors index and headers alone.

The safetensors library tells no offsets and opens local files only, while direct reads and range requests need them.
"""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fp8_loaders.errors import CheckpointError, Problems
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.settings import LFS_POINTER, Settings, parse_json, read_json

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
PARALLEL_READS = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_AGAIN = "Copy or download it again."


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str  # As safetensors spells it, such as BF16 or F8_E4M3.
    shape: tuple[int, ...]
    file: str
    offset: int  # From the start of the file.
    nbytes: int
    column_stride: int | None = None  # For a matrix that is stored transposed: the bytes from column to column.

    @property
    def end(self) -> int:
        """In the file. Other tensors' bytes may lie between the columns of a transposed one."""
        if self.column_stride is None:
            return self.offset + self.nbytes
        return self.offset + (self.shape[1] - 1) * self.column_stride + self.nbytes // self.shape[1]

    def by_column(self, content: Any) -> np.ndarray:
        """The bytes [columns, rows, bytes of a value] of a transposed one, in the file's `content` up to `end`."""
        rows, cols = self.shape
        size = self.nbytes // (rows * cols)
        return np.ndarray((cols, rows, size), np.uint8, content, 0, (self.column_stride or 0, size, 1))

    def values_in(self, content: memoryview) -> bytearray:
        """Its values row after row, from the same `content`."""
        return bytearray(content if self.column_stride is None else self.by_column(content).swapaxes(0, 1).tobytes())


@dataclass(frozen=True, slots=True)
class Headers:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, Any]

    def files(self) -> tuple[str, ...]:
        return tuple(sorted({tensor.file for tensor in self.tensors.values()}))


def read_headers(folder: Folder) -> Headers:
    merged = Headers({}, {})
    problems = Problems()
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for future in [pool.submit(read_header, folder, file) for file in weight_files(folder)]:
            with problems.gather():
                header = future.result()
                for name in sorted(header.tensors.keys() & merged.tensors.keys()):
                    files = f"{merged.tensors[name].file} and {header.tensors[name].file}"
                    problems.add(f"{name} is stored in both {files}. Export the model again into an empty folder.")
                merged.tensors.update(header.tensors)
                merged.metadata.update(header.metadata)
    problems.raise_any()
    return merged


def weight_files(folder: Folder) -> list[str]:
    names = folder.names()
    shards = _indexed_files(folder) if INDEX in names else []
    # As in transformers, a single file wins over an index that was left behind.
    if SINGLE_FILE in names and SINGLE_FILE not in shards:
        return [SINGLE_FILE]
    if shards:
        return shards
    if any(re.fullmatch(r"model-.*\.safetensors", name) for name in names):
        raise CheckpointError(f"{folder.describe(INDEX)} is missing, though there are shards. {folder.cure}")
    if "consolidated.safetensors" in names:
        raise CheckpointError(
            f"{folder.describe('consolidated.safetensors')} is in Mistral's native layout, which is not supported. "
            "Use the model's files in transformers' layout."
        )
    if pickles := sorted(name for name in names if re.fullmatch(r"(pytorch_)?model.*\.(bin|pt|pth|ckpt)", name)):
        raise CheckpointError(
            f"{folder.describe(pickles[0])} is a pickle, which can run code when loaded, and there are no safetensors "
            "weights. If you trust it, load it with transformers and call save_pretrained."
        )
    raise CheckpointError(f"{folder.describe(SINGLE_FILE)} is missing, and so is {INDEX}. {folder.cure}")


def _indexed_files(folder: Folder) -> list[str]:
    folder.fetch([INDEX])
    index = Settings(read_json(folder.path / INDEX), f"{folder.path / INDEX}: ")
    weight_map = index.section("weight_map")
    if not weight_map:
        raise index.refuse("weight_map", f"It must name each tensor's file. {_AGAIN}")
    files = set()
    for file in {weight_map.text(tensor) for tensor in weight_map.values}:
        path = PurePosixPath(file.replace("\\", "/"))
        # Judged by name, not by resolving links: the hub's cache links every file to a blob outside the snapshot.
        if path.is_absolute() or ".." in path.parts or not file.isprintable():
            raise CheckpointError(
                f"{folder.describe(INDEX)} points outside the model's folder, at {file}. "
                "Put the shards beside the index, and list them by name."
            )
        files.add(str(path))
    return sorted(files)


def read_header(folder: Folder, file: str) -> Headers:
    where = folder.describe(file)
    start, size = folder.read(file, 0, len(LFS_POINTER))
    if start == LFS_POINTER:
        raise CheckpointError(f"{where} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(start[:8], "little")
    if size >= 8 and not 0 < length <= _LARGEST_HEADER:
        raise CheckpointError(
            f"{where} is not a safetensors file: it claims a header of {length} bytes, "
            f"where the format allows 1 to {_LARGEST_HEADER}. {_AGAIN}"
        )
    if size < 8 + length:
        raise CheckpointError(f"{where} is truncated: it ends inside its header, after {size} bytes. {_AGAIN}")
    entries = parse_json(folder.read(file, 8, length)[0], f"The header of {where}")
    metadata = entries.pop("__metadata__", None)
    tensors = {name: _stored_tensor(name, entry, file, 8 + length, where) for name, entry in entries.items()}

    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise CheckpointError(
                f"{where} is damaged: {tensor.name} overlaps another tensor or leaves a gap. {_AGAIN}"
            )
        end += tensor.nbytes
    if size != end:
        cause = "is truncated" if size < end else "is damaged"
        raise CheckpointError(f"{where} {cause}: it has {size} bytes, but its header describes {end}. {_AGAIN}")
    return Headers(tensors, metadata if isinstance(metadata, dict) else {})


def _stored_tensor(name: str, entry: Any, file: str, data_start: int, where: str) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            # Every dtype's name but BOOL's gives its width first: BF16, F8_E4M3, U8.
            bits = int(width[0]) if (width := re.search(r"[1-9][0-9]?", dtype)) else 8
            if all(type(size) is int and size >= 0 for size in shape) and math.prod(shape) * bits == (end - begin) * 8:
                return StoredTensor(name, dtype, tuple(shape), file, data_start + begin, end - begin)
    raise CheckpointError(f"{where} is damaged: the dtype, shape and offsets of {name} do not agree. {_AGAIN}")
