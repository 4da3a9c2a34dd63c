"""Command-line flags, made from the fields that declare them."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from fp8_server.api.http.settings import installed_version
from fp8_server.engine.options import OURS, EngineOptions, Flag, flag_name

Command = TypeVar("Command", bound=Callable[..., Any])

# What every command that loads a model takes.
MODEL = ("revision", "quantize", "dtype", "kv_cache_dtype", "device", "backend", "weight_only")
SPECULATION = ("speculate", "drafter", "fixed_drafts")
VLLM_NAMES = {
    "max-total-tokens": "--max-model-len",
    "max-batch-size": "--max-num-seqs",
    "max-batch-prefill-tokens": "--max-num-batched-tokens",
    "cuda-memory-fraction": "--gpu-memory-utilization",
    "quantize": "--quantization",
    "huggingface-hub-cache": "--download-dir",
    "max-top-n-tokens": "--max-logprobs",
    "otlp-endpoint": "--otlp-traces-endpoint",
    "no-access-log": "--disable-uvicorn-access-log",
}


def takes(parameters: Iterable[Parameter]) -> Callable[[Command], Command]:
    """Give a command these flags too. It receives them as keywords, which its `**` may gather."""

    def decorate(command: Any) -> Any:
        added = {each.name: each for each in parameters}
        listed = inspect.signature(command).parameters.values()
        own = [each for each in listed if each.kind is not Parameter.VAR_KEYWORD and each.name not in added]
        keywords = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*added.values(), *own)]
        command.__signature__ = inspect.Signature(keywords)
        command.__annotations__ = {each.name: each.annotation for each in keywords}
        return command

    return decorate


def ours(panel: str, name: str, meaning: str, metavar: str) -> Any:
    """A flag that TGI lacks, and whose value has to be interpreted before it can be a field."""
    variable = OURS + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=meaning, metavar=metavar, rich_help_panel=panel)


def engine_flags(*names: str, bare: bool = False) -> list[Parameter]:
    return [each for each in declared_by(EngineOptions, bare) if each.name in names]


def declared_by(owner: type, bare: bool = False) -> list[Parameter]:
    """A flag for each field that has a `Flag`. A bare one reads no variable, and leaves its value unchecked."""
    return [_parameter(field, bare) for field in dataclasses.fields(owner) if get_origin(field.type) is Annotated]


def _parameter(field: dataclasses.Field[Any], bare: bool) -> Parameter:
    flag: Flag
    kind, flag = get_args(field.type)
    name = flag_name(field)
    meaning = f"{flag.meaning} One of {', '.join(flag.choices)}." if flag.choices else flag.meaning
    default = Parameter.empty if field.default is dataclasses.MISSING else field.default
    details: dict[str, Any] = {"metavar": flag.metavar, "min": flag.least}
    if kind is bool:
        details = {"callback": lambda given: given != field.default}
        default = False
    if not bare:
        details["envvar"] = flag.prefix + name.upper().replace("-", "_")
        if flag.choices:
            kind = Literal[flag.choices]
        if field.name == "quantize":
            details["callback"] = _parse_quantize
    names = [f"--{name}", *([VLLM_NAMES[name]] if name in VLLM_NAMES else [])]
    option = typer.Option(*names, help=meaning, rich_help_panel=flag.panel, **details)
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _parse_quantize(value: str | None) -> str | None:
    if value in (None, "compressed-tensors", "compressed_tensors"):
        return None  # A checkpoint's own format is found without being told.
    if value != "fp8":
        raise typer.BadParameter(f"{value!r} is not supported. Use fp8, or leave it out for an FP8 checkpoint.")
    return value


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fp8-server {installed_version()}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", "-V", help="Show the version and exit.", callback=_print_version, is_eager=True)
]


def source_of(context: typer.Context, name: str) -> str:
    """COMMANDLINE, ENVIRONMENT or DEFAULT. typer does not export their enum."""
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


def check_memory_fraction(fraction: float) -> None:
    if not 0 < fraction <= 1:
        raise ValueError(
            f"--cuda-memory-fraction (--gpu-memory-utilization) must be above 0 and at most 1, not {fraction}."
        )


def find_hub_cache(model_id: str, hub_cache: str | None) -> str | None:
    """The cache to use. None leaves it to huggingface_hub."""
    home = os.environ.get("HF_HOME")
    if hub_cache or not home or os.environ.get("HF_HUB_CACHE"):
        return hub_cache
    # Older TGI images kept models in /data itself, newer ones in /data/hub.
    name = "--".join(["models", *model_id.split("/")])[:255]
    return home if Path(home, name).is_dir() and not Path(home, "hub", name).is_dir() else None
