"""Made-up steps: to measure what the largest takes, and to run every kernel variant before a request waits for one."""

import logging
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.run.runner import Runner, running_on
from fp8_server.engine.run.sampling.rules import Masks
from fp8_server.engine.run.step import SCORED_ROWS_AT_ONCE, Step
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.packing import MIXED_ROWS, graph_rooms
from fp8_server.engine.schedule.plan import Chunk, StepPlan
from fp8_server.engine.schedule.scheduler import Scheduled
from fp8_server.engine.schedule.sequence import Sequence

logger = logging.getLogger(__name__)

EVERY_RULE = Sampling(
    repetition_penalty=1.1, logit_bias={0: 1.0}, temperature=0.5, top_k=2, top_p=0.5, raw_logprobs=True
)
# On top of what was measured: the allocator's fragmentation, and the graphs' own memory with kernels that load late.
FRAGMENTATION = 1.25
UNSEEN_BYTES = 750 * 10**6


def compile_ahead(runner: Runner, limits: StepLimits, context: int) -> None:
    """Run steps of several sizes at once. Each has kernels of its own, whose compiling seldom needs Python's lock."""
    assert not runner.has_graphs, "Graphs read their tables from one buffer, which threads cannot share."
    if runner.speculator or runner.decoder.execution.collectives or torch.get_num_threads() == 1:
        return  # A drafter has one set of buffers, and ranks must keep in step.

    def rehearse(spans: list[tuple[int, int]], sampling: Sampling | None) -> None:
        try:
            with running_on(runner.decoder.device):
                _run(runner, spans[: limits.sequences], sampling, limits, context)
        except Exception:  # The steps that follow meet a real fault again, and can say what would cure it.
            logger.debug("A step failed while kernels were compiled.", exc_info=True)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        threads.submit(rehearse, [(0, min(MIXED_ROWS[-1], limits.prefill_tokens, context))], None)
        for rows, sampling in ((1, Sampling()), (32, EVERY_RULE), (64, None), (256, None)):
            threads.submit(rehearse, [(0, 1)] * rows, sampling)


def measure_working_bytes(runner: Runner, limits: StepLimits, context: int, with_graphs: bool) -> int:
    """What steps need beside the weights and the cache. Every rank calls this, and one unit of each kind will do."""
    device = runner.decoder.device
    sizes: list[tuple[int, int, Sampling | None]] = [(limits.prefill_tokens, limits.context_tokens, EVERY_RULE)]
    if with_graphs:  # They have a pool of their own, as large as the largest needs.
        room = graph_rooms(limits)[-1]
        sizes.append((min(room.rows, limits.prefill_tokens), room.context_tokens, None))
    peaks = []
    for tokens, context_tokens, sampling in sizes:
        torch.cuda.reset_peak_memory_stats(device)
        try:
            _run(runner, _largest_spans(limits.sequences, tokens, context_tokens, context), sampling, limits, context)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{device} has no room beside the model for a step of {tokens} prompt tokens and {limits.sequences} "
                "sequences. Lower --max-batch-prefill-tokens or --max-batch-size."
            ) from error
        peaks.append(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device))
    if with_graphs and runner.speculator:  # So have the drafter's.
        torch.cuda.reset_peak_memory_stats(device)
        runner.speculator.rehearse()
        peaks.append(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device))
    return int(sum(peaks) * FRAGMENTATION) + UNSEEN_BYTES


def warm_up(runner: Runner, limits: StepLimits, context: int) -> None:
    # The products' tiles change only as the rows double.
    for doublings in range((limits.prefill_tokens // 16).bit_length() + 1):
        length = min((16 << doublings) - 1, limits.prefill_tokens, context)
        for sampling in (EVERY_RULE,) if doublings else (Sampling(), EVERY_RULE):
            _run(runner, [(0, 1), (0, length)][-limits.sequences :], sampling, limits, context)
    if not runner.has_graphs:  # Recording those would have run the kernels for every number of decoding rows.
        for doublings in range(limits.sequences.bit_length() + 1):
            _run(runner, [(0, 1)] * min(1 << doublings, limits.sequences), Sampling(), limits, context)


def _largest_spans(sequences: int, tokens: int, context_tokens: int, context: int) -> list[tuple[int, int]]:
    """Starts and lengths. Long contexts go with short chunks, which take the same memory in far less time."""
    spans = [(0, min(context, tokens - done)) for done in range(0, tokens, context)][:sequences]
    left = context_tokens - sum(length + CONTEXT_MULTIPLE for _, length in spans)
    spans += [(min(context, left - done) - 2, 2) for done in range(0, left - 2, context)]
    spans = spans[:sequences]
    return sorted([(0, 1)] * (sequences - len(spans)) + spans, key=lambda span: span[1] > 1)


def _run(
    runner: Runner, spans: Iterable[tuple[int, int]], sampling: Sampling | None, limits: StepLimits, context: int
) -> None:
    """No request holds any state yet, so all spans use the first unit of each kind, and the results are dropped."""
    sequences, chunks = [], []
    spare_rows = limits.decode_rows - limits.sequences
    for start, length in spans:
        drafts = min(limits.drafts, spare_rows, context - 1) if length == 1 else 0
        spare_rows -= drafts
        end = min(start + length + drafts + limits.lookahead, context)
        units = {index: state.units_for(end) for index, state in runner.caches.kinds.items()}
        places = tuple(array("i", [0]) * units.get(index, 0) for index in range(len(runner.caches.units)))
        scored = range(min(length - 1, SCORED_ROWS_AT_ONCE) if sampling is EVERY_RULE and not start else 0)
        request = Request(0, [0] * length, 1, sampling or Sampling(), logprobs=1 if sampling is EVERY_RULE else None)
        sequence = Sequence(request, end)
        sequence.limit, sequence.drafts = end, [0] * drafts
        sequences.append(sequence)
        chunks.append(Chunk(start, length, places, True, scored, sequence.tokens[:], drafts=drafts))
    plan = StepPlan(tuple(chunks))
    if sampling is None or runner.decoder.execution.shard.rank:
        runner.run(plan)
        return
    step = Step(runner, Scheduled(plan, sequences))
    words = -(-runner.decoder.architecture.vocab_size // 32)
    rows = len(step.draws.sequences)
    everything = Masks([*range(rows)], torch.full((rows, words), -1, dtype=torch.int32))
    step.launch_sampling(everything if sampling is EVERY_RULE else None)
    list(step.read())
