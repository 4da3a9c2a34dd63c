"""A step between its launch and the moment the host reads its results."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from fp8.ops.attention.batch import upload
from fp8_server.engine.messages import Logprobs
from fp8_server.engine.run.memory import SCORED_ROWS_AT_ONCE
from fp8_server.engine.run.runner import Hidden, Runner
from fp8_server.engine.run.sampling.logprobs import PendingLogprobs
from fp8_server.engine.run.sampling.sampler import sample
from fp8_server.engine.schedule.scheduler import Scheduled
from fp8_server.engine.schedule.sequence import Sequence


class Step:
    def __init__(self, runner: Runner, scheduled: Scheduled) -> None:
        """Launch the forward pass. It needs no token on the host, so the step before may still be running."""
        self.launched_at = time.perf_counter()
        self._chunks = list(zip(scheduled.sequences, scheduled.plan.chunks, strict=True))
        self.drawing = [sequence for sequence, chunk in self._chunks if chunk.draws]
        self.holds_prompt = any(chunk.start < sequence.prompt_length for sequence, chunk in self._chunks)
        self._runner = runner
        self._hidden: Hidden = runner.run(scheduled.plan)
        self._scores: list[tuple[Sequence, PendingLogprobs]] = []
        self._logprobs: PendingLogprobs | None = None
        self._tokens = torch.empty(0)
        self._done: torch.cuda.Event | None = None

    def launch_sampling(self, allowed: dict[int, np.ndarray]) -> None:
        """Penalties and grammars need the tokens of the step before, so this comes after those were read."""
        decoder = self._runner.decoder
        self._score_prompts()
        if self.drawing:
            drawn = self._runner.drawn[: len(self.drawing)]
            self._logprobs = sample(decoder.logits(self._hidden.drawing), self.drawing, allowed, drawn)
            self._tokens = drawn.to("cpu", non_blocking=True, copy=True)
            for row, sequence in enumerate(self.drawing):
                sequence.awaited_row = row
        if decoder.device.type == "cuda":
            self._done = torch.cuda.Event()
            self._done.record()

    def read(self) -> Iterator[tuple[Sequence, int, Logprobs | None]]:
        """Wait for the device. Yields each drawing sequence's token, which is negative if the draw failed."""
        if self._done is not None:
            self._done.synchronize()
        for sequence, scores in self._scores:
            sequence.prompt_logprobs += scores.read()
        logprobs = iter(self._logprobs.read() if self._logprobs else ())
        for sequence, token in zip(self.drawing, self._tokens.tolist(), strict=True):
            sequence.awaited_row = None
            yield sequence, token, None if sequence.request.logprobs is None else next(logprobs)

    def _score_prompts(self) -> None:
        decoder = self._runner.decoder
        row = 0
        for sequence, chunk in self._chunks:
            scored = chunk.scored
            # Logits for a whole long prompt would take more memory than the model.
            for first in range(scored.start, scored.stop, SCORED_ROWS_AT_ONCE):
                count = min(SCORED_ROWS_AT_ONCE, scored.stop - first)
                following = upload({"ids": np.array(sequence.tokens[first + 1 : first + 1 + count])}, decoder.device)
                logits = decoder.logits(self._hidden.scoring[row : row + count])
                alternatives = [sequence.request.prompt_logprobs or 0] * count
                self._scores.append((sequence, PendingLogprobs(logits, following["ids"], alternatives)))
                row += count
