"""TGI's flags that do nothing here or cannot be honoured. They stay out of `--help`, but manifests still set them."""

import argparse
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import NoReturn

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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message.capitalize()}.")


def review(arguments: list[str], known_flags: Iterable[str], environment: Mapping[str, str] = os.environ) -> list[str]:
    """Check the arguments that `serve` did not recognize, and these flags' variables. Returns notes for the log."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in IGNORED | REFUSED:
        flags = [f"--{name}", "-e"] if name == "env" else [f"--{name}"]
        # ENV is too common a variable to mean this flag, and torchrun sets the other two for itself.
        default = (
            None if name in ("env", "master-addr", "master-port") else environment.get(name.upper().replace("-", "_"))
        )
        nargs = "?" if name in _SWITCHES else None
        parser.add_argument(*flags, dest=name, default=default, nargs=nargs, const="true" if nargs else None)
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        _refuse_unknown(unknown[0], [*known_flags, *(f"--{name}" for name in IGNORED)])

    notes = []
    for name, value in vars(given).items():
        if not value or (name in _SWITCHES and value.lower() in ("false", "0")):
            continue
        if name in REFUSED:
            raise ValueError(f"--{name} is not supported: {REFUSED[name]}.")
        notes.append(f"--{name} has no effect: {IGNORED[name]}.")
    return notes


def _refuse_unknown(argument: str, flags: list[str]) -> NoReturn:
    if not argument.startswith("-"):
        raise ValueError("Only flags are taken, but one argument is not. Name the model with --model-id.")
    flag = argument.partition("=")[0]  # Its value could be a secret.
    close = difflib.get_close_matches(flag, flags, n=1)
    raise ValueError(f"No such flag: {flag}. " + (f"Did you mean {close[0]}?" if close else "See --help."))
