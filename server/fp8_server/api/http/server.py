"""Serving the routes on a socket, until a signal or the engine's death."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvicorn
import uvloop

from fp8_server.api.http.app import create_app
from fp8_server.api.http.connections import protocol_for
from fp8_server.api.http.exchange import Route
from fp8_server.api.http.records import Trace
from fp8_server.api.http.service import Service
from fp8_server.api.http.settings import Settings
from fp8_server.engine.run.grammar import enlarge_thread_stacks
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # For error replies to go out once the requests have been ended.
_REFUSING_SECONDS = 1  # After the engine's loss, so that requests that are on their way get a 503 and not a reset.
_SWITCH_SECONDS = 0.001  # How long a busy worker can keep the interpreter from the event loop. Python's own is 5 ms.


def serve(engine: EngineProcess, listener: socket.socket, settings: Settings, routes: Sequence[Route]) -> int:
    """Wait for the engine, then listen on the bound socket. Returns the exit status."""
    prepare_process()
    folder = Path(settings.model_id)
    # A large tokenizer takes a while to load. Where its place is known, do that while the engine loads too.
    early = Vocabulary(folder) if (folder / "tokenizer.json").is_file() else None
    with tracing(settings) as trace:
        info = engine.wait_until_ready()
        with contextlib.closing(Service(engine, info, early or Vocabulary(info.folder), settings)) as service:
            _listen(listener)
            return uvloop.run(_Server(service, engine, routes, trace).run_until_stopped(listener))


def prepare_process() -> None:
    enlarge_thread_stacks()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Each open request is a socket, and the usual soft limit of 1024 files is less than the queue.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def tracing(settings: Settings) -> contextlib.AbstractContextManager[Trace | None]:
    if not settings.otlp_endpoint:
        return contextlib.nullcontext()
    from fp8_server.api.http.tracing import exporting

    return exporting(settings.otlp_endpoint, settings)


def _listen(listener: socket.socket) -> None:
    """Binding reserves nothing, so a server that started at the same time may have taken the port since."""
    try:
        listener.listen()
    except OSError as error:
        port = listener.getsockname()[1]
        raise ValueError(f"Cannot listen on port {port}: {error.strerror}. Change --port.") from None


class _Server(uvicorn.Server):
    def __init__(self, service: Service, engine: EngineProcess, routes: Sequence[Route], trace: Trace | None) -> None:
        config = uvicorn.Config(
            create_app(service, routes, trace),
            http=protocol_for(service.settings),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=service.settings.idle_seconds,
        )
        super().__init__(config)
        self._service = service
        self._engine = engine
        self._status = 0

    async def run_until_stopped(self, listener: socket.socket) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        loop.add_signal_handler(signal.SIGINT, self._stop, "the server was interrupted", 128 + signal.SIGINT)
        self._engine.listen(
            self._service.dispatcher.on_report, self._on_engine_loss, self._service.settings.engine_timeout
        )
        gc.freeze()  # Or each full collection would walk every imported module, and pause all streams.
        await self.serve([listener])
        return self._status

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            logger.info("Serving %s at http://%s:%d", self._service.settings.model_id, host, port)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handlers would raise SIGTERM again after the drain, which must end in status 0.

    def _drain(self) -> None:
        seconds = self._service.settings.termination_seconds
        logger.info("Stopping: open requests have %g s to finish", seconds)
        self.should_exit = True
        asyncio.get_running_loop().call_later(seconds, self._stop, "the server is shutting down", 0)

    def _on_engine_loss(self, reason: str, details: str) -> None:
        logger.error("%s Stopping.", details)
        self._status = 1
        self._service.dispatcher.close(reason)
        asyncio.get_running_loop().call_later(_REFUSING_SECONDS, self._stop, reason, 1)

    def _stop(self, reason: str, status: int) -> None:
        self._status = self._status or status
        self.should_exit = True
        self._service.dispatcher.close(reason)
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
