"""The one internal request that every route is translated to, and the text that comes back for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fp8_loaders.files.tokenizer import load_tokenizer
from fp8_server.api.stops import DroppedStops, KeptStops
from fp8_server.engine.messages import Logprobs, Request, Sampling, Token
from fp8_server.text.detokenizer import Detokenizer

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate: an engine's request, and the stop strings that an engine knows nothing of."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    stop: Sequence[str] = ()
    keep_stop_text: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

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


class Scored(NamedTuple):
    """A token as replies list it."""

    id: int
    text: str  # The literal, for a special token.
    logprob: float | None
    special: bool
    top: Sequence["Scored"] = ()  # The likeliest tokens at its position, best first.


class Piece(NamedTuple):
    """What one generated token adds to one choice."""

    choice: int
    text: str  # Without special tokens, and without stop text where that is dropped.
    finish_reason: FinishReason | None
    token: Scored | None  # None unless the job asked for logprobs.


class Vocabulary:
    def __init__(self, folder: str | Path) -> None:
        self.tokenizer = load_tokenizer(folder)
        added = self.tokenizer.get_added_tokens_decoder()
        self.specials = {token_id: token.content for token_id, token in added.items() if token.special}

    def mark_special(self, token_ids: Sequence[int]) -> None:
        self.specials |= {token_id: self.tokenizer.id_to_token(token_id) or "" for token_id in token_ids}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch methods let go of the interpreter's lock.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def score(self, detokenizer: Detokenizer, token_id: int, logprobs: Logprobs | None) -> Scored:
        """Name a token and its rivals, and move the detokenizer past it."""
        specials = self.specials
        top = [
            Scored(rival, specials[rival] if rival in specials else detokenizer.peek(rival), value, rival in specials)
            for rival, value in (logprobs.top if logprobs else ())
        ]
        text = specials[token_id] if token_id in specials else detokenizer.push(token_id)
        return Scored(token_id, text, logprobs.chosen if logprobs else None, token_id in specials, top)


class Choice:
    """A job in progress: turns its tokens into pieces."""

    def __init__(self, index: int, job: Job, vocabulary: Vocabulary) -> None:
        self.index = index
        self.job = job
        self.generated = 0
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary.tokenizer, job.prompt)
        stops = [stop for stop in job.stop if stop]
        self._stops = (KeptStops if job.keep_stop_text else DroppedStops)(stops) if stops else None
        self._prompt_logprobs: Sequence[Logprobs] = ()

    def push(self, token: Token) -> Piece:
        _, token_id, ending, logprobs, prompt_logprobs = token
        finish_reason: FinishReason | None = ending
        self.generated += 1
        if prompt_logprobs:
            self._prompt_logprobs = prompt_logprobs
        special = self._vocabulary.specials.get(token_id)
        if self.job.logprobs is None:
            scored, text = None, self._detokenizer.push(token_id) if special is None else ""
        else:
            scored = self._vocabulary.score(self._detokenizer, token_id, logprobs)
            text = scored.text if special is None else ""
        if ending:
            text += self._detokenizer.flush()
            if scored and special is None:
                scored = scored._replace(text=text)
        if self._stops:
            text, stopped = self._stops.push(text, special, last=ending is not None)
            if stopped:
                finish_reason = "stop_sequence"
        return Piece(self.index, text, finish_reason, scored)

    def scored_prompt(self) -> list[Scored]:
        """The prompt's tokens with their logprobs. Nothing predicts the first, so it has none."""
        detokenizer = Detokenizer(self._vocabulary.tokenizer, [])
        pairs = zip(self.job.prompt, [None, *self._prompt_logprobs], strict=True)
        return [self._vocabulary.score(detokenizer, token_id, logprobs) for token_id, logprobs in pairs]
