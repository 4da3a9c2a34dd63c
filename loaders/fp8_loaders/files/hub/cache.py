"""One revision of a model in the hub's cache, which other tools fill and change too."""

import re
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import ADAPTER_FILES, weight_files

COMMIT = re.compile("[0-9a-f]{40}")


class ModelCache:
    def __init__(self, repo: str, revision: str, cache_dir: str | Path | None) -> None:
        if revision.startswith("/") or ".." in revision or not revision.isprintable():
            raise CheckpointError(f"{revision} is not a revision. Name a branch, tag or commit.")
        self.revision = revision
        self.root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()
        self._folder = self.root / repo_folder_name(repo_id=repo, repo_type="model")
        self._ref = self._folder / "refs" / revision

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def best_snapshot(self) -> Path | None:
        """The revision's own, unless a stand-in has more of what a server needs."""
        commit = self._commit()
        candidates = [self.snapshot(commit)] if commit else []
        if self.revision == constants.DEFAULT_REVISION:
            candidates += filter(is_whole, self._unnamed_snapshots())
        usable = [path for path in candidates if Folder(path).has("config.json") or is_whole(path)]
        return max(usable, key=lambda path: (is_whole(path), Folder(path).has("tokenizer.json")), default=None)

    def remember(self, commit: str) -> None:
        """Point the revision at `commit`, for starts without the hub. It never leaves a snapshot for a partial one."""
        known = self._commit()
        if known is None or (known != commit and is_whole(self.snapshot(commit))):
            with suppress(OSError):  # The cache may be read-only.
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._folder / f"{uuid4().hex}.incomplete"
                draft.write_text(commit)
                draft.replace(self._ref)

    def _commit(self) -> str | None:
        return self.revision if COMMIT.fullmatch(self.revision) else _read_ref(self._ref)

    def _unnamed_snapshots(self) -> list[Path]:
        """Newest first. Other tools move a branch on as soon as they fetch its config, or download by commit alone."""
        with suppress(OSError):
            named = {_read_ref(ref) for ref in self._folder.glob("refs/**/*")}
            unnamed = [path for path in self._folder.glob("snapshots/*") if path.name not in named]
            return sorted(unnamed, key=lambda path: path.stat().st_mtime_ns, reverse=True)
        return []


def is_whole(snapshot: Path) -> bool:
    folder = Folder(snapshot)
    if not folder.has("config.json"):
        return all(map(folder.has, ADAPTER_FILES))
    try:
        return all(map(folder.has, ["config.json", *weight_files(folder)]))
    except CheckpointError:
        return False


def _read_ref(path: Path) -> str | None:
    try:
        commit = path.read_text(errors="replace").strip()
    except OSError:
        return None
    return commit if COMMIT.fullmatch(commit) else None
