"""Admits requests, sends their jobs to the engine, and hands each token to the request that waits for it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fp8_server.api.http.errors import ApiError, generation_failed, incomplete, invalid, overloaded, unhealthy
from fp8_server.api.http.metrics import Metrics
from fp8_server.api.http.settings import Settings
from fp8_server.engine.messages import StepReport, Token
from fp8_server.engine.workers.commands import Abort, Add
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.events import Delta
from fp8_server.text.jobs import Choice, Job
from fp8_server.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A slow reader builds up a backlog, and writing all of it at once would stall every other stream.
_DELTAS_PER_TURN = 32


class Generation:
    """One HTTP request's choices, and the deltas that it has not taken yet."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.request_ids: list[int] = []
        self.adapter: str | None = None
        self.weight_versions: tuple[str, ...] = ()  # That have made its tokens, if the weights can change.
        self.unfinished = 0
        self.error: ApiError | None = None
        self.cached_by_prompt: dict[int, int] = {}
        self.arrived_at = time.monotonic()
        self.submitted_at = 0.0
        self.started_at: float | None = None
        self.first_token_at: float | None = None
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
    def cached_tokens(self) -> int:
        """Of `prompt_tokens`. A prompt's first choice counts, since the others find what that one computed."""
        return sum(self.cached_by_prompt.values())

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
        """The next deltas, as soon as there are any. Empty if woken without any."""
        self._streaming = True
        if not self._backlog and not self.error:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.error and not self._backlog:
            raise self.error
        if len(self._backlog) > _DELTAS_PER_TURN:
            await asyncio.sleep(0)
            deltas = self._backlog[:_DELTAS_PER_TURN]
            del self._backlog[:_DELTAS_PER_TURN]
            return deltas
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


@dataclass(slots=True)
class _Live:
    """A choice that the engine is working on."""

    generation: Generation
    choice: Choice
    last_token_at: float | None = None


class Dispatcher:
    def __init__(self, engine: EngineProcess, vocabulary: Vocabulary, metrics: Metrics, settings: Settings) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._metrics = metrics
        self._settings = settings
        self._ids = itertools.count()
        self._taken_slots = 0
        self._admitted: set[Generation] = set()
        self._live: dict[int, _Live] = {}
        self._last_tokens_at = 0.0
        self._queued: dict[int, int] = {}  # Prompt lengths of the jobs that have not started.
        metrics.vllm.unstarted = self._queued
        self.closed_because: str | None = None
        self.on_close: list[Callable[[str], None]] = []
        self.weight_version: str | None = None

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
        generation.cached_by_prompt = {}
        generation.submitted_at = generation.submitted_at or time.monotonic()
        for request_id, choice in zip(generation.request_ids, generation.choices, strict=True):
            self._live[request_id] = _Live(generation, choice)
            self._queued[request_id] = len(choice.job.prompt)
        pairs = zip(jobs, generation.request_ids, strict=True)
        requests = tuple(job.request(request_id) for job, request_id in pairs)
        if generation.adapter:
            requests = tuple(replace(request, adapter=generation.adapter) for request in requests)
        self._engine.send(Add(requests))

    def change_weights(self, version: str) -> None:
        """All tokens from now on are of this version."""
        self.weight_version = version
        for live in self._live.values():
            if live.last_token_at is not None:
                self._note_version(live.generation)

    def fail(self, generation: Generation, error: ApiError) -> None:
        self._abort(generation)
        generation.fail(error)

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.closed_because = reason
        for generation in self._admitted:
            self.fail(generation, incomplete(reason))
        for callback in self.on_close:
            callback(reason)

    def on_report(self, report: StepReport) -> None:
        now = time.monotonic()
        for request_id in report.started:
            self._queued.pop(request_id, None)
            if (live := self._live.get(request_id)) and live.generation.started_at is None:
                live.generation.started_at = now
        if report.tokens:
            self._deliver(report.tokens, now)
        for request_id, message in report.failures:
            if live := self._live.get(request_id):
                logger.warning("A request failed: %s", message.partition(": ")[0])  # The rest may quote its text.
                self.fail(live.generation, generation_failed(message))
        self._metrics.observe_step(report)

    def _deliver(self, tokens: list[Token], now: float) -> None:
        """Runs for every token. Most follow a token of the step before, and those gaps are observed all at once."""
        before = self._last_tokens_at
        in_step = 0
        for token in tokens:
            # The engine runs a step ahead, so tokens still arrive for a while after an abort.
            if (live := self._live.get(token.request_id)) is None:
                continue
            if live.last_token_at is before:
                in_step += 1
            elif live.last_token_at is None:
                self._note_first_token(live, token, now)
            else:
                self._metrics.vllm.token_gaps.observe(now - live.last_token_at, 1)
            live.last_token_at = now
            delta = live.choice.push(token)
            if delta.finish_reason:
                del self._live[token.request_id]
                self._metrics.vllm.count_finish(delta.finish_reason)
                if token.finish_reason is None:
                    self._engine.send(Abort((token.request_id,)))
            live.generation.put(delta)
        self._metrics.vllm.token_gaps.observe(now - before, in_step)
        self._last_tokens_at = now

    def _note_first_token(self, live: _Live, token: Token, now: float) -> None:
        generation = live.generation
        self._metrics.vllm.observe_first_token(
            now - generation.arrived_at, len(live.choice.job.prompt), token.cached_tokens
        )
        if generation.first_token_at is None:
            generation.first_token_at = now
        prompt = id(live.choice.job.prompt)
        generation.cached_by_prompt.setdefault(prompt, token.cached_tokens)
        self._note_version(generation)

    def _note_version(self, generation: Generation) -> None:
        if self.weight_version and generation.weight_versions[-1:] != (self.weight_version,):
            generation.weight_versions += (self.weight_version,)

    def _abort(self, generation: Generation) -> None:
        if running := tuple(each for each in generation.request_ids if self._live.pop(each, None)):
            self._engine.send(Abort(running))
        for request_id in generation.request_ids:
            self._queued.pop(request_id, None)
