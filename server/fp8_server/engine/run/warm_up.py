"""Run every kernel variant once, so that no request waits for a compiler."""

from dataclasses import replace

import torch

from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.memory import SCORED_ROWS_AT_ONCE
from fp8_server.engine.run.runner import Runner
from fp8_server.engine.run.sampling.rules import Masks
from fp8_server.engine.run.step import Step
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.scheduler import Scheduler
from fp8_server.engine.schedule.sequence import Sequence

EVERY_RULE = Sampling(
    repetition_penalty=1.1, logit_bias={0: 1.0}, temperature=0.5, top_k=2, top_p=0.5, raw_logprobs=True
)


def warm_up(runner: Runner, limits: StepLimits, max_total_tokens: int) -> None:
    words = -(-runner.decoder.architecture.vocab_size // 32)
    everything = Masks([0], torch.full((1, words), -1, dtype=torch.int32))
    # No request holds a page yet, and these results are dropped. One more token leaves room for a decoding row.
    roomier = replace(limits, prefill_tokens=limits.prefill_tokens + 1)
    scheduler = Scheduler(CacheManager(runner.caches.units, prefix_caching=False), roomier)
    # The products' tiles change only as the rows double. The largest step comes last, to find a lack of memory now.
    doubling = (16 << doublings for doublings in range((limits.prefill_tokens // 16).bit_length()))
    for rows in (*doubling, limits.prefill_tokens + 1):
        length = min(rows - 1, limits.prefill_tokens, max_total_tokens)
        for sampling, scored in ((Sampling(), 0), (EVERY_RULE, min(length - 1, SCORED_ROWS_AT_ONCE))):
            sequences = [_sequence(length, sampling, scored), _sequence(1, sampling, 0)]
            for sequence in sequences:
                scheduler.add(sequence)
            step = Step(runner, scheduler.schedule())
            step.launch_sampling(everything if sampling is EVERY_RULE else None)
            list(step.read())
            for sequence in sequences:
                scheduler.remove(sequence)


def _sequence(length: int, sampling: Sampling, scored: int) -> Sequence:
    logprobs = 1 if sampling is EVERY_RULE else None
    sequence = Sequence(Request(0, [0] * length, 1, sampling, logprobs=logprobs), length + 1)
    sequence.unscored = range(scored)
    return sequence
