"""A stored tensor that the config ties to another is dropped only if it is the same, byte for byte."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import PARALLEL_READS, StoredTensor

_PIECE_BYTES = 4 << 20
_SAMPLE_BYTES = 1024


class Tie(NamedTuple):
    copy: StoredTensor
    original: StoredTensor

    def is_on_disk(self, files: Folder) -> bool:
        return files.has(self.copy.file) and files.has(self.original.file)

    def require_equal(self, files: Folder) -> None:
        """Until both are on the disk, only their first bytes are compared."""
        size = self.copy.nbytes
        if not self.is_on_disk(files):
            size = min(size, _SAMPLE_BYTES)

        def same_from(start: int) -> bool:
            length = min(_PIECE_BYTES, size - start)
            first, second = (files.read(each.file, each.offset + start, length)[0] for each in self)
            return first == second

        alike = (self.copy.dtype, self.copy.shape) == (self.original.dtype, self.original.shape)
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            if not (alike and all(pool.map(same_from, range(0, size, _PIECE_BYTES)))):
                raise CheckpointError(
                    f"{self.copy.name} differs from {self.original.name}, but config.json ties them. "
                    "Set tie_word_embeddings to false to use both."
                )
