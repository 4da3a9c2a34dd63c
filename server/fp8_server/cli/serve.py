"""`fp8-server serve`, which is also `text-generation-launcher`."""

import inspect
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import typer

from fp8_server.cli import flags, signals
from fp8_server.cli.serving.listener import bind, listening_address
from fp8_server.cli.serving.set_up import logging_set_up, read_flags
from fp8_server.engine.workers import launch

logger = logging.getLogger(__name__)

LAUNCHER = "text-generation-launcher"


@flags.takes(inspect.signature(read_flags).parameters.values())
def serve(context: typer.Context, **values: Any) -> None:
    """Serve a model over HTTP: `serve MODEL` as vLLM does, or `serve --model-id MODEL` as TGI does."""
    with signals.exiting_at_once() as stack:  # While loading there is nothing to drain.
        logging_set_up(values["json_output"])()  # First, so that a bad flag is reported in the format asked for.
        set_up = read_flags(context, **values)
        set_up.set_up_logging()
        for note in set_up.notes:
            logger.info(note)
        options = set_up.options
        ensure_writable_kernel_cache()
        if options.rendezvous and options.rendezvous.rank:
            launch.run_follower(options)
        address = listening_address(set_up.hostname, as_launcher=context.info_name == LAUNCHER)
        listener = stack.enter_context(bind(address, set_up.port))
        engine = stack.enter_context(launch.engine_processes(options, set_up.local_ranks, set_up.set_up_logging))
        # Only now, so that FastAPI is imported while the engine imports torch.
        from fp8_server.api.http import server
        from fp8_server.api.protocols import ROUTES

        status = server.serve(engine, listener, set_up.settings, ROUTES)
    raise typer.Exit(status)


def ensure_writable_kernel_cache() -> None:
    """The image keeps compiled kernels on its volume, which may be read-only or another user's."""
    if not (folder := os.environ.get("TRITON_CACHE_DIR")):
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="triton-")
        logger.warning(
            "Kernels are compiled anew at each start, since %s cannot be written (%s). Change TRITON_CACHE_DIR.",
            folder,
            error.strerror,
        )
