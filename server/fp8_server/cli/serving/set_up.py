"""Reads the flags of `serve` and their variables, checks them, and starts nothing."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from fp8_server.api.http.settings import Settings
from fp8_server.cli import flags, logs, secrets
from fp8_server.cli.serving import arguments, replies, tgi_flags, weights
from fp8_server.engine.options import EngineOptions, Rendezvous
from fp8_server.engine.workers import launch

_VLLM_PORT = 8000
_MAX_DEFAULT_BATCH_SIZE = 512


@dataclass(frozen=True, slots=True)
class SetUp:
    """What the flags and their variables ask for, once checked."""

    options: EngineOptions
    settings: Settings
    local_ranks: int
    hostname: str | None
    port: int
    set_up_logging: Callable[[], None]
    notes: list[str]  # For the log.


def _option(panel: str, variable: str | None, meaning: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, envvar=variable, help=meaning, rich_help_panel=panel, **details)


# The model may be an argument instead. Unless it is given, the batch's size follows --max-concurrent-requests.
_ENGINE_FLAGS = [
    each.replace(default=None) if each.name in ("model_id", "max_batch_size") else each
    for each in flags.declared_by(EngineOptions)
]
_HTTP_FLAGS = flags.declared_by(Settings)
_REPLY_FLAGS = list(inspect.signature(replies.read_flags).parameters.values())[1:]
_WEIGHT_FLAGS = list(inspect.signature(weights.read_flags).parameters.values())[2:]


@flags.takes([*_ENGINE_FLAGS, *_HTTP_FLAGS, *_REPLY_FLAGS, *_WEIGHT_FLAGS, *tgi_flags.parameters()])
def read_flags(
    context: typer.Context,
    model: Annotated[str | None, typer.Option(hidden=True)] = None,  # Where the first argument is put.
    enable_prefix_caching: Annotated[bool | None, typer.Option(hidden=True)] = None,
    num_shard: Annotated[
        int | None,
        _option(
            "Model",
            "NUM_SHARD",
            "Split the model among this many GPUs.",
            "--num-shard",
            "--tensor-parallel-size",
            min=1,
            metavar="N",
        ),
    ] = None,
    sharded: Annotated[str | None, typer.Option(envvar="SHARDED", hidden=True)] = None,
    max_input_length: Annotated[int | None, typer.Option(envvar="MAX_INPUT_LENGTH", min=1, hidden=True)] = None,
    hostname: Annotated[
        str | None,
        _option(
            "Serving", None, "By default 127.0.0.1, or 0.0.0.0 for the launcher.", "--hostname", "--host", metavar="IP"
        ),
    ] = None,
    port: Annotated[
        int,
        _option(
            "Serving",
            "PORT",
            "8000 after `serve MODEL`. 0 takes a free one.",
            "--port",
            "-p",
            min=0,
            max=65535,
            metavar="N",
        ),
    ] = 3000,
    api_key: Annotated[
        list[str] | None, _option("Serving", "API_KEY", "Require this bearer token. May be repeated.", metavar="KEY")
    ] = None,
    api_key_file: Annotated[
        str | None, _option("Serving", "API_KEY_FILE", "Read that token from a file.", metavar="FILE")
    ] = None,
    cors_allow_origin: Annotated[
        list[str] | None, _option("Serving", "CORS_ALLOW_ORIGIN", "May be repeated. By default, any.", metavar="URL")
    ] = None,
    json_output: Annotated[bool, _option("Serving", "JSON_OUTPUT", "Log JSON lines.", "--json-output")] = False,
    version: flags.Version = False,
    **values: Any,
) -> SetUp:
    notes = tgi_flags.review(values) + context.meta[arguments.NOTES]
    if model and flags.source_of(context, "model_id") == "COMMANDLINE":
        raise ValueError("The model is named twice: by --model-id, and by an argument that is no flag's value.")
    values["model_id"] = model or values["model_id"]
    if not values["model_id"]:
        raise ValueError("Name the model: `fp8-server serve MODEL`, or --model-id MODEL for TGI's conventions.")
    if model and flags.source_of(context, "port") == "DEFAULT":
        port = _VLLM_PORT
    if enable_prefix_caching is not None:
        values["prefix_caching"] = enable_prefix_caching
    reply_settings = replies.read_flags(
        "openai" if model else "tgi", **{each.name: values[each.name] for each in _REPLY_FLAGS}
    )
    conventions = reply_settings["conventions"]
    notes.append(f"Replies follow the {conventions.name} conventions. --conventions changes that.")
    for name in (each.name for each in _HTTP_FLAGS if flags.source_of(context, each.name) == "DEFAULT"):
        values[name] = getattr(conventions, name, values[name])
    if values["max_input_tokens"] and max_input_length:
        raise ValueError("--max-input-tokens and --max-input-length are one limit. Set only --max-input-tokens.")
    values["max_input_tokens"] = values["max_input_tokens"] or max_input_length
    _check_token_limits(values["max_input_tokens"], values["max_total_tokens"], values["max_batch_total_tokens"])
    flags.check_memory_fraction(values["cuda_memory_fraction"])
    api_keys = secrets.api_keys(
        api_key if flags.source_of(context, "api_key") == "COMMANDLINE" else None,
        api_key_file if flags.source_of(context, "api_key_file") == "COMMANDLINE" else None,
        ("API_KEY", "VLLM_API_KEY") if model else ("API_KEY",),
    )
    values["hub_cache"] = flags.find_hub_cache(values["model_id"], values["hub_cache"])
    if values["max_batch_size"] is None:
        values["max_batch_size"] = min(values["max_concurrent_requests"], _MAX_DEFAULT_BATCH_SIZE)

    rendezvous = launch.torchrun_rendezvous()
    local_ranks = _count_local_ranks(num_shard, sharded, rendezvous)
    if flags.source_of(context, "admin_key") != "COMMANDLINE":
        values["admin_key"] = None
    for_engine, for_http = weights.read_flags(
        values, api_keys, **{each.name: values[each.name] for each in _WEIGHT_FLAGS}
    )
    options = EngineOptions(
        rendezvous=rendezvous, **{each.name: values[each.name] for each in _ENGINE_FLAGS} | for_engine
    )
    settings = Settings(
        options.model_id,
        api_keys=api_keys,
        cors_origins=tuple(origin.strip() for entry in cors_allow_origin or ["*"] for origin in entry.split(",")),
        compute_type=os.environ.get("COMPUTE_TYPE"),
        docker_label=os.environ.get("DOCKER_LABEL"),
        **{each.name: values[each.name] for each in _HTTP_FLAGS},
        **reply_settings,
        **for_http,
    )
    keys = (*api_keys, *settings.admin_keys)
    return SetUp(options, settings, local_ranks, hostname, port, logging_set_up(json_output, keys), notes)


def set_up_from(values: Mapping[str, Any]) -> SetUp:
    """Read flags that come from a config file, as `{"model-id": ...}`, the way the command line's are read."""
    command = flag_reader()
    switches = {flag for param in command.params if getattr(param, "is_flag", False) for flag in param.opts}
    switches |= {flag for param in command.params for flag in param.secondary_opts}
    words = []
    for name, value in values.items():
        if value is None:
            continue
        if (flag := f"--{name}") not in switches:
            values_given = value if isinstance(value, list) else [value]
            words += [f"{flag}={each if isinstance(each, str) else json.dumps(each)}" for each in values_given]
        elif str(value).lower() == "true":
            words.append(flag)
        elif str(value).lower() == "false" and f"--no-{name}" in switches:
            words.append(f"--no-{name}")
        elif str(value).lower() != "false":
            raise ValueError(f"{flag} is a switch, so it takes true or false, not {value!r}.")
    try:
        return command.main(words, "fp8-server serve", standalone_mode=False)
    except typer.BadParameter as error:
        raise ValueError(error.format_message()) from None


def flag_reader() -> Any:
    """A command with the flags of `serve`, which returns their `SetUp` and starts nothing."""
    app = typer.Typer(add_completion=False)
    app.command(cls=arguments.ServeCommand)(read_flags)
    return typer.main.get_command(app)


def logging_set_up(as_json: bool, api_keys: Sequence[str] = ()) -> Callable[[], None]:
    return partial(logs.set_up_logging, logs.level_from_environment(), as_json, api_keys, may_drop=True)


def _count_local_ranks(num_shard: int | None, sharded: str | None, rendezvous: Rendezvous | None) -> int:
    """How many ranks this command has to start."""
    sharded = sharded and sharded.lower()
    if sharded not in (None, "true", "false"):
        raise ValueError("--sharded must be true or false.")
    if rendezvous:
        if num_shard not in (None, rendezvous.size):
            raise ValueError(f"torchrun started {rendezvous.size} ranks, but --num-shard is {num_shard}. Leave it out.")
        return 1
    if sharded == "true" and num_shard is None:
        import torch

        num_shard = torch.cuda.device_count()
    if sharded and (sharded == "true") != ((num_shard or 1) > 1):
        raise ValueError(f"--sharded is {sharded}, but there are {num_shard} GPUs to use. Set only --num-shard.")
    return num_shard or 1


def _check_token_limits(max_input: int | None, max_total: int | None, max_cached: int | None) -> None:
    if max_input and max_total and max_input >= max_total:
        raise ValueError(f"--max-input-tokens ({max_input}) must be less than --max-total-tokens ({max_total}).")
    if max_total and max_cached and max_total > max_cached:
        raise ValueError(f"--max-total-tokens ({max_total}) must not exceed --max-batch-total-tokens ({max_cached}).")
