"""The entry points. Each command imports what is slow only once it runs."""

import logging
import sys
from typing import Any

import typer

from fp8_server.cli import flags, logs, secrets
from fp8_server.cli.bench import bench
from fp8_server.cli.evaluate import evaluate
from fp8_server.cli.generate import generate
from fp8_server.cli.inspect import inspect
from fp8_server.cli.quantize import quantize
from fp8_server.cli.serve import LAUNCHER, serve
from fp8_server.cli.serving.arguments import ServeCommand

logger = logging.getLogger(__name__)


def main() -> None:
    app = _new_app(help="Serve FP8 checkpoints as they were meant.", no_args_is_help=True)
    app.callback()(_common_flags)
    app.command(cls=ServeCommand)(serve)
    for command in (generate, inspect, quantize, evaluate, bench):
        app.command()(command)
    _run(app, "fp8-server")


def launcher() -> None:
    """`serve` under TGI's name, where it listens on every interface by default."""
    app = _new_app()
    app.command(cls=ServeCommand)(serve)
    _run(app, LAUNCHER)


def _common_flags(version: flags.Version = False) -> None:
    pass


def _new_app(**settings: Any) -> typer.Typer:
    return typer.Typer(
        **settings,
        add_completion=False,
        pretty_exceptions_enable=False,  # They can show local variables, and so keys.
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def _run(app: typer.Typer, name: str) -> None:
    logs.set_up_logging(logging.INFO)
    try:
        secrets.tidy_hub_token()
        app(prog_name=name)
    except ValueError as error:  # What the user can mend is a ValueError, with a finished message.
        logger.error("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
        sys.exit(1)
