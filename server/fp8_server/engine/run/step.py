"""A step between its launch and the moment the host reads its results."""

import time
from collections.abc import Iterator
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8_server.engine.messages import Logprobs, Request
from fp8_server.engine.run.constraints import is_constrained
from fp8_server.engine.run.runner import Runner
from fp8_server.engine.run.sampling.adjust import adjusts
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.rules import Masks
from fp8_server.engine.run.sampling.sampler import sample, score
from fp8_server.engine.schedule.scheduler import Scheduled
from fp8_server.engine.schedule.sequence import Sequence

SCORED_ROWS_AT_ONCE = 256


class Draws(NamedTuple):
    """For each row of logits: its sequence, and the drafts that come before it."""

    sequences: list[Sequence]
    assumed: list[list[int]]


class Step:
    def __init__(self, runner: Runner, scheduled: Scheduled) -> None:
        """Launch all up to the logits. That needs no token on the host, so the step before may still be running."""
        self.launched_at = time.perf_counter()
        self._chunks = list(zip(scheduled.sequences, scheduled.plan.chunks, strict=True))
        self._drawing = [pair for pair in self._chunks if pair[1].draws]
        self.holds_prompt = any(chunk.start < sequence.prompt_length for sequence, chunk in self._chunks)
        self._runner = runner
        hidden = runner.run(scheduled.plan)
        self._scores = list(self._score_prompts(hidden.scoring))
        self._logits = None
        if self._drawing:
            screen = runner.decoder.head.usable_screen(len(hidden.drawing))
            if screen and all(_takes_best(sequence.request) for sequence, _ in self._drawing):
                self._logits = screen.contenders(hidden.drawing)
            else:
                self._logits = runner.decoder.logits(hidden.drawing)
        if runner.speculator:
            runner.speculator.keep(hidden.features)
        self._logprobs: PendingLogprobs | None = None
        self._tokens: Tensor | None = None
        self._done: torch.cuda.Event | None = None
        self._drafted = 0

    @cached_property
    def draws(self) -> Draws:
        """Known once the step before was read, since that made the drafts."""
        if self._runner.speculator is None:
            return Draws([sequence for sequence, _ in self._drawing], [[]] * len(self._drawing))
        rows = [(sequence, depth) for sequence, chunk in self._drawing for depth in range(chunk.drafts + 1)]
        return Draws([sequence for sequence, _ in rows], [sequence.drafts[:depth] for sequence, depth in rows])

    def launch_sampling(self, masks: Masks | None) -> None:
        """Penalties and grammars need the tokens of the step before, so this comes after those were read."""
        if self._logits is not None:
            speculator = self._runner.speculator
            sequences, assumed = self.draws
            drawn = self._runner.drawn[: len(self._drawing)]
            out = speculator.draws[: len(sequences)] if speculator else drawn[:, 0]
            self._logprobs = sample(self._logits, sequences, masks, out, assumed)
            self._logits = None  # The next step's can take their memory.
            if speculator:
                self._drafted = speculator.launch(self._drawing)
            self._tokens = drawn.to("cpu", non_blocking=True, copy=True)
            for row, (sequence, _) in enumerate(self._drawing):
                sequence.awaited_row = row
                sequence.offered = self._drafted
        if self._runner.decoder.device.type == "cuda":
            self._done = torch.cuda.Event()
            self._done.record()

    def read(self) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Wait for the device. Yields each drawing sequence's tokens. A draw that failed is negative."""
        if self._done is not None:
            self._done.synchronize()
        for _, sequence, scores in sorted(self._scores, key=itemgetter(0)):  # Twins may have taken turns.
            sequence.scoring.logprobs += scores.read().values()
        logprobs = self._logprobs.read() if self._logprobs else {}
        results = [] if self._tokens is None else self._tokens.tolist()
        row = 0
        for (sequence, chunk), result in zip(self._drawing, results, strict=True):
            sequence.awaited_row = None
            accepted = 0
            if len(result) > 1:
                accepted = result[-1]
                for depth in range(accepted):
                    yield sequence, sequence.drafts[depth], logprobs.get(row + depth)
                sequence.settle(accepted, result[1 : 1 + self._drafted])
            yield sequence, result[0], logprobs.get(row + accepted)
            row += 1 + chunk.drafts

    def took(self, seconds: float) -> None:
        """Call after `read`."""
        if (speculator := self._runner.speculator) and self._drawing:
            outcomes = [(chunk.drafts, sequence.accepted) for sequence, chunk in self._drawing]
            speculator.pacing.observe(outcomes, self._drafted, None if self.holds_prompt else seconds)

    def _score_prompts(self, hidden: Tensor) -> Iterator[tuple[int, Sequence, PendingLogprobs]]:
        row = 0
        for sequence, chunk in self._chunks:
            scored = chunk.scored
            # Logits for a whole long prompt would take more memory than the model.
            for first in range(scored.start, scored.stop, SCORED_ROWS_AT_ONCE):
                count = min(SCORED_ROWS_AT_ONCE, scored.stop - first)
                following = np.array(sequence.tokens[first + 1 : first + 1 + count])
                logits = self._runner.decoder.logits(hidden[row : row + count])
                yield first, sequence, score(logits, following, sequence.request.prompt_logprobs or 0)
                row += count


def _takes_best(request: Request) -> bool:
    """Whether all that it needs of the model's scores is which one is highest."""
    sampling = request.sampling
    return not (sampling.temperature or request.logprobs is not None or adjusts(sampling) or is_constrained(request))
