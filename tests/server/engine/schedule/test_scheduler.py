"""The scheduler and the page pool, driven as the engine drives them, against a model of the cache's contents."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fp8.ops.attention.batch import CONTEXT_MULTIPLE
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8_server.engine.messages import Request
from fp8_server.engine.schedule.pages import PagePool
from fp8_server.engine.schedule.scheduler import Scheduler, StepLimits
from fp8_server.engine.schedule.sequence import Sequence

LONGEST = 5 * PAGE_SIZE


class Simulation:
    def __init__(self, pages, sequences=8, prefill_tokens=1000, prefix_caching=True, context_tokens=10**6):
        self.limits = StepLimits(sequences, prefill_tokens, context_tokens)
        self.scheduler = Scheduler(PagePool(pages), self.limits, prefix_caching)
        self.slots = {}  # (page, offset) -> all the tokens that went into what was written there
        self.drawing = []
        self.scored = {}
        self.tokens_run = 0

    def add(self, prompt, new_tokens, scores=False):
        sequence = Sequence(Request(0, prompt, new_tokens, prompt_logprobs=0 if scores else None), LONGEST)
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        sequence.ended = True
        self.scheduler.remove(sequence)

    def step(self):
        chunks = self.scheduler.schedule()
        long = [chunk for chunk in chunks if chunk.length > 1]
        assert len(chunks) <= self.limits.sequences
        assert sum(chunk.length for chunk in long) <= self.limits.prefill_tokens
        assert sum(chunk.start + chunk.length for chunk in long) <= self.limits.context_tokens
        assert chunks or self.drawing or not self.busy, "work is waiting, but nothing runs"
        for writing in (True, False):
            for sequence, start, length, _, scored in chunks:
                tokens = (*sequence.tokens, *([self.next_token(sequence)] if sequence.awaited_row is not None else []))
                for position in range(start if writing else 0, start + length):
                    place = sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE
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
        self.drawing = [chunk.sequence for chunk in chunks if chunk.draws]
        for sequence in self.drawing:
            sequence.awaited_row = 0
        held = {page for sequence in self.scheduler.running for page in sequence.pages}
        assert len(held) + self.scheduler.pool.available == self.scheduler.pool.count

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


@settings(max_examples=80)
@given(
    st.lists(arrivals, max_size=8), st.integers(5, 12), st.integers(1, 6), st.sampled_from([7, 64, 999]), st.booleans()
)
def test_no_page_leaks_or_is_shared_wrongly_and_every_sequence_ends(arrivals, pages, batch, prefill_tokens, caching):
    simulation = Simulation(pages, batch, prefill_tokens, caching, context_tokens=LONGEST + 2 * CONTEXT_MULTIPLE)
    sequences, aborted = [], set()
    for kind, length, new_tokens, scores, steps, victim in arrivals:
        sequences.append(simulation.add([kind] * length, new_tokens, scores))
        for _ in range(steps):
            simulation.step()
        if victim is not None and victim < len(sequences):
            aborted.add(sequences[victim])
            simulation.end(sequences[victim])

    simulation.drain()

    assert simulation.scheduler.pool.available == pages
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

    assert [(chunk.length, chunk.draws) for chunk in simulation.scheduler.schedule()] == [(1, True), (50, False)]
