"""`fp8-server evaluate`."""

import json
import logging
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8_server.cli import flags, logs
from fp8_server.cli.progress import progress_bars
from fp8_server.engine.options import EngineOptions

# A pipeline can tell this from an error, which is 1, and from wrong usage, which is 2.
OVER_THE_LIMIT = 3
WINDOW = 512
TOKENS = 8192


@flags.takes(flags.engine_flags(*flags.MODEL, "fp8_attention"))
def evaluate(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    reference: Annotated[str, typer.Option(metavar="ID", help="The 16-bit model that it was made from.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="Plain text, or JSON Lines with `text` or `messages`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every layer and scale.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also draw the report.")] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="Exit with 3 if the mean KL is above X.")] = None,
    window: Annotated[
        int, typer.Option(min=2, metavar="N", help="The most tokens that are read as one text.")
    ] = WINDOW,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N", help="The most tokens of the file to use.")] = TOKENS,
    reference_revision: Annotated[str | None, typer.Option(metavar="REF", help="The reference's revision.")] = None,
    **model_options: Any,
) -> None:
    """Measure what FP8 costs a model on your text, as it would be served, and show where the loss comes from."""
    level = logs.level_from_environment()
    # The engine starts up to four times, and would describe the model each time.
    logs.set_up_logging(logging.WARNING if level == logging.INFO else level)
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise ValueError(f"--max-kl is {max_kl}. It must be a number of 0 or more, such as 0.02.")

    from fp8_server.quality import plot as plotting

    if plot:
        plotting.require_plottable(plot)

    from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
    from fp8_server.quality.report import render
    from fp8_server.quality.windows import TextSample

    served = EngineOptions(model, **model_options)
    options = EvaluateOptions(served, reference, TextSample(text, window, max_tokens), reference_revision)
    with progress_bars() as track:
        report = evaluate_checkpoint(options, track)
    passed = None if max_kl is None else report["mean_kl"] <= max_kl
    typer.echo(json.dumps(report | {"max_kl": max_kl, "passed": passed}, indent=2) if as_json else render(report))
    if plot:
        plotting.plot(report, plot)
    if passed is False:
        typer.echo(f"The mean KL is {report['mean_kl']:.5g}, which is above --max-kl {max_kl:g}.", err=True)
        raise typer.Exit(OVER_THE_LIMIT)
