"""An engine that takes orders between its steps. The first rank runs it, and tells the others what to do."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fp8_loaders.updates.tensors import Weight
from fp8_server.engine import orders
from fp8_server.engine.live.adapters import Seating
from fp8_server.engine.live.changes import Changes, Prepared
from fp8_server.engine.live.weights import Replacement, WeightsLostError
from fp8_server.engine.messages import Failure, Request, Seat, StepReport
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.schedule.scheduler import Scheduler

logger = logging.getLogger(__name__)

MOST_ADAPTERS = 256
ABORTED = "The server's operator aborted all requests. Send it again."

_IDLE_SECONDS = 0.005
Task = Iterator[None]  # It yields whenever a step has to run before it can go on.


class _Adapter(NamedTuple):
    serial: int
    source: str


class LiveEngine:
    """Has the methods of `Engine`. Requests that cannot run yet wait here, before the scheduler knows of them."""

    def __init__(self, engine: Engine, scheduler: Scheduler, changes: Changes, options: EngineOptions) -> None:
        self.info = engine.info
        self._engine = engine
        self._scheduler = scheduler
        self._changes = changes
        self._adapters = {each.name: _Adapter(serial, each.source) for serial, each in enumerate(options.adapters)}
        self._seating = Seating(options.adapter_slots)
        self._retired: set[int] = set()  # Unloaded adapters, which requests may still be using.
        self._held: dict[int, tuple[Request, int | None]] = {}  # Each with its adapter's serial number.
        self._failures: list[Failure] = []
        self._tasks: deque[tuple[Task, Callable[[orders.Outcome], object]]] = deque()
        self._updates = 0
        self._version = "0"
        self._model_sha = self.info.model_sha
        self._is_paused = False
        self._is_open = True
        self._has_news = False

    @property
    def status(self) -> orders.Status:
        changes = self._changes
        return orders.Status(
            self._version,
            changes.fingerprint or self.info.summary["fingerprint"],
            self._model_sha,
            tuple((name, adapter.source) for name, adapter in self._adapters.items()),
            self._is_paused,
            changes.is_sleeping,
            changes.is_updating,
            self._updates,
        )

    @property
    def has_work(self) -> bool:
        if self._tasks or self._has_news:
            return True
        return self._is_open and (self._engine.has_work or bool(self._held))

    def add(self, request: Request) -> None:
        serial = self._serial_of(request.adapter)
        if self._is_open and serial is None:
            self._engine.add(request)
        else:
            self._engine.check(request)
            self._held[request.id] = request, serial
            self._has_news = True

    def abort(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._engine.abort(request_id)
        self._has_news = True

    def step(self) -> StepReport:
        self._has_news = False
        if self._tasks:
            self._advance()
        if self._held and self._is_open:
            self._admit()
        if self._retired:
            self._drop_retired()
        report = self._engine.step()
        if not (self._held or self._failures):
            return report
        failures, self._failures = self._failures, []
        return report._replace(failures=failures + report.failures, waiting=report.waiting + len(self._held))

    def logits(self, token_ids: list[int], adapter: str | None = None) -> Tensor:
        serial = self._serial_of(adapter)
        return self._engine.logits(token_ids, None if serial is None else self._seat(serial))

    def reset(self) -> None:
        self._held.clear()
        self._failures.clear()
        self._has_news = False
        self._engine.reset()

    def close(self) -> None:
        self._engine.close()

    def require_ready(self) -> None:
        """For a caller that would otherwise wait for ever."""
        if self._changes.is_lost:
            raise ValueError("A change of weights failed halfway and could not be undone. Load a whole checkpoint.")
        if self._changes.is_sleeping:
            raise ValueError("The model sleeps. Wake it first.")

    def submit(self, order: orders.Order, on_done: Callable[[orders.Outcome], object]) -> None:
        """Later steps carry it out. A step raises WeightsLostError if there is nothing sound left to serve."""
        self._tasks.append((self._task(order, self._prepare_in_thread), on_done))

    def carry_out(self, order: orders.Order) -> None:
        """At once, while there are no requests."""
        for _ in self._task(order, self._prepare_here):
            self._engine.step()
        self._drop_retired()

    def write(self, tensors: Iterable[tuple[str, Weight]]) -> None:
        """A whole update from this process."""
        self.carry_out(orders.StartUpdate())
        try:
            self._changes.write(tensors)
        finally:
            self._settle()
        self.carry_out(orders.FinishUpdate())

    def check(self, tensors: Iterable[tuple[str, Weight]]) -> None:
        self._require_changeable()
        writer = self._changes.weights.writer()
        for name, value in tensors:
            writer.check(name, value)

    def _advance(self) -> None:
        task, on_done = self._tasks[0]
        try:
            next(task)
            return
        except StopIteration:
            error = None
        except ValueError as refusal:
            error = str(refusal)
            logger.warning("An order failed: %s", error)
        except WeightsLostError as loss:
            on_done(orders.Outcome(self.status, f"{loss} The server stops."))
            raise
        self._tasks.popleft()
        on_done(orders.Outcome(self.status, error))

    def _task(self, order: orders.Order, prepare: Callable[[orders.Loading], Generator[None, None, Prepared]]) -> Task:
        try:
            match order:
                case orders.Pause(mode):
                    yield from self._quiet(mode)
                    self._is_paused = True
                case orders.Resume():
                    self._is_paused = False
                case orders.ForgetPrefixes():
                    yield from self._empty_cache("keep")
                case orders.Sleep(mode):
                    self._require_no_update()
                    yield from self._empty_cache(mode)
                    self._together(order)
                case orders.Wake():
                    self._require_no_update()
                    self._together(order)
                case orders.LoadWeights():
                    self._require_changeable()
                    yield from self._swap(order, (yield from prepare(order)))
                case orders.StartUpdate(mode):
                    self._require_changeable()
                    yield from self._empty_cache(mode)
                    self._together(order)
                case orders.ReceiveWeights() | orders.FinishUpdate() | orders.CancelUpdate():
                    self._continue_update(order)
                case orders.LoadAdapter(name):
                    self._require_room_for(order)
                    self._together(order, (yield from prepare(order)))
                    self._retire(name)
                    self._adapters[name] = _Adapter(max(self._changes.adapters), order.source)
                case orders.UnloadAdapter(name):
                    self._serial_of(name)
                    self._retire(name)
                case _:
                    self._together(order)
        finally:
            self._settle()

    def _settle(self) -> None:
        self._is_open = not (self._is_paused or self._changes.is_updating or self._changes.is_sleeping)
        self._scheduler.is_paused = not self._is_open

    def _together(self, order: orders.Order, prepared: Prepared | None = None) -> None:
        if self._changes.peers:
            self._changes.peers.tell(order)
        self._changes.carry_out(order, prepared)

    def _prepare_here(self, order: orders.Loading) -> Generator[None, None, Prepared]:
        yield from ()
        return self._changes.prepare(order)

    def _prepare_in_thread(self, order: orders.Loading) -> Generator[None, None, Prepared]:
        future = Future[Prepared]()

        def work() -> None:
            try:
                future.set_result(self._changes.prepare(order))
            except Exception as error:
                future.set_exception(error if isinstance(error, ValueError) else ValueError(repr(error)))

        threading.Thread(target=work, daemon=True).start()
        while wait([future], 0 if self._is_open and self._engine.has_work else _IDLE_SECONDS).not_done:
            yield
        return future.result()

    def _quiet(self, mode: orders.PauseMode) -> Task:
        """Until nothing runs on the device, and all its tokens have been reported."""
        was_open, self._is_open = self._is_open, False
        while was_open and mode == "wait" and self._engine.has_work:
            yield
        if mode == "abort":
            for request in self._engine.requests:
                self._engine.abort(request.id)
                self._failures.append(Failure(request.id, ABORTED))
        self._scheduler.is_paused = True
        while self._engine.is_computing:
            yield

    def _empty_cache(self, mode: orders.PauseMode) -> Task:
        yield from self._quiet(mode)
        self._scheduler.start_over()

    def _swap(self, order: orders.LoadWeights, replacement: Prepared) -> Task:
        assert isinstance(replacement, Replacement)
        sha = replacement.whole.checkpoint.sha
        yield from self._empty_cache(order.mode)
        began = time.perf_counter()
        self._together(order._replace(revision=sha), replacement)
        self._name_version(order.version, sha)
        seconds = time.perf_counter() - began
        logger.info("Read %r in %.2f s, as version %s of the weights.", order.model, seconds, self._version)

    def _continue_update(self, order: orders.Order) -> None:
        if not self._changes.is_updating:
            raise ValueError("No update is open: it was never started, or has failed and was undone.")
        self._together(order)
        if isinstance(order, orders.FinishUpdate):
            self._name_version(order.version, None)

    def _name_version(self, name: str | None, sha: str | None) -> None:
        self._updates += 1
        self._version = name or str(self._updates)
        self._model_sha = sha

    def _require_no_update(self) -> None:
        if self._changes.is_updating:
            raise ValueError("A trainer's update is open. Finish it first.")

    def _require_changeable(self) -> None:
        self._require_no_update()
        if not self._changes.has_weights_in_place:
            raise ValueError("The model sleeps. Wake it, or at least its weights, first.")

    def _require_room_for(self, order: orders.LoadAdapter) -> None:
        if order.name in self._adapters and not order.replaces:
            raise ValueError(f"An adapter named {order.name!r} is loaded. Unload it first, or set load_inplace.")
        if order.name not in self._adapters and len(self._adapters) >= MOST_ADAPTERS:
            raise ValueError(f"{MOST_ADAPTERS} adapters are loaded, which is the limit. Unload one.")

    def _serial_of(self, name: str | None) -> int | None:
        if name is None:
            return None
        if name not in self._adapters:
            raise ValueError(f"No such adapter is loaded: {name!r}.")
        return self._adapters[name].serial

    def _retire(self, name: str) -> None:
        if adapter := self._adapters.pop(name, None):
            self._retired.add(adapter.serial)

    def _busy_adapters(self) -> set[int]:
        return {request.seat.serial for request in self._engine.requests if request.seat}

    def _drop_retired(self) -> None:
        for serial in self._retired - self._busy_adapters() - {serial for _, serial in self._held.values()}:
            self._retired.remove(serial)
            self._seating.remove(serial)
            self._together(orders.DropAdapter(serial))

    def _seat(self, serial: int) -> Seat | None:
        if seat := self._seating.find(serial):
            return seat
        if seat := self._seating.make_room(serial, self._busy_adapters()):
            self._together(orders.SeatAdapter(serial, seat.slot))
        return seat

    def _admit(self) -> None:
        """Once one waits for a slot, all later ones with adapters do, or its turn might never come."""
        is_full = False
        for request, serial in list(self._held.values()):
            seat = None if serial is None or is_full else self._seat(serial)
            if serial is not None and seat is None:
                is_full = True
                continue
            del self._held[request.id]
            self._engine.add(replace(request, seat=seat))
