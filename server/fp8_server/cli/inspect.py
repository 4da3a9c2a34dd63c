"""`fp8-server inspect`: what a checkpoint holds and how it would run, from its headers and scales alone."""

import json
from typing import Annotated, Any

import typer

from fp8_loaders.errors import CheckpointError, printable
from fp8_server.cli import flags
from fp8_server.engine.options import EngineOptions


@flags.takes(
    flags.engine_flags(*flags.MODEL, "speculate", "drafter", bare=True)
)  # A bad value is one of the problems that it lists.
def inspect(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    num_shard: Annotated[int, typer.Option(min=1, help="Show the first of this many ranks.")] = 1,
    **model_options: Any,
) -> None:
    """Show how a checkpoint would be served, without reading its weights. Exits with 1 if it has problems."""
    from fp8_server.model.summary import SUMMARY_VERSION, render

    options = EngineOptions(model, **model_options)
    try:
        report: dict[str, Any] = _summary(options, num_shard) | {"problems": []}
    except ValueError as error:
        problems = list(error.problems) if isinstance(error, CheckpointError) else [printable(str(error))]
        report = {"version": SUMMARY_VERSION, "model": model, "problems": problems}
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    elif report["problems"]:
        typer.echo("\n- ".join([f"{printable(model)} cannot be served:", *report["problems"]]))
    else:
        typer.echo(render(report))
    if report["problems"]:
        raise typer.Exit(1)


def _summary(options: EngineOptions, ranks: int) -> dict[str, Any]:
    from fp8_loaders.files.checkpoint import open_checkpoint
    from fp8_loaders.memory import format_bytes, free_bytes
    from fp8_server.engine.workers.start import drafter_for
    from fp8_server.model.blocks.projection import Execution
    from fp8_server.model.blocks.weights import Shard
    from fp8_server.model.placement import resolve_device, resolve_dtype
    from fp8_server.model.planning import plan_model, shard_model
    from fp8_server.model.summary import summarize

    device = resolve_device(options.device)
    checkpoint = open_checkpoint(options.model_id, revision=options.revision, headers_only=True)
    model = plan_model(checkpoint, options.quantize)
    drafting = drafter_for(model, options, headers_only=True)
    if ranks > 1:
        model = shard_model(model, Shard(0, ranks))
    execution = Execution(
        device, resolve_dtype(options.dtype, model.architecture, device), options.backend, options.weight_only
    )
    summary = summarize(model, execution, options.kv_cache_dtype, options.device)
    summary["drafter"] = drafting.summary(execution.dtype) if drafting else None
    # Only a warning: a model is often inspected on another machine than the one that will serve it.
    if summary["least_memory_bytes"] > (free := free_bytes(device)):
        summary["warnings"].append(f"The weights do not fit here: {device} has {format_bytes(free)} of memory free.")
    return summary
