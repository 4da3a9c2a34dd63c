"""Finds a checkpoint by hub id or folder, and reads its small files. Importing this needs no torch."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.folder import Folder
from fp8_loaders.files.settings import Settings, read_json, read_optional_json
from fp8_loaders.files.tokenizer import added_tokens, load_tokenizer

TEMPLATE_FOLDER = "additional_chat_templates"
_CONFIG_FILES = {"config.json", "generation_config.json", "hf_quant_config.json"}
_TEMPLATE_FILES = {"chat_template.jinja", "chat_template.json"}
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"} | _TEMPLATE_FILES
# What a tokenizer is built from when there is no tokenizer.json.
_VOCABULARY_FILES = {"tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str  # The id or folder, as the user gave it.
    files: Folder
    config: dict[str, Any]
    sha: str | None
    pipeline_tag: str | None
    eos_token_ids: tuple[int, ...]

    @property
    def folder(self) -> Path:
        """Holds the configs, tokenizer and chat template. A hub model's weights arrive when they are loaded."""
        return self.files.path

    def optional_json(self, name: str) -> Settings:
        return _optional_json(self.folder, name)

    def companion_files(self) -> list[str]:
        """The files in `folder` that a quantized copy keeps: tokenizer, templates, generation config and licence."""
        wanted = _TOKENIZER_FILES | _VOCABULARY_FILES | {"generation_config.json"}
        legal = re.compile(r"(licen[cs]e|notice|use_policy)(\.md|\.txt)?", re.IGNORECASE)
        names = sorted(name for name in self.files.names() if name in wanted or legal.fullmatch(name))
        self.files.fetch(names)
        templates = self.folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")
        return names + sorted(f"{TEMPLATE_FOLDER}/{path.name}" for path in templates)


def open_checkpoint(
    id_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    cache_dir: str | Path | None = None,
    headers_only: bool = False,
) -> Checkpoint:
    """Open a folder, or else a hub model. With `headers_only`, neither its tokenizer nor weights are downloaded."""
    name = os.fspath(id_or_folder)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    sha = pipeline_tag = None
    small_files = partial(_small_files, headers_only=headers_only)
    if not name.strip():
        raise CheckpointError("The model's name is empty. Pass a folder, or a hub id like owner/name.")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long or out of reach)
        files = Folder(path.absolute())
        if "config.json" not in files.names():
            raise CheckpointError(f"{path} has no config.json. Pass the folder that holds it and the weights.")
    elif os.path.lexists(path):
        raise CheckpointError(f"{path} is not a folder. Pass the folder that holds config.json and the weights.")
    else:
        from fp8_loaders.files.hub import open_hub  # Its imports take time that a local model need not wait.

        files, pipeline_tag = open_hub(name, revision, cache_dir, small_files, headers_only=headers_only)
        sha = files.path.name
    templates = {f"{TEMPLATE_FOLDER}/{path.name}" for path in files.path.glob(f"{TEMPLATE_FOLDER}/*.jinja")}
    files.fetch(small_files(files.names() | templates))
    config = read_json(files.path / "config.json")
    return Checkpoint(name, files, config, sha, pipeline_tag, _eos_token_ids(files.path, config))


def _small_files(names: set[str], headers_only: bool) -> list[str]:
    wanted = set(_CONFIG_FILES)
    if not headers_only:
        wanted |= _TOKENIZER_FILES if "tokenizer.json" in names else _TOKENIZER_FILES | _VOCABULARY_FILES
        wanted |= {name for name in names if Path(name).match(f"{TEMPLATE_FOLDER}/*.jinja")}
    return sorted(wanted & names)


def _optional_json(folder: Path, name: str) -> Settings:
    return Settings(read_optional_json(folder / name), f"{name}: ")


def _eos_token_ids(folder: Path, config: dict[str, Any]) -> tuple[int, ...]:
    ids: list[int] = []
    model = Settings(config, "config.json: ")
    for settings in (_optional_json(folder, "generation_config.json"), model, model.section("text_config")):
        value = settings.get("eos_token_id", [])
        values = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in values):
            raise settings.refuse("eos_token_id", "It must be a token id or a list of them.")
        ids += [token for token in values if token >= 0]  # Some configs write -1 for none.
    # Whoever needs the tokenizer refuses a damaged one, and `from_pretrained` does not.
    with suppress(CheckpointError):
        ids += _tokenizer_eos(folder)
    return tuple(dict.fromkeys(ids))


def _tokenizer_eos(folder: Path) -> list[int]:
    config = _optional_json(folder, "tokenizer_config.json")
    token = config.get("eos_token") or _optional_json(folder, "special_tokens_map.json").get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        return []
    # Looked at first, as a large vocabulary takes a good part of a second to read.
    if found := [token_id for token_id, content in added_tokens(folder, config) if content == text]:
        return found[:1]
    token_id = load_tokenizer(folder).token_to_id(text)
    return [] if token_id is None else [token_id]
