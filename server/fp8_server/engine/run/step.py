"""A step between its launch and the moment the host reads its results."""

import time
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from fp8_server.engine.messages import Logprobs
from fp8_server.engine.run.runner import Runner
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.rules import Masks
from fp8_server.engine.run.sampling.sampler import sample, score
from fp8_server.engine.schedule.scheduler import Scheduled
from fp8_server.engine.schedule.sequence import Sequence

SCORED_ROWS_AT_ONCE = 256


class Step:
    def __init__(self, runner: Runner, scheduled: Scheduled) -> None:
        """Launch all up to the logits. That needs no token on the host, so the step before may still be running."""
        self.launched_at = time.perf_counter()
        self._chunks = list(zip(scheduled.sequences, scheduled.plan.chunks, strict=True))
        self.drawing = [sequence for sequence, chunk in self._chunks if chunk.draws]
        self.holds_prompt = any(chunk.start < sequence.prompt_length for sequence, chunk in self._chunks)
        self._runner = runner
        hidden = runner.run(scheduled.plan)
        self._scores = list(self._score_prompts(hidden.scoring))
        self._logits = runner.decoder.logits(hidden.drawing) if self.drawing else None
        self._logprobs: PendingLogprobs | None = None
        self._tokens: Tensor | None = None
        self._done: torch.cuda.Event | None = None

    def launch_sampling(self, masks: Masks | None) -> None:
        """Penalties and grammars need the tokens of the step before, so this comes after those were read."""
        if self._logits is not None:
            drawn = self._runner.drawn[: len(self.drawing)]
            self._logprobs = sample(self._logits, self.drawing, masks, drawn)
            self._logits = None  # The next step's can take their memory.
            self._tokens = drawn.to("cpu", non_blocking=True, copy=True)
            for row, sequence in enumerate(self.drawing):
                sequence.awaited_row = row
        if self._runner.decoder.device.type == "cuda":
            self._done = torch.cuda.Event()
            self._done.record()

    def read(self) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Wait for the device. Yields each drawing sequence's token, which is negative if the draw failed."""
        if self._done is not None:
            self._done.synchronize()
        for _, sequence, scores in sorted(self._scores, key=itemgetter(0)):  # Twins may have taken turns.
            sequence.scoring.logprobs += scores.read().values()
        logprobs = self._logprobs.read() if self._logprobs else {}
        tokens = [] if self._tokens is None else self._tokens.tolist()
        for row, (sequence, token) in enumerate(zip(self.drawing, tokens, strict=True)):
            sequence.awaited_row = None
            yield sequence, token, logprobs.get(row)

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
