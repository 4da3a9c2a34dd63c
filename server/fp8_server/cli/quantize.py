"""`fp8-server quantize`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fp8_loaders.errors import printable
from fp8_server.cli import flags, logs
from fp8_server.cli.progress import progress_bars


@flags.takes(flags.engine_flags("revision", "device", bare=True))
def quantize(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
    scheme: Annotated[
        Literal["dynamic", "static", "block"] | None,
        typer.Option(metavar="NAME", help="dynamic (the default), static or block. An FP8 checkpoint keeps its own."),
    ] = None,
    kv_scales: Annotated[bool, typer.Option("--kv-scales", help="Calibrate scales for an FP8 KV cache.")] = False,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Text that guides the rounding: plain, or JSON Lines with `text` or `messages`."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep layers in 16 bits: a name, a glob or re:REGEX. Repeatable."),
    ] = None,
    window: Annotated[int, typer.Option(min=2, metavar="N", help="The most tokens that are read as one text.")] = 2048,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N", help="The most tokens to calibrate on.")] = 32768,
    shard_size: Annotated[int, typer.Option(min=1, metavar="MB", help="A weight file is held in memory whole.")] = 1000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in the folder.")] = False,
    **model_options: Any,
) -> None:
    """Write an FP8 checkpoint in the compressed-tensors format, from a 16-bit model or from another FP8 format."""
    logs.set_up_logging(logs.level_from_environment())

    from fp8_loaders.memory import format_bytes
    from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
    from fp8_server.quality.windows import TextSample

    options = QuantizeOptions(
        model,
        out,
        scheme=scheme,
        kv_scales=kv_scales,
        calibration=TextSample(calibration, window, max_tokens) if calibration else None,
        ignore=tuple(ignore or ()),
        shard_bytes=shard_size * 10**6,
        overwrite=overwrite,
        **model_options,
    )
    with _unwinding_when_terminated(), progress_bars() as track:
        written = quantize_checkpoint(options, track)
    calibrated = f", calibrated on {written.calibration_tokens} tokens" if calibration else ""
    typer.echo(
        printable(f"Wrote {out}: {format_bytes(written.weight_bytes)}, {written.fp8_layers} FP8 layers{calibrated}.")
    )


@contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """SIGTERM would otherwise end the process at once, and leave the unfinished shards on the disk."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
