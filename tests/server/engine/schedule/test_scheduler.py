"""The scheduler and the cache manager, driven as the engine drives them, against a model of the cache's contents."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.messages import Request
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.page_tables import PageTables
from fp8_server.engine.schedule.scheduler import Scheduler
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.model.blocks.state import PageKind

LONGEST = 5 * PAGE_SIZE


class Simulation:
    def __init__(
        self, pages, sequences=8, prefill_tokens=1000, prefix_caching=True, context_tokens=10**6, windows=(None,)
    ):
        self.limits = StepLimits(sequences, prefill_tokens, context_tokens)
        self.units = {PageKind(window): self.fewest(PageKind(window), pages) for window in windows}
        self.scheduler = Scheduler(CacheManager(self.units, prefix_caching), self.limits)
        self.slots = {}  # (kind, page, offset) -> all the tokens that went into what was written there
        self.drawing = []
        self.scored = {}
        self.tokens_run = 0

    def fewest(self, kind, pages):
        bounds = PageTables.bounds(kind, self.limits)
        return min(pages, bounds.start) if bounds else pages

    def add(self, prompt, new_tokens, scores=False, longest=LONGEST):
        sequence = Sequence(Request(0, prompt, new_tokens, prompt_logprobs=0 if scores else None), longest)
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        sequence.ended = True
        self.scheduler.remove(sequence)

    def step(self):
        plan, sequences = self.scheduler.schedule()
        chunks = plan.chunks
        long = [chunk for chunk in chunks if chunk.length > 1]
        assert len(chunks) <= self.limits.sequences
        assert sum(chunk.length for chunk in long) <= self.limits.prefill_tokens
        assert sum(chunk.start + chunk.length for chunk in long) <= self.limits.context_tokens
        assert chunks or self.drawing or not self.busy, "work is waiting, but nothing runs"
        for writing in (True, False):
            for sequence, (start, length, places, _, scored, *_) in zip(sequences, chunks, strict=True):
                tokens = (*sequence.tokens, *([self.next_token(sequence)] if sequence.awaited_row is not None else []))
                for kind, pages in zip(self.units, places, strict=True):
                    oldest = max(start + 1 - kind.window, 0) if kind.window else 0
                    for position in range(start if writing else oldest, start + length):
                        place = kind, pages[position // PAGE_SIZE], position % PAGE_SIZE
                        if writing:
                            self.slots[place] = tokens[: position + 1]
                        assert self.slots[place] == tokens[: position + 1]
                if writing:
                    assert all(start <= position < start + length for position in scored)
                    self.scored.setdefault(sequence, []).extend(scored)
                    self.tokens_run += length
        for sequence in self.drawing:
            sequence.awaited_row = None
            sequence.tokens.append(self.next_token(sequence))
            if len(sequence.tokens) >= sequence.limit:
                self.end(sequence)
        self.drawing = [sequence for sequence, chunk in zip(sequences, chunks, strict=True) if chunk.draws]
        for sequence in self.drawing:
            sequence.awaited_row = 0
        for allocator in self.scheduler.cache.allocators:
            tables = [allocator._tables[sequence] for sequence in self.scheduler.running]
            held = {page for table in tables for page in table.pages[table.first_held :]}
            assert len(held) + allocator.pool.available == allocator.pool.count

    def next_token(self, sequence):
        return sum(sequence.tokens) % 3

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def drain(self):
        for _ in range(5000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("some sequence never ends")


arrivals = st.tuples(
    st.integers(0, 1),  # Prompts of one kind share their prefix.
    st.integers(1, LONGEST - 1),
    st.integers(1, 70),
    st.booleans(),
    st.integers(0, 12),  # Steps until the next arrival.
    st.none() | st.integers(0, 7),  # An earlier sequence to abort.
)


@settings(max_examples=200)
@given(
    st.lists(arrivals, max_size=8),
    st.integers(5, 12),
    st.integers(1, 6),
    st.sampled_from([7, 64, 999]),
    st.booleans(),
    st.sampled_from([(None,), (1,), (40,), (None, 33), (9, None, 64)]),
)
def test_no_page_leaks_or_is_shared_wrongly_and_every_sequence_ends(
    arrivals, pages, batch, prefill_tokens, caching, windows
):
    simulation = Simulation(pages, batch, prefill_tokens, caching, LONGEST + 2 * CONTEXT_MULTIPLE, windows)
    sequences, aborted = [], set()
    for kind, length, new_tokens, scores, steps, victim in arrivals:
        sequences.append(simulation.add([kind] * length, new_tokens, scores))
        for _ in range(steps):
            simulation.step()
        if victim is not None and victim < len(sequences):
            aborted.add(sequences[victim])
            simulation.end(sequences[victim])

    simulation.drain()

    assert simulation.scheduler.cache.held_tokens == 0
    for sequence in set(sequences) - aborted:
        assert len(sequence.tokens) == sequence.limit
        scores = sequence.request.prompt_logprobs is not None
        assert simulation.scored[sequence] == list(range(sequence.prompt_length - 1 if scores else 0))


def test_a_repeated_prompt_runs_only_its_last_page_and_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(pages=5)

    def tokens_run(token):
        before = simulation.tokens_run
        simulation.add([token] * (2 * PAGE_SIZE + 3), 1)
        simulation.drain()
        return simulation.tokens_run - before

    whole = 2 * PAGE_SIZE + 3
    assert [tokens_run(token) for token in (0, 1, 0, 2, 0, 1)] == [whole, whole, 3, whole, 3, whole]


def test_decoding_goes_on_beside_a_long_prompts_chunks():
    simulation = Simulation(pages=20, prefill_tokens=50)
    simulation.add([1, 2], 50)
    simulation.step()
    simulation.add([3] * 120, 1)

    assert [(chunk.length, chunk.draws) for chunk in simulation.scheduler.schedule().plan.chunks] == [
        (1, True),
        (50, False),
    ]


def test_a_windowed_layers_memory_stops_growing_and_its_prefix_is_still_found():
    simulation = Simulation(pages=1000, prefill_tokens=64, windows=(None, 50))
    whole, windowed = simulation.scheduler.cache.allocators
    prompt = list(range(20 * PAGE_SIZE + 3))
    simulation.add(prompt, 1, longest=10**6)
    simulation.drain()
    before = simulation.tokens_run

    simulation.add(prompt, 200, longest=10**6)
    for _ in range(150):
        simulation.step()

    assert simulation.tokens_run - before == 3 + 149
    assert whole.held_tokens >= len(prompt) + 149
    assert windowed.held_tokens <= 3 * PAGE_SIZE
