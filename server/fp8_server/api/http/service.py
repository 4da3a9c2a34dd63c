"""What every route works with: the model's text side, its limits, and the way to the engine."""

import hmac
import itertools
import logging
import os
import random
import re
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request

from fp8_server.api.http.bodies import Body, BodyNotes, parse_body, read_bytes
from fp8_server.api.http.control import Control
from fp8_server.api.http.dispatcher import Dispatcher
from fp8_server.api.http.errors import ApiError, ContextError, invalid, overloaded
from fp8_server.api.http.logprobs import LogprobWriter
from fp8_server.api.http.metrics import Metrics
from fp8_server.api.http.records import RequestRecord, current_request
from fp8_server.api.http.settings import Settings, installed_version
from fp8_server.api.http.workers import Workers
from fp8_server.engine.messages import Sampling
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.workers.process import EngineProcess
from fp8_server.text.chat import ChatModel, ChatOptions
from fp8_server.text.fields.sampling import read_defaults, seeded
from fp8_server.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_INLINE_BODY_BYTES = 128 * 1024  # Above a long prompt's size. The worst 2 MB body takes a second to validate.
_INLINE_CHARACTERS = 1000  # Tokenizing this much takes about as long as a trip to a worker.
_INLINE_TEXT_BODY_BYTES = 4096  # A larger body may hold a thousand short prompts.
_PROMISED_TOKENS = 1024  # TGI refuses a request unless this much of its max_new_tokens fits.
_MAX_WARNINGS = 200  # Clients choose the names of unknown fields, and must not fill the log with them.


class Service:
    def __init__(self, engine: EngineProcess, info: EngineInfo, vocabulary: Vocabulary, settings: Settings) -> None:
        self.info = info
        self.settings = settings
        self.max_input_tokens = settings.max_input_tokens or info.max_total_tokens - 1
        self.input_flag = "--max-input-tokens" if settings.max_input_tokens else info.context_flag
        if self.max_input_tokens >= info.max_total_tokens:
            raise ValueError(
                f"--max-input-tokens ({self.max_input_tokens}) must be less than --max-total-tokens, which the "
                f"model's context and the cache limit to {info.max_total_tokens}. Lower it or leave it out."
            )
        self.vocabulary = vocabulary
        vocabulary.mark_special(info.eos_token_ids)
        self.logprob_writer = LogprobWriter(vocabulary)
        self.chat = ChatModel(info.folder, vocabulary, _chat_options(settings))
        checkpoint = info.folder if settings.conventions.checkpoint_sampling else None
        self.defaults = read_defaults(
            settings.generation_config_folder or checkpoint, settings.override_generation_config
        )
        self.metrics = Metrics(info, settings, self.max_input_tokens)
        self.dispatcher = Dispatcher(engine, vocabulary, self.metrics, settings)
        self.control = Control(engine, self.dispatcher, info, settings)
        self.version = installed_version()
        self.compute_type = re.sub(r"[^!-~]+", "-", settings.compute_type or f"1-{info.device_name.lower()}")
        self._workers = Workers(settings.validation_workers)
        self._seeds = random.Random(settings.seed)
        self._large_bodies: set[RequestRecord] = set()
        self._warnings: set[str] = set()

    @property
    def model_name(self) -> str:
        """For the reply to the current request."""
        return current_request.get().adapter or self.settings.model_name

    def close(self) -> None:
        self._workers.close()

    def warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            logger.warning(message)

    def authorize(self, request: Request, as_admin: bool = False) -> None:
        if not (self.settings.api_keys or as_admin):
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offers = [token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        keys = map(os.fsencode, self.settings.admin_keys if as_admin else self.settings.api_keys)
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

    async def read_body(self, request: Request, shape: type[Body]) -> Body:
        data = await read_bytes(request, self.settings, self._hold)
        notes = BodyNotes()
        try:
            if len(data) <= _INLINE_BODY_BYTES:
                body = parse_body(data, shape, notes)
            else:
                with self.dispatcher.admit(1):  # Bounds how many bodies can wait for a worker.
                    body = await self.in_worker(parse_body, data, shape, notes)
        finally:
            current_request.get().form = notes.form
        for name in itertools.islice(notes.unknown_fields, _MAX_WARNINGS):
            self.warn_once(f"A request has the unknown field {loggable(name)}, which is ignored.")
        return body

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

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS and current_request.get().body_bytes <= _INLINE_TEXT_BODY_BYTES:
            return self.vocabulary.encode(text, add_special_tokens)
        return await self.in_worker(self.vocabulary.encode, text, add_special_tokens)

    async def grammar(self, build: Callable[..., Result], *arguments: Any) -> Result:
        if not self.settings.grammars:
            raise invalid("grammars, response formats and tools are turned off by --disable-grammar-support")
        return await self.in_worker(build, *arguments)

    def token_budget(self, prompt: list[int], asked: int | None, field: str) -> int:
        """Check a prompt's length, and return how many tokens may follow it."""
        length = len(prompt)
        total = self.info.max_total_tokens
        if not length:
            raise invalid("the prompt has no tokens")
        if length > self.max_input_tokens:
            flag = self.input_flag
            cure = f"Shorten it, or raise {flag}." if flag else "Shorten it to fit the model's context."
            raise ContextError(
                f"the prompt may have {self.max_input_tokens} tokens. Given: {length}. {cure}",
                length,
                self.max_input_tokens,
            )
        if asked is not None and length + min(asked, _PROMISED_TOKENS) > total:
            raise ContextError(
                f"prompt tokens + `{field}` must be <= {total}. Given: {length} + {asked}. "
                f"Lower `{field}`, or leave it out to use the room that is left.",
                length + asked,
                total,
            )
        return min(asked or total, total - length)

    def seeded(self, sampling: Sampling, seed: int | None) -> Sampling:
        return seeded(sampling, self._seeds.getrandbits(64) if seed is None else seed, self.info.vocab_size)


def _chat_options(settings: Settings) -> ChatOptions:
    return ChatOptions(
        settings.chat_template,
        settings.default_chat_template_kwargs,
        settings.tool_call_parser,
        settings.reasoning_parser,
        settings.special_tokens_in_messages,
    )


def loggable(name: str) -> str:
    """A name that a client chose. Anything else in its place may be private text."""
    return f"`{name}`" if re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) else "(not a name)"


def check_at_most(given: int, limit: int, what: str, flag: str) -> None:
    if given > limit:
        raise invalid(f"{what} must be <= {limit}, the server's {flag}. Given: {given}")
