"""Runs the engine in a process of its own, so that the GPU never waits for HTTP or tokenizing."""

import asyncio
import contextlib
import gc
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

from fp8_server.engine.messages import Failure, Request, StepReport
from fp8_server.engine.options import EngineInfo, EngineOptions
from fp8_server.engine.orders import Order, Outcome
from fp8_server.engine.workers.channel import Channel
from fp8_server.engine.workers.commands import (
    Abort,
    Add,
    Command,
    Control,
    Done,
    Ping,
    Pong,
    Ready,
    Reply,
    StartFailed,
    Stepped,
)
from fp8_server.engine.workers.garbage import collection_deferred, importing
from fp8_server.engine.workers.watchdog import TICK_SECONDS, Watchdog

if TYPE_CHECKING:
    from fp8_server.engine.live.engine import LiveEngine
    from fp8_server.engine.run.engine import Engine

logger = logging.getLogger(__name__)

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_EXIT_SECONDS = 10
_PATIENCE_WITH_ORDERS = 10  # Weights may come from a slow disk, and no ping is answered meanwhile.
# On a CPU, torch keeps a 16-bit kernel for each of the last 1024 shapes, and batches have ever new ones: over 700 MB.
_ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


def load_engine(options: EngineOptions) -> "Engine | LiveEngine":
    with importing():
        from fp8_server.engine.workers import start  # Brings torch, which only the engine's process needs.

    return start.start_live_engine(options) if options.is_live else start.start_engine(options)


class _Start(NamedTuple):
    """The first message to a child."""

    load: Callable[[], "Engine | LiveEngine"]
    set_up_logging: Callable[[], None]


class EngineProcess:
    """The parent's handle. Loading starts at once; both callables are pickled and run in the child."""

    def __init__(
        self,
        load: Callable[[], "Engine | LiveEngine"],
        set_up_logging: Callable[[], None],
        default_environment: Mapping[str, str] | None = None,
        followers: Sequence["EngineProcess"] = (),
    ) -> None:
        self._followers = followers
        environment = _ENVIRONMENT | dict(default_environment or {}) | dict(os.environ)
        ours, theirs = socket.socketpair()
        # The child inherits the mask, so a signal to the whole group cannot catch it before it ignores them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _main; _main({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._channel = Channel[_Start | Command, Reply](ours)
        self._channel.send(_Start(load, set_up_logging))
        self._ready = False
        self._on_cpu = False
        self._is_backed_up = False
        self._unsent: dict[int, Add] = {}  # By the id of each one's first request.
        self._on_done: deque[Callable[[Outcome], None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS if self._ready else 0)
        finally:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # Inside a hung driver, even SIGKILL has to wait.
                self._process.communicate(timeout=_EXIT_SECONDS)

    def wait_until_ready(self) -> EngineInfo:
        """Raises ValueError, with a finished message, if the engine cannot start."""
        if self._followers:
            # A follower speaks only if it fails, and this rank may then be waiting for it.
            ready, _, _ = select.select([each._channel for each in (self, *self._followers)], [], [])
            if self._channel not in ready:
                next(each for each in self._followers if each._channel in ready).wait_until_ready()
        try:
            (reply,) = self._channel.wait()
        except EOFError:
            raise ValueError(f"The engine {self.describe_exit()} while starting.") from None
        match reply:
            case Ready(info):
                self._ready = True
                self._on_cpu = info.device_name == "cpu"
                return info
            case StartFailed(message):
                raise ValueError(message)
        raise RuntimeError("The engine reported a step before it was ready.")

    def describe_exit(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL, which often means too little memory)"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def listen(
        self, on_report: Callable[[StepReport], None], on_loss: Callable[[str, str], None], timeout_seconds: int
    ) -> None:
        """Have the running event loop call back with each report, and once if the engine dies or is stuck.

        `on_loss` gets a reason for clients, and a sentence for the log. A timeout of 0 waits for ever.
        """
        loop = asyncio.get_running_loop()
        watchdog = Watchdog(timeout_seconds, self._cpu_seconds if self._on_cpu else None)

        @collection_deferred(loop)
        def read() -> None:
            try:
                replies = self._channel.receive()
            except EOFError:
                loop.remove_reader(self._channel.fileno())
                watcher.cancel()
                on_loss("the engine died", f"The engine {self.describe_exit()}.")
                return
            watchdog.hear()
            for reply in replies:
                match reply:
                    case Stepped():
                        on_report(reply.unpack())
                    case Done(outcome):
                        self._on_done.popleft()(outcome)

        async def watch() -> None:
            if not timeout_seconds:
                return
            while not watchdog.tick(_PATIENCE_WITH_ORDERS if self._on_done else 1):
                if not self._is_backed_up:
                    self.send(Ping())
                await asyncio.sleep(TICK_SECONDS)
            loop.remove_reader(self._channel.fileno())
            self._ready = False
            for each in (self, *self._followers):
                each._process.kill()
            cure = "If a step can really take that long, raise --engine-timeout."
            on_loss("the engine is stuck", f"The engine gave no sign of life for {timeout_seconds} s. {cure}")

        watcher = loop.create_task(watch())
        loop.add_reader(self._channel.fileno(), read)

    def send(self, command: Command) -> None:
        """Call from the event loop that listens. Requests that are aborted while the engine reads nothing leave
        nothing behind, so what waits here is bounded by what is still wanted."""
        match command:
            case Add(requests) if self._is_backed_up:
                self._unsent[requests[0].id] = command
            case Abort(request_ids) if request_ids[0] in self._unsent:
                del self._unsent[request_ids[0]]  # None of them has begun, so they are aborted together.
            case _ if not self._channel.send(command):
                self._is_backed_up = True
                asyncio.get_running_loop().add_writer(self._channel.fileno(), self._flush)

    def order(self, order: Order, on_done: Callable[[Outcome], None]) -> None:
        """`on_done` is called after every report from before the change, and before any from after it."""
        self._on_done.append(on_done)
        self.send(Control(order))

    def _flush(self) -> None:
        if not self._channel.flush():
            return
        if self._unsent:
            self._channel.send(self._unsent.pop(next(iter(self._unsent))))
        else:
            self._is_backed_up = False
            asyncio.get_running_loop().remove_writer(self._channel.fileno())

    def _cpu_seconds(self) -> float:
        import psutil  # Not before the child has been started.

        with contextlib.suppress(psutil.NoSuchProcess):  # A death is reported through the channel.
            return sum(sum(psutil.Process(each._process.pid).cpu_times()[:2]) for each in (self, *self._followers))
        return 0.0


def _main(descriptor: int) -> None:
    # The parent decides when to stop: it may have requests to finish first.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)  # Or a child of ours would hide our death.
    channel = Channel[Reply, Any](socket.socket(fileno=descriptor))
    try:
        (start,) = channel.wait()
    except EOFError:  # The parent was stopped just as it launched us.
        exit_now(1)
    start.set_up_logging()
    from fp8_server.engine.run.grammar import enlarge_thread_stacks  # Brings numpy, so not before the child is spawned.

    enlarge_thread_stacks()
    try:
        engine = start.load()
    except ValueError as error:
        logger.debug("The engine could not start.", exc_info=True)
        channel.send(StartFailed(str(error)))
        exit_now(1)
    except Exception:
        logger.exception("The engine could not start.")
        exit_now(1)
    gc.freeze()  # Or each full collection would walk the whole model and its kernels, while the GPU waits.
    try:
        channel.send(Ready(engine.info))
        _run(engine, channel)
    except Exception:
        logger.exception("The engine failed.")
        exit_now(1)
    engine.close()
    exit_now(0)


def _run(engine: "Engine | LiveEngine", channel: Channel[Reply, Command]) -> None:
    last = StepReport([], [], [], None, 0.0, running=0, waiting=0, held_tokens=0)
    while True:
        try:
            commands = channel.receive() if engine.has_work else channel.wait()
        except EOFError:
            return
        refusals = []
        for command in commands:
            match command:
                case Add(requests):
                    refusals += _add(engine, requests)
                case Abort(request_ids):
                    for request_id in request_ids:
                        engine.abort(request_id)
                case Ping():
                    channel.send(Pong())
                case Control(order):
                    cast("LiveEngine", engine).submit(order, lambda outcome: channel.send(Done(outcome)))
        if refusals:
            channel.send(Stepped.pack(last._replace(tokens=[], failures=refusals, started=[], method=None)))
        if engine.has_work:
            report = engine.step()
            if report.method is not None or report != last:  # An engine that waits for a grammar has no news.
                channel.send(Stepped.pack(report))
            last = report


def _add(engine: "Engine | LiveEngine", requests: Sequence[Request]) -> list[Failure]:
    refusals = []
    for request in requests:
        try:
            engine.add(request)
        except ValueError as error:
            refusals.append(Failure(request.id, str(error)))
    return refusals


def _exit_with_parent() -> None:
    """The parent holds our standard input open, so it ends however the parent does, even in the middle of loading."""
    while os.read(0, 1):
        pass
    os._exit(1)


def exit_now(status: int) -> NoReturn:
    """Leave without the interpreter's teardown, which is slow with torch and can hang after a device fault."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
