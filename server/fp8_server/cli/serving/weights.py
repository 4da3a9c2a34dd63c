"""The flags for adapters, and for changing weights while serving."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from fp8_server.cli import flags, secrets
from fp8_server.engine.options import DEFAULT_ADAPTER_SLOTS, OURS
from fp8_server.engine.orders import LoadAdapter

_PANEL = "Weights"
_ADMIN_KEY = f"{OURS}ADMIN_KEY"
_HUB_IDS = re.compile(r"\w[\w.-]*/[\w.*-]+")


class WeightFlags(NamedTuple):
    for_engine: dict[str, Any]
    for_http: dict[str, Any]


def read_flags(
    values: dict[str, Any],
    api_keys: tuple[str, ...],
    lora_adapters: Annotated[
        list[str] | None,
        typer.Option(
            "--lora-adapters",
            "--lora-modules",
            envvar="LORA_ADAPTERS",
            help="Adapters to serve: hub ids, or NAME=FOLDER.",
            metavar="LIST",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    enable_lora: Annotated[
        bool,
        typer.Option(
            "--enable-lora", envvar=f"{OURS}ENABLE_LORA", help="Keep room for later adapters.", rich_help_panel=_PANEL
        ),
    ] = False,
    weight_source: Annotated[
        list[str] | None, flags.ours(_PANEL, "weight-source", "A folder, hub ids or tcp://HOST to allow.", "WHERE")
    ] = None,
    admin_key: Annotated[
        list[str] | None,
        typer.Option(
            envvar=_ADMIN_KEY,
            help="The key for changing weights. By default, --api-key.",
            metavar="KEY",
            rich_help_panel=_PANEL,
        ),
    ] = None,
) -> WeightFlags:
    """`values` are those of the declared flags."""
    adapters = tuple(adapter for text in lora_adapters or () for adapter in _adapters(text))
    names = [*(values["served_model_name"] or ()), values["model_id"]]
    for adapter in adapters:
        if adapter.name in names:
            raise ValueError(f"Two models are named {adapter.name!r}. Give each adapter its own name, as NAME=FOLDER.")
        names.append(adapter.name)
    is_enabled = values["weight_updates"]
    admin_keys = secrets.api_keys(admin_key, None, (_ADMIN_KEY,), "--admin-key") or api_keys
    if is_enabled and not admin_keys:
        raise ValueError(
            "--enable-weight-updates lets callers replace the model, so it needs --admin-key or --api-key."
        )
    if not is_enabled and (weight_source or admin_key):
        raise ValueError("--weight-source and --admin-key are for routes that are off. Add --enable-weight-updates.")
    slots = values["max_loras"]
    if slots is None and enable_lora and (is_enabled or not adapters):
        slots = DEFAULT_ADAPTER_SLOTS
    return WeightFlags(
        {"adapters": adapters, "max_loras": slots},
        {"admin_keys": admin_keys if is_enabled else (), "weight_sources": _sources(weight_source or ())},
    )


def _adapters(text: str) -> Iterator[LoadAdapter]:
    if text.lstrip().startswith("{"):
        yield _from_json(text)
        return
    for entry in filter(None, map(str.strip, text.split(","))):
        name, equals, source = entry.partition("=")
        source, revision = source if equals else name, None
        if "@" in source and not Path(source).is_dir():
            source, _, revision = source.rpartition("@")
        if not (name and source):
            raise ValueError(f"{entry!r} names no adapter. Write a hub id, or NAME=FOLDER.")
        yield LoadAdapter(name if equals else source, source, revision)


def _from_json(text: str) -> LoadAdapter:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        entry = None
    match entry:
        case {"name": str(name), "path": str(path)} if name and path:
            return LoadAdapter(name, path)
    raise ValueError('An adapter in JSON is written {"name": "NAME", "path": "FOLDER"}.')


def _sources(given: Sequence[str]) -> tuple[str, ...]:
    """Folders become absolute, which sets them apart from hub ids."""
    sources = []
    for source in given:
        if Path(source).is_dir():
            sources.append(str(Path(source).resolve()))
        elif re.fullmatch(r"tcp://[\w.-]+", source) or _HUB_IDS.fullmatch(source):
            sources.append(source)
        else:
            raise ValueError(f"--weight-source {source} is not a folder, owner/name, owner/* or tcp://HOST (no port).")
    return tuple(sources)
