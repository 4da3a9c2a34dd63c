"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from fp8_loaders.errors import printable
from fp8_loaders.files.checkpoint import TEMPLATE_FOLDER

_MOST_LINKS = 40  # As many as Linux follows.


class ExportError(ValueError):
    """A checkpoint cannot be written. The message names the cause and the cure."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@contextmanager
def staged_folder(target: Path, *, overwrite: bool = False, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """An empty folder to fill, which becomes `target` if the block ends without an error.

    `overwrite` lets it replace a checkpoint, unless that holds one of the `inputs`.
    """
    target = Path(os.path.realpath(os.path.expanduser(target)))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        _require_replaceable(target, overwrite, inputs := list(inputs))
        # Beside the target, as a rename cannot cross file systems. A fixed name lets a run clear a killed one's files.
        workspace = target.with_name(f".{target.name}.partial")
        if workspace.is_symlink() or _holds_any(workspace, inputs):
            raise ExportError(f"{workspace} would be emptied, but is a link or holds this run's input. Move it away.")
        with _locked_workspace(workspace, target):
            new, old = workspace / "new", workspace / "old"
            new.mkdir()
            yield new
            for path in [*new.rglob("*"), new]:
                _flush(path)
            _require_replaceable(target, overwrite, inputs)  # Hours may have passed.
            _swap(new, target, old)
            _flush(target.parent)
    except OSError as error:
        raise ExportError(
            f"{target} cannot be written: {error.strerror or error}. Check the rights and the free space there."
        ) from error


def _require_replaceable(target: Path, overwrite: bool, inputs: list[Path]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise ExportError(f"{target} is a file. Name a new folder.")
    if _holds_any(target, inputs):
        raise ExportError(
            f"{target} holds this run's input, or what it links to, which would be lost. Name another folder."
        )
    if target.is_mount() or Path.cwd().is_relative_to(target):
        kind = "a mount point" if target.is_mount() else "in use as the working folder"
        raise ExportError(f"{target} is {kind}, and cannot be replaced in one step. Name a new folder inside it.")
    entries = list(target.iterdir())
    if not entries:
        return
    has_folders = any(entry.is_dir() and entry.name != TEMPLATE_FOLDER for entry in entries)
    if has_folders or not (target / "config.json").is_file() or not any(target.glob("*.safetensors")):
        raise ExportError(f"{target} holds other things than a checkpoint, so it is never replaced. Name a new folder.")
    if not overwrite:
        raise ExportError(f"{target} already holds a checkpoint. Name a new folder, or pass --overwrite.")


def _holds_any(folder: Path, inputs: list[Path]) -> bool:
    """Whether replacing `folder` would change what is found at one of `inputs`, or inside one."""
    if not folder.exists():
        return False
    inner = [Path(root, name) for path in inputs for root, *names in os.walk(path) for name in chain(*names)]
    links = [path for path in inner if path.is_symlink() and not path.parent.resolve().is_relative_to(folder)]
    places = {place for path in [*inputs, *links] for place in _places_on_the_way(path)}
    # Not by name, since a mount can give a folder a second one.
    return any(place.exists() and place.samefile(folder) for place in places)


def _places_on_the_way(path: Path) -> Iterator[Path]:
    """A link may pass through a folder and end elsewhere."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if not path.is_symlink():
            path = Path(os.path.normpath(path))
            yield from (path, *path.parents)
            return
        yield from path.parents
        path = path.parent / path.readlink()


@contextmanager
def _locked_workspace(workspace: Path, target: Path) -> Iterator[None]:
    workspace.mkdir(parents=True, exist_ok=True)
    with (workspace / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExportError(f"Another run is writing {target}. Wait for it, or name another folder.") from None
        try:
            for leftover in filter(Path.is_dir, list(workspace.iterdir())):
                shutil.rmtree(leftover)
            yield
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def _swap(new: Path, target: Path, old: Path) -> None:
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)


def _flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
