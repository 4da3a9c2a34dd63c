"""A checkpoint's files in a local folder."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from fp8_loaders.errors import CheckpointError


class Folder:
    def __init__(self, path: Path, cure: str = "Copy or download it again.") -> None:
        self.path = path
        self.cure = cure  # For a missing file.

    def names(self) -> set[str]:
        try:
            return {entry.name for entry in self.path.iterdir()}
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be listed: {error.strerror}. Check its rights.") from None

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def read(self, name: str, offset: int, length: int) -> tuple[bytes, int]:
        """Up to `length` bytes from `offset`, and the size of the whole file."""
        path = self.path / name
        try:
            # Opening a pipe would block for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise CheckpointError(f"{path} is not a regular file. {self.cure}")
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length), os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            cause = "is a link to a file that is gone" if path.is_symlink() else "is missing"
            raise CheckpointError(f"{path} {cause}. {self.cure}") from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}. Check its rights.") from None

    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present in `path`. Those of a plain folder already are."""
