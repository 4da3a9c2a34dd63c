"""What every route works with: the model's text side, its limits, and the way to the engine."""

import dataclasses
import hmac
import logging
import os
import random
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from starlette.requests import Request

from fp8_server.api.http.bodies import AnyBody, parse_body, read_bytes
from fp8_server.api.http.dispatcher import Dispatcher, Generation
from fp8_server.api.http.errors import ApiError, invalid, overloaded
from fp8_server.api.http.metrics import Metrics
from fp8_server.api.http.records import RequestRecord, current_request
from fp8_server.api.http.settings import Settings, installed_version
from fp8_server.api.http.workers import Workers
from fp8_server.engine.messages import Sampling
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.conversation import Conversation, MakeJob, ToolTurn
from fp8_server.text.events import joined_text
from fp8_server.text.jobs import Job
from fp8_server.text.templates import ChatTemplates
from fp8_server.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_INLINE_BODY_BYTES = 128 * 1024  # Above a long prompt's size. The worst 2 MB body takes a second to validate.
_INLINE_CHARACTERS = 1000  # Tokenizing this much takes about as long as a trip to a worker.
_INLINE_TEXT_BODY_BYTES = 4096  # A larger body may hold a thousand short prompts.
_PROMISED_TOKENS = 1024  # TGI refuses a request unless this much of its max_new_tokens fits.
_SMALLEST = 1e-5  # Smaller temperatures and probabilities act the same, until they vanish in float32.


class Service:
    def __init__(self, engine: EngineProcess, info: EngineInfo, vocabulary: Vocabulary, settings: Settings) -> None:
        self.info = info
        self.settings = settings
        self.max_input_tokens = settings.max_input_tokens or info.max_total_tokens - 1
        if self.max_input_tokens >= info.max_total_tokens:
            raise ValueError(
                f"--max-input-tokens ({self.max_input_tokens}) must be less than --max-total-tokens, which the "
                f"model's context and the cache limit to {info.max_total_tokens}. Lower it or leave it out."
            )
        self.vocabulary = vocabulary
        vocabulary.mark_special(info.eos_token_ids)
        self.templates = ChatTemplates(info.folder)
        self.metrics = Metrics(info, settings, self.max_input_tokens)
        self.dispatcher = Dispatcher(engine, vocabulary, self.metrics, settings)
        self.version = installed_version()
        self.compute_type = re.sub(r"[^!-~]+", "-", settings.compute_type or f"1-{info.device_name.lower()}")
        self._workers = Workers(settings.validation_workers)
        self._seeds = random.Random(settings.seed)
        self._large_bodies: set[RequestRecord] = set()
        self._warnings: set[str] = set()

    def close(self) -> None:
        self._workers.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def authorize(self, request: Request) -> None:
        if not self.settings.api_keys:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offers = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        keys = map(os.fsencode, self.settings.api_keys)
        if not any(hmac.compare_digest(offer.encode("latin-1"), key) for key in keys for offer in offers):
            raise ApiError(401, "unauthorized", "This server needs its key, as `Authorization: Bearer <key>`.")

    async def in_worker(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """For work whose size the client chooses: on the event loop it would stall every stream."""
        record = current_request.get()

        def unless_ended() -> Result:
            if record.generation and record.generation.error:
                raise record.generation.error
            return work(*arguments)

        return await self._workers.run(record.body_bytes, unless_ended)

    async def read_body(self, request: Request, shape: type[AnyBody]) -> AnyBody:
        data = await read_bytes(request, self.settings, self._hold)
        if len(data) <= _INLINE_BODY_BYTES:
            return parse_body(data, shape)
        with self.dispatcher.admit(1):  # Bounds how many bodies can wait for a worker.
            return await self.in_worker(parse_body, data, shape)

    def _hold(self, count: int) -> None:
        """Large bodies share a budget. Small ones are outside it, so that the large cannot lock them out."""
        record = current_request.get()
        record.body_bytes += count
        if record.body_bytes <= _INLINE_BODY_BYTES:
            return
        if record not in self._large_bodies:
            self._large_bodies.add(record)
            record.on_end.append(lambda: self._large_bodies.remove(record))
        held = sum(each.body_bytes for each in self._large_bodies)
        if held > max(self.settings.max_held_bytes, self.settings.payload_limit):
            raise overloaded(f"open requests hold {held} bytes")

    async def encode(self, text: str) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS and current_request.get().body_bytes <= _INLINE_TEXT_BODY_BYTES:
            return self.vocabulary.encode(text)
        return await self.in_worker(self.vocabulary.encode, text)

    async def grammar(self, build: Callable[..., Result], *arguments: Any) -> Result:
        if not self.settings.grammars:
            raise invalid("grammars, response formats and tools are turned off by --disable-grammar-support")
        return await self.in_worker(build, *arguments)

    async def chat_jobs(
        self, generation: Generation, conversation: Conversation, choices: Sequence[MakeJob], max_tokens: int | None
    ) -> list[Job]:
        """A job for each choice. Where the model has tools to pick from, it picks now."""
        if not conversation.toolbox.functions:
            prompt = await self.in_worker(conversation.encode, self.templates, self.vocabulary)
            return [make_job(prompt, max_tokens) for make_job in choices]
        turn = await self.grammar(ToolTurn, conversation, self.templates, self.vocabulary)
        self.token_budget(turn.prompt, max_tokens, "max_tokens")
        if len(turn.openings) == 1:
            openings = [*turn.openings] * len(choices)
        else:
            self.dispatcher.start(generation, [turn.picking_job(make_job) for make_job in choices])
            openings = [joined_text(deltas) for deltas in await generation.take_all()]
        pairs = zip(choices, openings, strict=True)
        return await self.in_worker(lambda: [turn.reply_job(make, opening, max_tokens) for make, opening in pairs])

    def token_budget(self, prompt: list[int], asked: int | None, field: str) -> int:
        """Check a prompt's length, and return how many tokens may follow it."""
        length = len(prompt)
        total = self.info.max_total_tokens
        if not length:
            raise invalid("the prompt has no tokens")
        if length > self.max_input_tokens:
            raise invalid(
                f"the prompt may have {self.max_input_tokens} tokens. Given: {length}. "
                "Shorten it, or raise --max-input-tokens."
            )
        if asked is not None and length + min(asked, _PROMISED_TOKENS) > total:
            raise invalid(
                f"prompt tokens + `{field}` must be <= {total}. Given: {length} + {asked}. "
                f"Lower `{field}`, or leave it out to use the room that is left."
            )
        return min(asked or total, total - length)

    def check_token_ids(self, token_ids: list[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.info.vocab_size:
                shown = str(token_id)[:30]
                raise invalid(f"`{field}` holds token id {shown}, but ids go from 0 to {self.info.vocab_size - 1}")

    def seeded(self, sampling: Sampling, seed: int | None) -> Sampling:
        """Give a choice its seed, and bring extreme settings into the range that the sampler computes in."""
        return dataclasses.replace(
            sampling,
            seed=self._seeds.getrandbits(64) if seed is None else seed % 2**64,
            temperature=sampling.temperature and max(sampling.temperature, _SMALLEST),
            top_k=sampling.top_k if 0 < sampling.top_k < self.info.vocab_size else 0,
            top_p=max(sampling.top_p, _SMALLEST),
            typical_p=max(sampling.typical_p, _SMALLEST),
        )


def check_at_most(given: int, limit: int, what: str, flag: str) -> None:
    if given > limit:
        raise invalid(f"{what} must be <= {limit}, the server's {flag}. Given: {given}")
