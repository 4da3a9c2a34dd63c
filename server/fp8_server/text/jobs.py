"""The one request that `LLM` and every protocol make, and how its tokens become deltas."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8_server.engine.messages import Logprobs, Reasoning, Request, Sampling, Token
from fp8_server.text.events import Delta, FinishReason, Kind, Part, Scored, text_of
from fp8_server.text.replies.parser import ReplyParser, ReplyShape, Shown
from fp8_server.text.stops import DroppedStops, KeptStops
from fp8_server.text.tools import OpenedCall
from fp8_server.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate: an engine's request, and how to read the text that comes of it."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    cache_salt: str | None = None
    priority: int = 0
    reasoning: Reasoning | None = None

    stop: Sequence[str] = ()
    keep_stop_text: bool = False  # TGI's way of stopping.
    show_stop: bool = False  # OpenAI's way, but with the stop string or stop token in the text.
    show_special_tokens: bool = False
    shape: ReplyShape | None = None  # None for plain text.
    tool_name: str | None = None  # Set if the prompt has opened a call, so that the output is its arguments.

    def request(self, request_id: int) -> Request:
        return Request(
            request_id,
            self.prompt,
            self.max_new_tokens,
            self.sampling,
            self.ignore_eos,
            self.logprobs,
            self.prompt_logprobs,
            self.min_tokens,
            self.stop_token_ids,
            self.cache_salt,
            self.priority,
            self.reasoning,
        )


class Choice:
    """A job in progress: turns its tokens into deltas."""

    def __init__(self, index: int, job: Job, vocabulary: Vocabulary) -> None:
        self.index = index
        self.job = job
        self.generated = 0
        self.reasoning_tokens = 0  # Among the generated ones, with their markers.
        self.cached_tokens = 0  # Of the prompt.
        self.stopped_by: str | int | None = None  # A stop string, or a stop token's id.
        self._vocabulary = vocabulary
        self._detokenizer = vocabulary.detokenizer(job.prompt)
        self._stops: KeptStops | DroppedStops | None = None
        if stops := [stop for stop in job.stop if stop]:
            self._stops = KeptStops(stops) if job.keep_stop_text else DroppedStops(stops, job.show_stop)
        self._parser: ReplyParser | OpenedCall | None = ReplyParser(job.shape) if job.shape else None
        if job.tool_name:
            self._parser = OpenedCall(job.tool_name)
        self._markers = job.shape.markers if job.shape else {}
        self._hides_reasoning = job.shape is not None and job.shape.shown is Shown.NOWHERE
        self._prompt_logprobs: Sequence[Logprobs] = ()

    def push(self, token: Token) -> Delta:
        job = self.job
        token_id = token.id
        if not self.generated:
            self.cached_tokens = token.cached_tokens
            self._prompt_logprobs = token.prompt_logprobs or ()
        self.generated += 1
        special = self._vocabulary.specials.get(token_id)
        scored = finish_reason = None
        if job.logprobs is None:
            text = self._detokenizer.push(token_id) if special is None else ""
        else:
            scored = self._vocabulary.score(self._detokenizer, token_id, token.logprobs)
            text = scored.text if special is None else ""
        if special is not None and (job.show_special_tokens or token_id in self._markers):
            text = special
        if token.finish_reason:
            finish_reason = FinishReason(token.finish_reason)
            text = self._last_text(text, token_id, finish_reason)
            if scored and special is None and finish_reason is FinishReason.LENGTH:
                scored = scored._replace(text=text)
        if self._parser:
            if not (finish_reason or self._stops) and (kind := self._parser.passes(text)):
                self.reasoning_tokens += self._parser.is_reasoning
                if kind is Kind.TEXT:
                    return Delta(self.index, token_id, text, (), scored, None)
                return Delta(
                    self.index, token_id, "", () if self._hides_reasoning else [Part(kind, text)], scored, None
                )
            return self._parsed(self._parser, Delta(self.index, token_id, text, (), scored, finish_reason), special)
        if self._stops:
            text = self._before_stop(text, special, last=finish_reason is not None)
            finish_reason = FinishReason.STOP_SEQUENCE if isinstance(self.stopped_by, str) else finish_reason
        return Delta(self.index, token_id, text, (), scored, finish_reason)

    def _last_text(self, text: str, token_id: int, reason: FinishReason) -> str:
        """With what the detokenizer still held, and without the token that ended the reply, unless that is wanted."""
        held = self._detokenizer.flush()
        is_special = token_id in self._vocabulary.specials
        if reason is not FinishReason.LENGTH:
            self.stopped_by = token_id if token_id in self.job.stop_token_ids else None
            if not self.job.show_stop:
                return held if is_special else ""
        return held + text if is_special else text + held

    def _before_stop(self, text: str, special: str | None, last: bool) -> str:
        if self._stops is None or self.generated <= self.job.min_tokens:
            return text
        text, stop = self._stops.push(text, special, last)
        self.stopped_by = stop or self.stopped_by
        return text

    def _parsed(self, parser: ReplyParser | OpenedCall, delta: Delta, special: str | None) -> Delta:
        was_reasoning = parser.is_reasoning
        parts = parser.push(delta.text)
        self.reasoning_tokens += was_reasoning or parser.is_reasoning
        is_complete = parser.done or delta.finish_reason not in (None, FinishReason.LENGTH)
        if delta.finish_reason:
            parts += parser.close(cut=delta.finish_reason is FinishReason.LENGTH)
        if is_complete and parser.whole_calls:
            delta.finish_reason = FinishReason.TOOL_CALLS
        if self._stops:
            parts = self._parts_before_stop(parts, special, last=delta.finish_reason is not None)
            if isinstance(self.stopped_by, str):
                delta.finish_reason = FinishReason.STOP_SEQUENCE
        if self._hides_reasoning:
            parts = [part for part in parts if part.kind is not Kind.REASONING]
        if len(parts) == 1 and parts[0].kind is Kind.TEXT:
            delta.text = parts[0].text
        else:
            delta.text = text_of(parts, Kind.TEXT) if len(parts) > 1 else ""
            delta.mixed = parts
        return delta

    def _parts_before_stop(self, parts: list[Part], special: str | None, last: bool) -> list[Part]:
        """Stop strings end only the text: in reasoning or in a call, they would cost the answer."""
        shown = []
        for part in [*parts, None]:
            if part is None:
                text = self._before_stop("", special, last)
            elif part.kind is Kind.TEXT:
                text = self._before_stop(part.text, None, last=False)
            else:
                text = self._before_stop("", None, last=True)  # What was held back comes first.
            shown += [Part(Kind.TEXT, text)] if text else []
            if isinstance(self.stopped_by, str):
                break
            shown += [part] if part and part.kind is not Kind.TEXT else []
        return shown

    def scored_prompt(self) -> list[Scored]:
        """The prompt's tokens with their logprobs. Nothing predicts the first, so it has none."""
        detokenizer = self._vocabulary.detokenizer([])
        pairs = zip(self.job.prompt, [None, *self._prompt_logprobs], strict=True)
        return [self._vocabulary.score(detokenizer, token_id, logprobs) for token_id, logprobs in pairs]
