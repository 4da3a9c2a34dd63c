"""Requests to the hub about one model. Every failure becomes an error that names its real cause."""

import os
import re
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Thread
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from huggingface_hub import HfApi, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff, httpx

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.hub.cache import COMMIT
from fp8_loaders.files.hub.token import find_token

TIMEOUT_SECONDS = 10
_RETRIES = 5
_NOT_THE_HUB = "is not the hub's: a proxy or a sign-in page may be in the way. Check the network and HF_ENDPOINT."

Result = TypeVar("Result")


class Listing(NamedTuple):
    commit: str
    digests: dict[str, str | None]  # Every file, with its SHA-256 if the hub tells it.
    pipeline_tag: str | None


class HubClient:
    def __init__(self, repo: str, revision: str, cache_dir: Path) -> None:
        self.repo = repo
        self._revision = revision
        self._cache_dir = cache_dir
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, token=find_token())

    def listing(self, *, patient: bool) -> Listing:
        """If `patient`, it waits and asks again as a busy hub tells it to. Otherwise it asks once, and briefly."""
        with self._explained():
            # Not `model_info`, which never asks again.
            ask = partial(
                http_backoff,
                "GET",
                f"{self._api.endpoint}/api/models/{self.repo}/revision/{quote(self._revision, safe='')}",
                params={"blobs": True},
                headers=build_hf_headers(token=self._api.token),
                timeout=TIMEOUT_SECONDS,
                max_retries=_RETRIES if patient else 0,
                retry_on_exceptions=(httpx.ReadError, httpx.RemoteProtocolError),
            )
            response = ask() if patient else _in_time(ask)
            hf_raise_for_status(response)
        try:
            model = response.json()
            digests = {file["rfilename"]: (file.get("lfs") or {}).get("sha256") for file in model["siblings"]}
            if COMMIT.fullmatch(model["sha"]):
                return Listing(model["sha"], digests, model.get("pipeline_tag"))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise CheckpointError(f"The answer about {self.repo} {_NOT_THE_HUB}")

    def require_prompt_answer(self, name: str, commit: str) -> None:
        """A download would wait for a hub that is down or busy, for minutes if it says so."""
        with self._explained():
            _in_time(partial(self._api.get_hf_file_metadata, url=self._url(name, commit)))

    def download(self, name: str, commit: str) -> None:
        with self._explained():
            self._api.hf_hub_download(self.repo, name, revision=commit, cache_dir=self._cache_dir)

    def read_range(self, name: str, commit: str, offset: int, length: int) -> tuple[bytes, int] | None:
        """The bytes and the file's size, or None if this hub ignores ranges."""
        with self._explained():
            headers = build_hf_headers(token=self._api.token)
            headers |= {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
            url = self._url(name, commit)
            with http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
                hf_raise_for_status(response)
                size = response.headers.get("Content-Range", "").rpartition("/")[2]
                return (response.read(), int(size)) if response.status_code == 206 and size.isdecimal() else None

    def _url(self, name: str, commit: str) -> str:
        return hf_hub_url(self.repo, name, revision=commit, endpoint=self._api.endpoint)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client lets through those of HTTP, JSON, the disk and Xet's Rust code.
            raise CheckpointError(_explanation(error, self.repo, self._revision)) from error


def _in_time(ask: Callable[[], Result]) -> Result:
    """HTTP's own timeout is for each read, so it never ends an answer that trickles."""
    answer: Future[Result] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=run, daemon=True).start()  # An executor's thread would hold up the process's exit.
    return answer.result(TIMEOUT_SECONDS)


def _explanation(error: BaseException, repo: str, revision: str) -> str:
    # Xet's errors have no type of their own.
    if any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return (
            f"{repo} cannot be downloaded from the hub's Xet storage ({_brief(error)}). "
            "If a firewall blocks that, set HF_HUB_DISABLE_XET=1 to download over plain HTTP."
        )
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explanation(cause, repo, revision)
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms on its hub page, and set HF_TOKEN to a token of that account."
        case errors.RepositoryNotFoundError():
            cure = "Check the spelling; for a private model, set HF_TOKEN."
            return f"{repo} is neither a folder nor a model that the hub shows you. {cure}"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision}. Name one of its branches, tags or commits."
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE, or pass a folder."
        case errors.HfHubHTTPError():
            return f"The hub answered {error.response.status_code} for {repo}. {_cure(error.response.status_code)}"
        case errors.FileMetadataError():
            return f"The answer about a file of {repo} {_NOT_THE_HUB}"
        case httpx.HTTPError() | httpx.InvalidURL() | TimeoutError():
            cure = "Check the network and HF_ENDPOINT, or pass a folder."
            return f"{repo} is not a folder, and the hub cannot be reached ({type(error).__name__}). {cure}"
        case OSError(errno=int()):
            return f"{repo} cannot be saved in the hub's cache: {error}. Free some space, or set HF_HUB_CACHE."
    return f"{repo} cannot be downloaded ({_brief(error)}). Try again, or pass a folder."


def _cure(status: int) -> str:
    if status == httpx.codes.TOO_MANY_REQUESTS:
        return "It limits how often you may ask. Try again later; with HF_TOKEN set, the limit is higher."
    if status >= httpx.codes.INTERNAL_SERVER_ERROR:
        return "It is down or overloaded. Try again later."
    return "Check that HF_TOKEN is valid and may read this model, and that no firewall blocks the hub or its storage."


def _brief(error: BaseException) -> str:
    """Without addresses, which may be signed or hold a password."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {re.sub(r'https?://[^ ]+', '...', first_line)}"
