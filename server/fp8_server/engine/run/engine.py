"""The engine's loop. Each step is launched before the one ahead of it is read, so the GPU never waits for Python."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from torch import Tensor

from fp8_server.engine.messages import (
    DraftCounts,
    Failure,
    FinishReason,
    Logprobs,
    Request,
    Seat,
    StepMethod,
    StepReport,
    Token,
)
from fp8_server.engine.options import EngineInfo
from fp8_server.engine.run.constraints import Constraint, fill_masks, is_constrained
from fp8_server.engine.run.grammar import GrammarError, Grammars, Matcher
from fp8_server.engine.run.runner import Runner, running_on
from fp8_server.engine.run.sampling.rules import NOTHING_LEFT, Masks
from fp8_server.engine.run.step import SCORED_ROWS_AT_ONCE, Draws, Step
from fp8_server.engine.schedule.scheduler import Scheduler
from fp8_server.engine.schedule.sequence import Sequence

NOT_FINITE = (
    "The model's scores for the next token are not finite. Check the checkpoint, and try --dtype bfloat16 if it runs "
    "in float16."
)
NO_TOKEN_ALLOWED = (
    "No token of this model can come next: the grammar, allowed_token_ids and bad_words rule out all of them. Loosen "
    "one of these."
)


class Engine:
    """Token ids in, token ids out. Call `step` while `has_work`, from one thread."""

    def __init__(
        self, info: EngineInfo, runner: Runner, scheduler: Scheduler, on_close: Callable[[], None] | None = None
    ) -> None:
        self.info = info
        self._runner = runner
        self._scheduler = scheduler
        self._on_close = on_close
        self._constraints: dict[Sequence, Constraint] = {}
        self._grammars = Grammars(self.info.folder, self.info.vocab_size, self.info.eos_token_ids)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: dict[int, Future[Matcher]] = {}
        self._launched: Step | None = None
        self._last_read_at = 0.0
        self._unreported_abort = False

    @property
    def has_work(self) -> bool:
        return bool(self._sequences) or self._launched is not None or self._unreported_abort

    @property
    def is_computing(self) -> bool:
        return self._launched is not None

    @property
    def requests(self) -> list[Request]:
        return [sequence.request for sequence in self._sequences.values()]

    def check(self, request: Request) -> None:
        self._check_tokens(request.prompt, self.info.max_total_tokens - 1)
        if request.id in self._sequences:
            raise ValueError(f"Request {request.id} is still running. Give each request its own id.")
        if request.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens is {request.max_new_tokens}. Ask for at least 1.")
        self._check_listed_tokens(request)

    def add(self, request: Request) -> None:
        self.check(request)
        sequence = self._sequences[request.id] = Sequence(request, self.info.max_total_tokens)
        if request.sampling.grammar is None:
            self._enqueue(sequence, None)
        else:
            self._compiling[request.id] = self._grammars.compile(request.sampling.grammar)

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)
            self._unreported_abort = True

    def step(self) -> StepReport:
        """Launch the next step, and report on the one before it."""
        with running_on(self._runner.decoder.device):
            return self._step()

    def _step(self) -> StepReport:
        tokens: list[Token] = []
        failures: list[Failure] = []
        self._unreported_abort = False
        self._admit_compiled(failures)
        scheduled = self._scheduler.schedule()
        started = [sequence for sequence in scheduled.sequences if not sequence.started]
        for sequence in started:
            sequence.started = True
        finished = self._launched
        self._launched = Step(self._runner, scheduled) if scheduled.sequences else None
        method: StepMethod | None = None
        seconds = 0.0
        if finished is not None:
            for sequence, token, logprobs in finished.read():
                if not sequence.ended:
                    self._accept(sequence, token, logprobs, tokens, failures)
            if self._constraints:
                self._advance_constraints(tokens)
            now = time.perf_counter()
            method = StepMethod.PREFILL if finished.holds_prompt else StepMethod.DECODE
            seconds = now - max(finished.launched_at, self._last_read_at)
            self._last_read_at = now
            finished.took(seconds)
        if self._launched is not None:
            masks = self._masks(self._launched.draws, failures) if self._constraints else None
            self._launched.launch_sampling(masks)
        return StepReport(
            tokens,
            failures,
            started=[sequence.request.id for sequence in started],
            method=method,
            seconds=seconds,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting) + len(self._compiling),
            held_tokens=self._scheduler.cache.held_tokens,
            preemptions=self._scheduler.preemptions,
            drafts=speculator.pacing.counts if (speculator := self._runner.speculator) else DraftCounts(),
        )

    def logits(self, token_ids: list[int], seat: Seat | None = None) -> Tensor:
        """float32 [tokens, vocab] on the CPU, computed in the chunks and through the cache that a request would use."""
        assert not self.has_work
        self._check_tokens(token_ids, self.info.max_total_tokens)
        sequence = self._sequences[0] = Sequence(Request(0, token_ids, 1, prompt_logprobs=0, seat=seat), len(token_ids))
        self._scheduler.add(sequence)
        pieces: list[Tensor] = []
        try:
            while sequence.cached < len(token_ids):
                with running_on(self._runner.decoder.device):
                    hidden = self._runner.run(self._scheduler.schedule().plan)
                    blocks = torch.cat((hidden.scoring, hidden.drawing)).split(SCORED_ROWS_AT_ONCE)
                    pieces += [self._runner.decoder.logits(block).cpu() for block in blocks]
            self._end(sequence)
        finally:
            self.reset()
        return torch.cat(pieces)

    def reset(self) -> None:
        """Drop all requests. A step that was interrupted may have promised pages that it never wrote."""
        if self.has_work:
            for sequence in list(self._sequences.values()):
                self._end(sequence)
            self._launched = None
            self._unreported_abort = False
            self._scheduler.cache.clear()

    def close(self) -> None:
        self._grammars.close()
        if self._on_close:
            self._on_close()

    def _check_tokens(self, token_ids: list[int], most: int) -> None:
        if not 0 < len(token_ids) <= most:
            raise ValueError(f"The prompt has {len(token_ids)} tokens. It must have between 1 and {most}.")
        self._check_ids(token_ids)

    def _check_listed_tokens(self, request: Request) -> None:
        sampling = request.sampling
        self._check_ids([*sampling.logit_bias, *request.stop_token_ids])
        runs = [("A bad word", word) for word in sampling.bad_words]
        if sampling.allowed_token_ids is not None:
            runs.append(("allowed_token_ids", sampling.allowed_token_ids))
        if request.reasoning is not None:
            runs.append(("The marker that closes reasoning", request.reasoning.closing))
            if not request.reasoning.opened:
                runs.append(("The marker that opens reasoning", request.reasoning.opening))
        for name, token_ids in runs:
            if not token_ids:
                raise ValueError(f"{name} has no tokens. Give it at least one, or leave it out.")
            self._check_ids(token_ids)

    def _check_ids(self, token_ids: Collection[int]) -> None:
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < self.info.vocab_size:
                raise ValueError(f"There is no token {token}. Use ids from 0 to {self.info.vocab_size - 1}.")

    def _admit_compiled(self, failures: list[Failure]) -> None:
        if self._compiling and len(self._compiling) == len(self._sequences) and self._launched is None:
            wait(self._compiling.values(), timeout=0.005, return_when=FIRST_COMPLETED)  # Rather than spin.
        for request_id in [request_id for request_id, future in self._compiling.items() if future.done()]:
            sequence = self._sequences[request_id]
            try:
                matcher = self._compiling.pop(request_id).result()
            except GrammarError as error:
                self._fail(sequence, str(error), failures)
            else:
                self._enqueue(sequence, matcher)

    def _enqueue(self, sequence: Sequence, matcher: Matcher | None) -> None:
        if is_constrained(sequence.request):
            self._constraints[sequence] = Constraint(sequence.request, matcher, self.info)
        self._scheduler.add(sequence)

    def _advance_constraints(self, tokens: list[Token]) -> None:
        lagging: dict[Matcher, int] = {}
        for token in tokens:
            sequence = self._sequences.get(token.request_id)
            if sequence is None or (constraint := self._constraints.get(sequence)) is None:
                continue
            if constraint.matcher and constraint.matcher in lagging:  # An accepted draft came before this token.
                self._grammars.accept({constraint.matcher: lagging.pop(constraint.matcher)})
            if matcher := constraint.advance(token.id):
                lagging[matcher] = token.id
        if lagging:
            self._grammars.accept(lagging)

    def _masks(self, draws: Draws, failures: list[Failure]) -> Masks | None:
        constraints = {}
        constraint = None
        for row, (sequence, drafts) in enumerate(zip(*draws, strict=True)):
            constraint = constraint and constraint.after(drafts[-1]) if drafts else self._constraints.get(sequence)
            if constraint and constraint.needs_mask:
                constraints[row] = constraint
        if not constraints:
            return None
        pinned = self._runner.decoder.device.type == "cuda"
        masks = fill_masks(constraints, self._grammars, self.info.vocab_size, pinned)
        for row, constraint in constraints.items():
            try:
                if constraint.matcher and not draws.assumed[row]:
                    constraint.matcher.check()
            except GrammarError as error:
                self._fail(draws.sequences[row], str(error), failures)
        return masks

    def _accept(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None, tokens: list[Token], failures: list[Failure]
    ) -> None:
        request = sequence.request
        is_first = len(sequence.tokens) == sequence.prompt_length
        scores_prompt = is_first and request.prompt_logprobs is not None
        if token < 0 or (scores_prompt and any(math.isnan(entry.chosen) for entry in sequence.scoring.logprobs)):
            self._handle_failed_draw(sequence, token, failures)
            return
        sequence.tokens.append(token)
        reason = None
        if len(sequence.tokens) >= sequence.limit:
            reason = FinishReason.LENGTH
        # A grammar allows nothing after its end, so there EOS cannot be ignored.
        elif token in self.info.eos_token_ids and (not request.ignore_eos or request.sampling.grammar is not None):
            reason = FinishReason.EOS_TOKEN
        elif token in request.stop_token_ids:
            reason = FinishReason.STOP_TOKEN
        prompt_logprobs = sequence.scoring.logprobs if scores_prompt else None
        cached_tokens = sequence.reused_tokens if is_first else 0
        tokens.append(Token(request.id, token, reason, logprobs, prompt_logprobs, cached_tokens))
        if reason:
            self._end(sequence)

    def _handle_failed_draw(self, sequence: Sequence, token: int, failures: list[Failure]) -> None:
        if token == NOTHING_LEFT and sequence in self._constraints:
            self._fail(sequence, NO_TOKEN_ALLOWED, failures)
            return
        self._scheduler.cache.retract(sequence)
        if sequence.borrowed:
            self._restart_in_isolation(sequence)
        else:
            self._fail(sequence, NOT_FINITE, failures)

    def _restart_in_isolation(self, old: Sequence) -> None:
        """Pages are shared before anyone knows that they are sound, so the fault may be another request's."""
        # A new sequence, since the step that is under way still holds the old one.
        new = self._sequences[old.request.id] = Sequence(old.request, self.info.max_total_tokens)
        new.started = new.isolated = True
        if output := old.tokens[old.prompt_length :]:
            new.tokens += output
            new.scoring.unscored = range(0)
        if constraint := self._constraints.pop(old, None):
            self._constraints[new] = constraint
        old.ended = True
        self._scheduler.remove(old)
        self._scheduler.add(new)

    def _fail(self, sequence: Sequence, message: str, failures: list[Failure]) -> None:
        failures.append(Failure(sequence.request.id, message))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        if (constraint := self._constraints.pop(sequence, None)) and constraint.matcher:
            self._grammars.recycle(constraint.matcher)
        if compiling := self._compiling.pop(sequence.request.id, None):
            compiling.cancel()
        self._scheduler.remove(sequence)
