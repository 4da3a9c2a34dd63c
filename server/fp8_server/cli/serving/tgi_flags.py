"""TGI's flags that do nothing here or cannot be honoured. They stay out of `--help`, but manifests still set them."""

from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Annotated, Any

import typer

_NO_WATERMARK = "text is not watermarked"
_NO_SHARDS = "ranks find each other by themselves, or through torchrun"
_NO_TUNNEL = "no tunnel is built in. Run ngrok beside the server"
_ROPE_IN_CONFIG = "RoPE scaling comes from the checkpoint. Set it in config.json"

IGNORED = {
    "waiting-served-ratio": "waiting requests join at every step",
    "max-waiting-tokens": "waiting requests join at every step",
    "cuda-graphs": "the engine chooses which batch sizes to capture",
    "trust-remote-code": "no code from a checkpoint is ever run",
    "disable-custom-kernels": "--backend chooses the kernels",
    "usage-stats": "no usage statistics are sent",
    "disable-usage-stats": "no usage statistics are sent",
    "disable-crash-reports": "no crash reports are sent",
    "prometheus-port": "metrics are at /metrics on the main port",
    "shard-uds-path": _NO_SHARDS,
    "master-addr": _NO_SHARDS,
    "master-port": _NO_SHARDS,
    "watermark-gamma": _NO_WATERMARK,
    "watermark-delta": _NO_WATERMARK,
    "max-image-fetch-size": "images are not accepted",
    "env": "/info describes the running server",
}
REFUSED = {
    "rope-scaling": _ROPE_IN_CONFIG,
    "rope-factor": _ROPE_IN_CONFIG,
    "tokenizer-config-path": "the tokenizer comes from the checkpoint. Put the file in its folder",
    "weights-cache-override": "weights come from --model-id. Give it that folder",
    "ngrok": _NO_TUNNEL,
    "ngrok-authtoken": _NO_TUNNEL,
    "ngrok-edge": _NO_TUNNEL,
}
SWITCHES = {
    "trust-remote-code",
    "disable-custom-kernels",
    "disable-usage-stats",
    "disable-crash-reports",
    "env",
    "ngrok",
}
# ENV is too common a variable to mean this flag, and torchrun sets the other two for itself.
_WITHOUT_VARIABLE = ("env", "master-addr", "master-port")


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
        if not value or (name in SWITCHES and value.lower() in ("false", "0")):
            continue
        if name in REFUSED:
            raise ValueError(f"--{name} is not supported: {REFUSED[name]}.")
        notes.append(f"--{name} has no effect: {IGNORED[name]}.")
    return notes
