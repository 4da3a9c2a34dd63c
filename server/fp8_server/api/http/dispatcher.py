"""Admits requests, sends their jobs to the engine, and hands each token to the request that waits for it."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fp8_server.api.http.errors import ApiError, generation_failed, incomplete, invalid, overloaded, unhealthy
from fp8_server.api.http.metrics import Metrics
from fp8_server.api.http.settings import Settings
from fp8_server.engine.messages import StepReport
from fp8_server.engine.workers.commands import Abort, Add
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.events import Delta
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.vocabulary import Vocabulary


class Generation:
    """One HTTP request's choices, and the deltas that it has not taken yet."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.request_ids: list[int] = []
        self.unfinished = 0
        self.error: ApiError | None = None
        self.submitted_at = 0.0
        self.started_at: float | None = None
        self._backlog: list[Delta] = []
        self._waiter: asyncio.Future[None] | None = None
        self._streaming = False
        self._loop = asyncio.get_running_loop()

    @property
    def done(self) -> bool:
        return not self.unfinished and not self._backlog

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many choices continue it."""
        return sum({id(choice.job.prompt): len(choice.job.prompt) for choice in self.choices}.values())

    @property
    def generated_tokens(self) -> int:
        return sum(choice.generated for choice in self.choices)

    def put(self, delta: Delta) -> None:
        self._backlog.append(delta)
        if delta.finish_reason:
            self.unfinished -= 1
        if self._streaming or not self.unfinished:
            self.wake()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> list[Delta]:
        """The backlog, as soon as there is one. Empty if woken without one."""
        self._streaming = True
        if not self._backlog and not self.error:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.error and not self._backlog:
            raise self.error
        deltas, self._backlog = self._backlog, []
        return deltas

    async def take_all(self) -> list[list[Delta]]:
        """Each choice's deltas, once all have finished."""
        while self.unfinished:
            if self.error:
                raise self.error
            self._waiter = self._loop.create_future()
            await self._waiter
        by_choice: list[list[Delta]] = [[] for _ in self.choices]
        for delta in self._backlog:
            by_choice[delta.choice].append(delta)
        self._backlog = []
        return by_choice


class Dispatcher:
    def __init__(self, engine: EngineProcess, vocabulary: Vocabulary, metrics: Metrics, settings: Settings) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._metrics = metrics
        self._settings = settings
        self._ids = itertools.count()
        self._taken_slots = 0
        self._admitted: set[Generation] = set()
        self._live: dict[int, tuple[Generation, Choice]] = {}
        self._queued: dict[int, int] = {}  # Prompt lengths of the jobs that have not started.
        self.closed_because: str | None = None

    def check_health(self) -> None:
        if self.closed_because:
            raise unhealthy(self.closed_because)

    def check_room(self, sequences: int) -> None:
        self.check_health()
        limit = self._settings.max_concurrent_requests
        if sequences > limit:
            raise invalid(f"the request asks for {sequences} sequences, but --max-concurrent-requests is {limit}")
        if self._taken_slots + sequences > limit:
            raise overloaded(f"{self._taken_slots} of {limit} request slots are taken")

    @contextmanager
    def admit(self, sequences: int) -> Iterator[Generation]:
        """Hold slots until the reply is out, so that they bound unsent output too. Leaving aborts what still runs."""
        self.check_room(sequences)
        generation = Generation()
        self._taken_slots += sequences
        self._admitted.add(generation)
        try:
            yield generation
        finally:
            self._taken_slots -= sequences
            self._admitted.remove(generation)
            self._abort(generation)

    def start(self, generation: Generation, jobs: Sequence[Job]) -> None:
        """Run these jobs as the generation's choices. Any earlier ones must have finished."""
        if generation.error:
            raise generation.error
        queued = sum(self._queued.values())
        if queued and queued + sum(len(job.prompt) for job in jobs) > self._settings.max_queued_tokens:
            raise overloaded(f"{queued} prompt tokens are waiting")
        generation.choices = [Choice(index, job, self._vocabulary) for index, job in enumerate(jobs)]
        generation.request_ids = [next(self._ids) for _ in jobs]
        generation.unfinished = len(jobs)
        generation.submitted_at = generation.submitted_at or time.monotonic()
        for request_id, choice in zip(generation.request_ids, generation.choices, strict=True):
            self._live[request_id] = generation, choice
            self._queued[request_id] = len(choice.job.prompt)
            self._engine.send(Add(choice.job.request(request_id)))

    def fail(self, generation: Generation, error: ApiError) -> None:
        self._abort(generation)
        generation.fail(error)

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.closed_because = reason
        for generation in self._admitted:
            self.fail(generation, incomplete(reason))

    def on_report(self, report: StepReport) -> None:
        live = self._live
        for request_id in report.started:
            self._queued.pop(request_id, None)
            if request_id in live and (generation := live[request_id][0]).started_at is None:
                generation.started_at = time.monotonic()
        for token in report.tokens:
            # The engine runs a step ahead, so tokens still arrive for a while after an abort.
            if entry := live.get(token.request_id):
                generation, choice = entry
                delta = choice.push(token)
                if delta.finish_reason:
                    self._forget(token.request_id, abort=token.finish_reason is None)
                generation.put(delta)
        for request_id, message in report.failures:
            if entry := live.get(request_id):
                self.fail(entry[0], generation_failed(message))
        self._metrics.observe_step(report)

    def _abort(self, generation: Generation) -> None:
        for request_id in generation.request_ids:
            if request_id in self._live:
                self._forget(request_id, abort=True)

    def _forget(self, request_id: int, abort: bool) -> None:
        del self._live[request_id]
        self._queued.pop(request_id, None)
        if abort:
            self._engine.send(Abort(request_id))
