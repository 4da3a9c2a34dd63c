"""Run every kernel variant once, so that no request waits for a compiler."""

from array import array

import numpy as np

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.memory import SCORED_ROWS_AT_ONCE
from fp8_server.engine.run.runner import Runner
from fp8_server.engine.run.step import Step
from fp8_server.engine.schedule.scheduler import StepLimits
from fp8_server.engine.schedule.sequence import Chunk, Sequence

EVERY_RULE = Sampling(repetition_penalty=1.1, logit_bias={0: 1.0}, temperature=0.5, top_k=2, top_p=0.5)


def warm_up(runner: Runner, limits: StepLimits, max_total_tokens: int) -> None:
    everything = np.full(-(-runner.decoder.config.vocab_size // 32), -1, np.int32)
    # The products' tiles change only as the rows double. The largest step comes last, to find a lack of memory now.
    for rows in (
        *(16 << doublings for doublings in range((limits.prefill_tokens // 16).bit_length())),
        limits.prefill_tokens + 1,
    ):
        length = min(rows - 1, limits.prefill_tokens, max_total_tokens)
        for sampling, scored in ((Sampling(), 0), (EVERY_RULE, min(length - 1, SCORED_ROWS_AT_ONCE))):
            chunks = [_chunk(length, sampling, scored)] if length > 0 else []
            if limits.sequences > 1 or not chunks:
                chunks.insert(0, _chunk(1, sampling, 0))
            step = Step(runner, chunks)
            step.launch_sampling({0: everything})
            list(step.read())


def _chunk(length: int, sampling: Sampling, scored: int) -> Chunk:
    sequence = Sequence(Request(0, [0] * length, 1, sampling, logprobs=1), length + 1)
    # No request holds a page yet, and these results are dropped.
    sequence.pages = array("i", range(-(-length // PAGE_SIZE)))
    return Chunk(sequence, 0, length, True, range(scored))
