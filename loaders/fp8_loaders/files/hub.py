"""A checkpoint's files on the Hugging Face hub: parts by range request, whole files into the hub's cache."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx, validate_repo_id

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder

logger = logging.getLogger(__name__)

_TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_TIMEOUT_SECONDS = 10


def open_hub(
    repo: str, revision: str | None, cache_dir: str | Path | None, *, headers_only: bool
) -> tuple[Folder, str | None]:
    """The model's snapshot folder, named after its commit, and its pipeline tag."""
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise CheckpointError(
            f"{repo} is neither a folder nor a hub id. Pass a folder that holds config.json, or an id like owner/name."
        ) from None
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=_token())
    try:
        with _explained(repo, revision):
            info = api.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
            names = {sibling.rfilename for sibling in info.siblings or ()}
            if "config.json" not in names:
                raise CheckpointError(f"{repo} has no config.json. Choose a model in transformers' layout.")
            # Asked for by the revision's name, so that the cache learns its commit for later starts without the hub.
            config = api.hf_hub_download(repo, "config.json", revision=revision, cache_dir=cache_dir)
    except CheckpointError as error:
        cached = try_to_load_from_cache(repo, "config.json", cache_dir=cache_dir, revision=revision)
        if not isinstance(cached, str):
            raise
        if not isinstance(cause := error.__cause__ or error, errors.OfflineModeIsEnabled):
            logger.warning("Using the cached copy of %s, as asking the hub failed (%s).", repo, type(cause).__name__)
        return Folder(Path(cached).parent, "Start once with access to the hub to download it."), None
    return HubFolder(Path(config).parent, api, repo, names, cache_dir, headers_only), info.pipeline_tag


class HubFolder(Folder):
    """A snapshot in the hub's cache, whose files need not have been downloaded yet."""

    def __init__(
        self, path: Path, api: HfApi, repo: str, names: set[str], cache_dir: str | Path | None, headers_only: bool
    ) -> None:
        super().__init__(path)
        self._api = api
        self._repo = repo
        self._names = names
        self._cache_dir = cache_dir
        self._headers_only = headers_only

    def names(self) -> set[str]:
        return self._names

    def describe(self, name: str) -> str:
        return super().describe(name) if (self.path / name).exists() else f"{self._repo}/{name}"

    def read(self, name: str, offset: int, length: int) -> tuple[bytes, int]:
        if not (self.path / name).exists():
            if name not in self._names:
                raise CheckpointError(f"{self.describe(name)} is missing on the hub. Choose a complete revision.")
            if part := self._read_range(name, offset, length):
                return part
            if self._headers_only:
                raise CheckpointError(
                    f"{self.describe(name)} cannot be read in part, as this hub ignores range requests. "
                    f"Run `hf download {self._repo}` first."
                )
            self.fetch([name])
        return super().read(name, offset, length)

    def fetch(self, names: Iterable[str]) -> None:
        # One after another: the hub's client already splits a large file, and Ctrl-C reaches only this thread.
        for name in names:
            if not (self.path / name).exists():
                with _explained(self._repo, self.path.name):
                    self._api.hf_hub_download(self._repo, name, revision=self.path.name, cache_dir=self._cache_dir)

    def _read_range(self, name: str, offset: int, length: int) -> tuple[bytes, int] | None:
        url = hf_hub_url(self._repo, name, revision=self.path.name, endpoint=self._api.endpoint)
        headers = build_hf_headers(token=self._api.token)
        headers |= {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self._repo, self.path.name),
            http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, max_retries=3) as response,
        ):
            hf_raise_for_status(response)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            return (response.read(), int(size)) if response.status_code == 206 and size.isdecimal() else None


def _token() -> str | None:
    """None leaves the choice to huggingface_hub, which knows the token of `hf auth login`."""
    for variable in _TOKEN_VARIABLES:
        if token := os.environ.get(variable, "").strip():
            # An HTTP library would refuse such a header by quoting it.
            if not (token.isascii() and token.isprintable()):
                raise CheckpointError(f"{variable} holds characters that no token has. Set it to the token alone.")
            return token
    return None


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        cure = "Accept its terms on its hub page, and set HF_TOKEN to a token of that account."
        raise CheckpointError(f"{repo} is gated. {cure}") from error
    except errors.RepositoryNotFoundError as error:
        cure = "Check the spelling; for a private model, set HF_TOKEN."
        raise CheckpointError(f"{repo} is neither a folder nor a model that the hub shows you. {cure}") from error
    except errors.RevisionNotFoundError as error:
        cure = "Name one of its branches, tags or commits."
        raise CheckpointError(f"{repo} has no revision {revision}. {cure}") from error
    except errors.OfflineModeIsEnabled as error:
        cure = "Unset HF_HUB_OFFLINE, or pass a folder."
        raise CheckpointError(f"{repo} is not in the cache, and offline mode is on. {cure}") from error
    except errors.HfHubHTTPError as error:
        cure = "Check the id and HF_TOKEN, or try again later."
        raise CheckpointError(f"The hub answered {error.response.status_code} for {repo}. {cure}") from error
    except (httpx.HTTPError, httpx.InvalidURL, errors.LocalEntryNotFoundError) as error:
        cause = f"{repo} is not a folder, and the hub cannot be reached ({type(error).__name__})."
        raise CheckpointError(f"{cause} Check the network and HF_ENDPOINT, or pass a folder.") from error
    except OSError as error:
        cure = "Free some space, or set HF_HUB_CACHE elsewhere."
        raise CheckpointError(f"{repo} cannot be saved in the hub's cache: {error}. {cure}") from error
