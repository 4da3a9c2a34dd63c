"""Models on the Hugging Face hub. One that is whole in the cache starts whatever the hub does."""

import logging
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.headers import weight_files
from fp8_loaders.files.hub.cache import ModelCache, is_whole
from fp8_loaders.files.hub.client import HubClient
from fp8_loaders.files.hub.files import HubFolder

logger = logging.getLogger(__name__)


def open_hub(
    repo: str,
    revision: str | None,
    cache_dir: str | Path | None,
    small_files: Callable[[set[str]], list[str]],
    *,
    headers_only: bool,
    config: str = "config.json",
) -> tuple[Folder, str | None]:
    """The model's snapshot folder, named after its commit, and its pipeline tag.

    `small_files` picks, from a model's files, those that are needed beside its weights.
    """
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise CheckpointError(
            f"{repo} is neither a folder nor a hub id. Pass a folder that holds {config}, or an id like owner/name."
        ) from None
    cache = ModelCache(repo, revision or constants.DEFAULT_REVISION, cache_dir)
    cached = cache.best_snapshot()
    can_fall_back = cached is not None and is_whole(cached)
    try:
        client = HubClient(repo, cache.revision, cache.root)
        listing = client.listing(patient=not can_fall_back)
        if config not in listing.digests:
            raise CheckpointError(f"{repo} has no {config}. Choose a model that transformers or PEFT has saved.")
        folder = HubFolder(client, cache, listing, headers_only)
        folder.download(small_files(folder.names()), patient=not can_fall_back)
        if can_fall_back and not headers_only:
            # Now, and not after planning: until a new commit is whole, the old one may still be needed.
            folder.download(weight_files(folder), patient=False)
    except CheckpointError as error:
        if cached is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached copy of %s at commit %s. %s", repo, cached.name, error)
        return Folder(cached, "Start once with access to the hub to download it."), None
    return folder, listing.pipeline_tag
