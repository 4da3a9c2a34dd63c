"""A checkpoint's files in a local folder. Each must stay the file that it was when it was first opened."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.digests import digest_in_link, require_digests


class _Version(NamedTuple):
    """A rename changes the first, and a write the last, even if it puts the time of modification back."""

    inode: int
    size: int
    changed_ns: int


class Folder:
    def __init__(self, path: Path, cure: str = "Copy or download it again.") -> None:
        self.path = path
        self.cure = cure  # For a missing file.
        self._versions: dict[str, _Version] = {}
        self._verified: set[str] = set()

    def names(self) -> set[str]:
        try:
            return {entry.name for entry in self.path.iterdir()}
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be listed: {error.strerror}. Check its rights.") from None

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def has(self, name: str) -> bool:
        """Whether the file is on the disk."""
        return os.path.exists(self.path / name)  # noqa: PTH110 (Path.exists raises for a file that is out of reach)

    @contextmanager
    def open(self, name: str) -> Iterator[FileIO]:
        """Raises, at the latest when the block ends, if what it reads is not the version that was first seen."""
        path = self.path / name
        try:
            # Opening a pipe would block for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise CheckpointError(f"{path} is not a regular file. {self.cure}")
            file = FileIO(path)
        except FileNotFoundError:
            cause = "is a link to a file that is gone" if path.is_symlink() else "is missing"
            raise CheckpointError(f"{path} {cause}. {self.cure}") from None
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}. Check its rights.") from None
        with file:
            self._require_version(name, os.fstat(file.fileno()))
            yield file
            self._require_version(name, os.fstat(file.fileno()))

    def read(self, name: str, offset: int, length: int) -> tuple[bytes, int]:
        """Up to `length` bytes from `offset`, and the size of the whole file."""
        with self.open(name) as file:
            try:
                return os.pread(file.fileno(), length, offset), self._versions[name].size
            except OSError as error:
                raise CheckpointError(f"{file.name} cannot be read: {error.strerror}. {self.cure}") from None

    def download(self, names: Iterable[str]) -> None:
        """Make these files present in `path`. Those of a plain folder already are."""

    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present, hold them to their versions from now on, and check any digests that they have."""
        new = [name for name in names if name not in self._verified]
        self.download(new)
        present = [name for name in new if self.has(name)]  # Whoever reads the others can say more about them.
        for name in present:
            self._require_version(name, (self.path / name).stat())
        require_digests({self.path / name: digest for name in present if (digest := self._digest(name))})
        self._verified.update(present)

    def require_unchanged(self) -> None:
        """Of all files seen so far: new weights must not meet an old config, nor one shard another's successor."""
        for name in list(self._versions):
            if not self.has(name):
                raise CheckpointError(f"{self.path / name} was removed while the model was read. {self.cure}")
            self._require_version(name, (self.path / name).stat())

    def _digest(self, name: str) -> str | None:
        return digest_in_link(self.path / name)

    def _require_version(self, name: str, status: os.stat_result) -> None:
        found = _Version(status.st_ino, status.st_size, status.st_ctime_ns)
        first = self._versions.setdefault(name, found)
        if found != first:
            change = "became shorter" if found.size < first.size else "changed"
            raise CheckpointError(
                f"{self.path / name} {change} while the model was read. Start again once nothing writes to it."
            )
