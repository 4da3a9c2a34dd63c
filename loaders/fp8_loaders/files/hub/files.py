"""A commit's files on the hub: parts by range request, whole files into the hub's cache."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.hub.cache import ModelCache
from fp8_loaders.files.hub.client import HubClient, Listing


class HubFolder(Folder):
    """A snapshot in the hub's cache, whose files need not have been downloaded yet."""

    def __init__(self, client: HubClient, cache: ModelCache, listing: Listing, headers_only: bool) -> None:
        super().__init__(cache.snapshot(listing.commit))
        self._client = client
        self._cache = cache
        self._listing = listing
        self._headers_only = headers_only
        self._ranges: dict[str, list[tuple[int, int, int]]] = defaultdict(list)  # Offset, length and CRC, by file.

    def names(self) -> set[str]:
        return set(self._listing.digests)

    def describe(self, name: str) -> str:
        return super().describe(name) if self.has(name) else f"{self._client.repo}/{name}"

    def read(self, name: str, offset: int, length: int) -> tuple[bytes, int]:
        if not self.has(name):
            if name not in self._listing.digests:
                raise CheckpointError(f"{self.describe(name)} is missing on the hub. Choose a complete revision.")
            if part := self._client.read_range(name, self._listing.commit, offset, length):
                self._ranges[name].append((offset, length, zlib.crc32(part[0])))
                return part
            if self._headers_only:
                raise CheckpointError(
                    f"{self.describe(name)} cannot be read in part, as this hub ignores range requests. "
                    f"Run `hf download {self._client.repo}` first."
                )
            self.download([name])
        return super().read(name, offset, length)

    def download(self, names: Iterable[str], *, patient: bool = True) -> None:
        # One after another: the hub's client already splits a large file, and Ctrl-C reaches only this thread.
        for name in names:
            if not self.has(name):
                if not patient:
                    self._client.require_prompt_answer(name, self._listing.commit)
                self._client.download(name, self._listing.commit)

    def fetch(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self._verified]
        if not new:
            return
        super().fetch(new)
        for name in new:
            # Headers and scales were read before there was a whole file to take a digest of.
            for offset, length, crc in self._ranges.pop(name, ()):
                if zlib.crc32(self.read(name, offset, length)[0]) != crc:
                    raise CheckpointError(f"The hub sent two different versions of {self.describe(name)}. Start again.")
        self._cache.remember(self._listing.commit)

    def _digest(self, name: str) -> str | None:
        return super()._digest(name) or self._listing.digests.get(name)  # A cache may have been copied without links.
