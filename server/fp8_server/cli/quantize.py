"""`fp8-server quantize`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fp8_loaders.errors import printable
from fp8_server.cli import flags, logs, signals
from fp8_server.cli.evaluate import OVER_THE_LIMIT, TOKENS, WINDOW
from fp8_server.cli.progress import progress_bars


@flags.takes(flags.engine_flags("revision", "device", bare=True))
def quantize(
    context: typer.Context,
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
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Keep just enough in 16 bits for a mean KL of X on --text.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="The text that --max-kl is measured on.")] = None,
    window: Annotated[
        int,
        typer.Option(min=2, metavar="N", help=f"The most tokens read as one text. Unless given, {WINDOW} of --text."),
    ] = 2048,
    max_tokens: Annotated[
        int,
        typer.Option(min=2, metavar="N", help=f"The most tokens of a file to use. Unless given, {TOKENS} of --text."),
    ] = 32768,
    shard_size: Annotated[int, typer.Option(min=1, metavar="MB", help="A weight file is held in memory whole.")] = 1000,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint in the folder.")] = False,
    **model_options: Any,
) -> None:
    """Write an FP8 checkpoint in the compressed-tensors format, from a 16-bit model or from another FP8 format."""
    logs.set_up_logging(logs.level_from_environment())

    from fp8_loaders.memory import format_bytes
    from fp8_server.quality.budget import LimitNotMetError, describe
    from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
    from fp8_server.quality.windows import TextSample

    # By default --text is read as `evaluate` reads it, so that both print the same KL.
    text_window = WINDOW if flags.source_of(context, "window") == "DEFAULT" else window
    text_tokens = TOKENS if flags.source_of(context, "max_tokens") == "DEFAULT" else max_tokens
    options = QuantizeOptions(
        model,
        out,
        scheme=scheme,
        kv_scales=kv_scales,
        calibration=TextSample(calibration, window, max_tokens) if calibration else None,
        ignore=tuple(ignore or ()),
        shard_bytes=shard_size * 10**6,
        overwrite=overwrite,
        max_kl=max_kl,
        text=TextSample(text, text_window, text_tokens) if text else None,
        **model_options,
    )
    try:
        with progress_bars() as bars, signals.unwinding(bars) as track:
            written = quantize_checkpoint(options, track)
    except LimitNotMetError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(OVER_THE_LIMIT) from None
    calibrated = f", calibrated on {written.calibration_tokens} tokens" if calibration else ""
    typer.echo(
        printable(f"Wrote {out}: {format_bytes(written.weight_bytes)}, {written.fp8_layers} FP8 layers{calibrated}.")
    )
    if written.choice:
        typer.echo(describe(written.choice))
