"""Checks the files of the hub's cache against the digests that the hub gave them.

One thread must compute all of a SHA-256, which takes far longer than a load. So a file that has matched once gets a
record of its pieces' CRCs, and later starts check those on many threads. Either way, every byte is read.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from fp8_loaders.errors import CheckpointError, Problems

THREADS = 12
PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20  # Stays in a core's cache between the read and the sum.
_SHA256_DIGITS = 64


def digest_in_link(path: Path) -> str | None:
    """The cache links each file to a blob that is named by its SHA-256 or, if Git holds it, by Git's SHA-1."""
    if not path.is_symlink():
        return None
    blob = path.readlink()
    return blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name) else None


def require_digests(digests: Mapping[Path, str]) -> None:
    problems = Problems()
    with ThreadPoolExecutor(THREADS) as pieces, ThreadPoolExecutor(THREADS) as files:
        for future in [files.submit(_require_digest, path, digest, pieces) for path, digest in digests.items()]:
            with problems.gather():
                future.result()
    problems.raise_any()


def _require_digest(path: Path, digest: str, pool: Executor) -> None:
    try:
        sound = _matches_sha256(path, digest, pool) if len(digest) == _SHA256_DIGITS else _matches_sha1(path, digest)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}. Check its rights and its disk.") from None
    if not sound:
        kind = "SHA-256" if len(digest) == _SHA256_DIGITS else "SHA-1"
        raise CheckpointError(
            f"{path} is damaged or was edited: its {kind} is not the hub's, {digest}. Delete {path.resolve()} to have "
            "it downloaded again. To serve edited files, copy the model to a folder of its own."
        )


def _matches_sha1(path: Path, digest: str) -> bool:
    content = path.read_bytes()
    # Git hashes a header too. Some mirrors do not.
    headers = (b"blob %d\0" % len(content), b"")
    return any(hashlib.sha1(header + content, usedforsecurity=False).hexdigest() == digest for header in headers)


def _matches_sha256(path: Path, digest: str, pool: Executor) -> bool:
    starts = range(0, path.stat().st_size, PIECE_BYTES)
    record = _record_path(path, digest)
    with suppress(OSError):  # Without a record, or with a damaged one, the SHA-256 decides.
        if record and record.read_bytes() == b"".join(pool.map(partial(_piece_crc, path), starts)):
            return True
    sha256 = hashlib.sha256()
    crcs = [_piece_crc(path, start, sha256) for start in starts]
    if sha256.hexdigest() != digest:
        return False
    if record and crcs:
        with suppress(OSError):  # The cache may be read-only.
            record.parent.mkdir(exist_ok=True)
            record.write_bytes(b"".join(crcs))
    return True


def _record_path(path: Path, digest: str) -> Path | None:
    """Beside the model's `snapshots` folder, so that it goes when the model is deleted."""
    snapshots = next((folder for folder in path.parents if folder.name == "snapshots"), None)
    return snapshots and snapshots.with_name("fp8-server-checksums") / digest


def _piece_crc(path: Path, start: int, sha256: "hashlib._Hash | None" = None) -> bytes:
    crc = 0
    for chunk in _chunks(path, start):
        crc = zlib.crc32(chunk, crc)
        if sha256:
            sha256.update(chunk)
    return crc.to_bytes(4, "little")


def _chunks(path: Path, start: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_READ_BYTES))
    stop = start + PIECE_BYTES
    with path.open("rb", buffering=0) as file:
        while start < stop and (count := os.preadv(file.fileno(), [buffer[: stop - start]], start)):
            yield buffer[:count]
            start += count
