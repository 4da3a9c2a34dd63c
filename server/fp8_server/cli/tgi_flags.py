"""TGI's flags that do nothing here or cannot be honoured. They stay out of `--help`, but manifests still set them."""

import difflib
import re
from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

_NO_WATERMARK = "text is not watermarked"
_NO_TRACES = "traces are not exported"
_NO_SHARDS = "ranks find each other by themselves, or through torchrun"
_NO_TUNNEL = "no tunnel is built in. Run ngrok beside the server"
_ROPE_IN_CONFIG = "RoPE scaling comes from the checkpoint. Set it in config.json"

IGNORED = {
    "waiting-served-ratio": "waiting requests join at every step",
    "max-waiting-tokens": "waiting requests join at every step",
    "cuda-graphs": "the engine chooses which batch sizes to capture",
    "speculate": "there is no speculative decoding",
    "trust-remote-code": "no code from a checkpoint is ever run",
    "disable-custom-kernels": "--backend chooses the kernels",
    "usage-stats": "no usage statistics are sent",
    "disable-usage-stats": "no usage statistics are sent",
    "disable-crash-reports": "no crash reports are sent",
    "prometheus-port": "metrics are at /metrics on the main port",
    "otlp-endpoint": _NO_TRACES,
    "otlp-service-name": _NO_TRACES,
    "shard-uds-path": _NO_SHARDS,
    "master-addr": _NO_SHARDS,
    "master-port": _NO_SHARDS,
    "watermark-gamma": _NO_WATERMARK,
    "watermark-delta": _NO_WATERMARK,
    "max-image-fetch-size": "images are not accepted",
    "env": "/info describes the running server",
}
REFUSED = {
    "lora-adapters": "adapters are not loaded. Merge the adapter into the checkpoint",
    "rope-scaling": _ROPE_IN_CONFIG,
    "rope-factor": _ROPE_IN_CONFIG,
    "tokenizer-config-path": "the tokenizer comes from the checkpoint. Put the file in its folder",
    "weights-cache-override": "weights come from --model-id. Give it that folder",
    "ngrok": _NO_TUNNEL,
    "ngrok-authtoken": _NO_TUNNEL,
    "ngrok-edge": _NO_TUNNEL,
}
_SWITCHES = {
    "trust-remote-code",
    "disable-custom-kernels",
    "disable-usage-stats",
    "disable-crash-reports",
    "env",
    "ngrok",
}
# ENV is too common a variable to mean this flag, and torchrun sets the other two for itself.
_WITHOUT_VARIABLE = ("env", "master-addr", "master-port")


class ServeCommand(TyperCommand):
    """Takes TGI's switches with or without a value, and never repeats an unknown argument, which may be a secret."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        context.ignore_unknown_options = context.allow_extra_args = True
        arguments = ["--env" if argument == "-e" else argument for argument in arguments]
        for index, (argument, following) in enumerate(zip(arguments, [*arguments[1:], "--"], strict=False)):
            if argument.startswith("--") and argument[2:] in IGNORED | REFUSED and re.match(r"-\D", following):
                if argument[2:] not in _SWITCHES:
                    raise ValueError(f"{argument} needs a value.")
                arguments[index] += "=true"
        if unknown := super().parse_args(context, arguments):
            _refuse_unknown(unknown[0], [flag for parameter in self.params for flag in parameter.opts])
        return []


def parameters() -> Iterator[Parameter]:
    for name in IGNORED | REFUSED:
        keyword = name.replace("-", "_")
        option = typer.Option(f"--{name}", envvar=None if name in _WITHOUT_VARIABLE else keyword.upper(), hidden=True)
        yield Parameter(keyword, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option])


def review(values: Mapping[str, Any]) -> list[str]:
    """Refuse what cannot be honoured, and return notes for the log on what has no effect."""
    notes = []
    for name in IGNORED | REFUSED:
        value = values[name.replace("-", "_")]
        if not value or (name in _SWITCHES and value.lower() in ("false", "0")):
            continue
        if name in REFUSED:
            raise ValueError(f"--{name} is not supported: {REFUSED[name]}.")
        notes.append(f"--{name} has no effect: {IGNORED[name]}.")
    return notes


def _refuse_unknown(argument: str, flags: list[str]) -> NoReturn:
    if not argument.startswith("-"):
        raise ValueError("Only flags are taken, but one argument is not. Name the model with --model-id.")
    flag = argument.partition("=")[0]
    close = difflib.get_close_matches(flag, flags, n=1)
    raise ValueError(f"No such flag: {flag}. " + (f"Did you mean {close[0]}?" if close else "See --help."))
