"""The flags that choose and load a model, which `serve` and `generate` share. TGI's keep their variables' names."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fp8_server.api.http.settings import installed_version


def option(panel: str, envvar: str, meaning: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, envvar=envvar, help=meaning, rich_help_panel=panel, **more)


def count(panel: str, envvar: str, meaning: str, least: int = 1, **more: Any) -> Any:
    return option(panel, envvar, meaning, min=least, metavar="N", **more)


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
ModelId = Annotated[str, option("Model", "MODEL_ID", "A hub id or a folder.", metavar="ID")]
Revision = Annotated[str | None, option("Model", "REVISION", "A branch, tag or commit on the hub.", metavar="REF")]
HubCache = Annotated[str | None, option("Model", "HUGGINGFACE_HUB_CACHE", "Where downloads go.", metavar="DIR")]
Quantize = Annotated[
    str | None,
    option("Model", "QUANTIZE", "Quantize a 16-bit checkpoint while loading.", metavar="fp8", callback=_parse_quantize),
]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    option("Model", "DTYPE", "Of all that is not FP8: bfloat16, float16 or float32.", metavar="TYPE"),
]
KvCacheDtype = Annotated[
    Literal["auto", "fp8_e4m3fn", "model"],
    option("Model", "KV_CACHE_DTYPE", "fp8_e4m3fn or model. Auto is FP8 if there are KV scales.", metavar="TYPE"),
]
Device = Annotated[str, option("Model", "FP8_SERVER_DEVICE", "cpu, cuda or cuda:N.", metavar="NAME")]
Backend = Annotated[
    Literal["auto", "fbgemm", "scaled-mm", "triton", "reference"],
    option("Model", "FP8_SERVER_BACKEND", "Force fbgemm, scaled-mm, triton or reference.", metavar="NAME"),
]
WeightOnly = Annotated[
    bool, option("Model", "FP8_SERVER_WEIGHT_ONLY", "Leave activations unquantized.", "--weight-only")
]
MaxTotalTokens = Annotated[
    int | None, count("Limits", "MAX_TOTAL_TOKENS", "Prompt plus output. By default, all that fits.", least=2)
]
MemoryFraction = Annotated[
    float, option("Limits", "CUDA_MEMORY_FRACTION", "The share of the GPU's memory to use.", metavar="SHARE")
]


def check_memory_fraction(fraction: float) -> None:
    if not 0 < fraction <= 1:
        raise ValueError(f"--cuda-memory-fraction must be above 0 and at most 1, not {fraction}.")


def find_hub_cache(model_id: str, hub_cache: str | None) -> str | None:
    """The cache to use. None leaves it to huggingface_hub."""
    home = os.environ.get("HF_HOME")
    if hub_cache or not home or os.environ.get("HF_HUB_CACHE"):
        return hub_cache
    # Older TGI images kept models in /data itself, newer ones in /data/hub.
    name = "--".join(["models", *model_id.split("/")])[:255]
    return home if Path(home, name).is_dir() and not Path(home, "hub", name).is_dir() else None
