"""The one request that `LLM` and every protocol make, and how its tokens become deltas."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8_server.engine.messages import Logprobs, Request, Sampling, Token
from fp8_server.text.detokenizer import Detokenizer
from fp8_server.text.events import Delta, FinishReason, Scored
from fp8_server.text.stops import DroppedStops, KeptStops
from fp8_server.text.tools import CallParser
from fp8_server.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate: an engine's request, and how to read the text that comes of it."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    stop: Sequence[str] = ()
    keep_stop_text: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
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
        )


class Choice:
    """A job in progress: turns its tokens into deltas."""

    def __init__(self, index: int, job: Job, vocabulary: Vocabulary) -> None:
        self.index = index
        self.job = job
        self.generated = 0
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary.tokenizer, job.prompt)
        stops = [stop for stop in job.stop if stop]
        stop_kind = KeptStops if job.keep_stop_text else DroppedStops
        self._stops = stop_kind(stops) if stops else None
        self._call = CallParser(job.tool_name) if job.tool_name else None
        self._prompt_logprobs: Sequence[Logprobs] = ()

    def push(self, token: Token) -> Delta:
        _, token_id, ending, logprobs, prompt_logprobs, _ = token
        self.generated += 1
        if prompt_logprobs:
            self._prompt_logprobs = prompt_logprobs
        special = self._vocabulary.specials.get(token_id)
        scored = finish_reason = None
        if self.job.logprobs is None:
            text = self._detokenizer.push(token_id) if special is None else ""
        else:
            scored = self._vocabulary.score(self._detokenizer, token_id, logprobs)
            text = scored.text if special is None else ""
        if ending:
            finish_reason = FinishReason(ending)
            text += self._detokenizer.flush()
            if scored and special is None:
                scored = scored._replace(text=text)
        if self._stops:
            text, stopped = self._stops.push(text, special, last=ending is not None)
            if stopped:
                finish_reason = FinishReason.STOP_SEQUENCE
        if self._call is None:
            return Delta(self.index, text, (), scored, finish_reason)
        if finish_reason is FinishReason.EOS_TOKEN:
            finish_reason = FinishReason.TOOL_CALLS
        return Delta(self.index, "", (self._call.push(text),), scored, finish_reason)

    def scored_prompt(self) -> list[Scored]:
        """The prompt's tokens with their logprobs. Nothing predicts the first, so it has none."""
        detokenizer = Detokenizer(self._vocabulary.tokenizer, [])
        pairs = zip(self.job.prompt, [None, *self._prompt_logprobs], strict=True)
        return [self._vocabulary.score(detokenizer, token_id, logprobs) for token_id, logprobs in pairs]
