"""The scheduler and the cache manager, driven as the engine drives them, against a model of the cache's contents."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8.ops.attention.batch import CONTEXT_MULTIPLE, Span
from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.recurrent.state import CHUNK, Slots
from fp8_server.engine.messages import Request
from fp8_server.engine.schedule.cache import CacheManager
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.page_tables import PageTables
from fp8_server.engine.schedule.scheduler import SMOOTH_ROWS, Scheduler
from fp8_server.engine.schedule.sequence import Sequence
from fp8_server.model.blocks.state import PageKind, SlotKind

LONGEST = 5 * PAGE_SIZE


class Simulation:
    def __init__(
        self,
        pages,
        sequences=8,
        prefill_tokens=1000,
        prefix_caching=True,
        context_tokens=10**6,
        windows=(None,),
        slots=0,
    ):
        self.limits = StepLimits(sequences, prefill_tokens, context_tokens)
        self.units = {PageKind(window): self.fewest(PageKind(window), pages) for window in windows}
        self.units |= {SlotKind(): slots} if slots else {}
        self.states = {}  # slot -> all the tokens that went into it
        self.scheduler = Scheduler(CacheManager(self.units, prefix_caching), self.limits)
        self.slots = {}  # (kind, page, offset) -> all the tokens that went into what was written there
        self.drawing = []
        self.scored = {}
        self.tokens_run = 0

    def fewest(self, kind, pages):
        bounds = PageTables.bounds(kind, self.limits)
        return min(pages, bounds.start) if bounds else pages

    def add(self, prompt, new_tokens, scores=False, longest=LONGEST, **fields):
        sequence = Sequence(Request(0, prompt, new_tokens, prompt_logprobs=0 if scores else None, **fields), longest)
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
        if SlotKind() in self.units:
            self.run_recurrent(sequences, chunks)
        for writing in (True, False):
            for sequence, (start, length, places, _, scored, *_) in zip(sequences, chunks, strict=True):
                tokens = self.all_tokens(sequence)
                for kind, pages in zip(self.units, places, strict=True):
                    if kind == SlotKind():
                        continue
                    oldest = max(start + 1 - kind.window, 0) if kind.window else 0
                    for position in range(start if writing else oldest, start + length):
                        place = kind, pages[position // PAGE_SIZE], position % PAGE_SIZE
                        if writing:
                            self.slots[place] = tokens[: position + 1]
                        assert self.slots[place] == tokens[: position + 1]
                if writing:
                    assert all(start <= position < start + length for position in scored)
                    self.scored.setdefault(id(sequence.scoring), []).extend(scored)
                    self.tokens_run += length
        for sequence in self.drawing:
            sequence.awaited_row = None
            sequence.tokens.append(self.next_token(sequence))
            if len(sequence.tokens) >= sequence.limit:
                self.end(sequence)
        self.drawing = [sequence for sequence, chunk in zip(sequences, chunks, strict=True) if chunk.draws]
        for sequence in self.drawing:
            sequence.awaited_row = 0
        for allocator in self.scheduler.cache.allocators[: len(self.units) - (SlotKind() in self.units)]:
            tables = [allocator._tables[sequence] for sequence in self.scheduler.running]
            held = {page for table in tables for page in table.pages[table.first_held :]}
            assert len(held) + allocator.pool.available == allocator.pool.count

    def run_recurrent(self, sequences, chunks):
        """A step's spans run at the same time, so none may write a slot that another reads or writes."""
        read, written = {}, {}
        for sequence, chunk in zip(sequences, chunks, strict=True):
            slots, tokens = Slots.of(Span(chunk.start, chunk.length, chunk.places[-1])), self.all_tokens(sequence)
            assert chunk.start == 0 or self.states[slots.source] == tokens[: chunk.start]
            read.setdefault(slots.source, set()).add(sequence)
            end = chunk.start + chunk.length
            assert all(chunk.start < position < end and position % CHUNK == 0 for position, _ in slots.snapshots)
            for position, slot in (*slots.snapshots, (end, slots.target)):
                assert slot not in written
                written[slot] = sequence, tokens[:position]
        for slot, (sequence, tokens) in written.items():
            assert read.get(slot, set()) <= {sequence}
            self.states[slot] = tokens

    def all_tokens(self, sequence):
        return (*sequence.tokens, *([self.next_token(sequence)] if sequence.awaited_row is not None else []))

    def tokens_run_for(self, *prompts, new_tokens=1):
        before = self.tokens_run
        sequences = [self.add(prompt, new_tokens, longest=10**6) for prompt in prompts]
        self.drain()
        return self.tokens_run - before, list(sequences[-1].tokens)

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
    st.sampled_from([0, 0, -1]),  # Its priority.
    st.sampled_from([1, 1, 3]),  # Its choices.
)


@settings(max_examples=300)
@given(
    st.lists(arrivals, max_size=8),
    st.integers(5, 12),
    st.integers(1, 6),
    st.sampled_from([7, 64, 999]),
    st.booleans(),
    st.sampled_from([(None,), (1,), (40,), (None, 33), (9, None, 64)]),
    st.sampled_from([0, 0, 1, 2, 3, 9]),
)
def test_no_page_leaks_or_is_shared_wrongly_and_every_sequence_ends(
    arrivals, pages, batch, prefill_tokens, caching, windows, slots
):
    simulation = Simulation(pages, batch, prefill_tokens, caching, LONGEST + 2 * CONTEXT_MULTIPLE, windows, slots)
    sequences, aborted = [], set()
    for kind, length, new_tokens, scores, steps, victim, priority, choices in arrivals:
        sequences += [simulation.add([kind] * length, new_tokens, scores, priority=priority) for _ in range(choices)]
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
        assert sorted(simulation.scored[id(sequence.scoring)]) == list(
            range(sequence.prompt_length - 1 if scores else 0)
        )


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


def test_with_recurrent_state_a_later_turn_runs_little_more_than_its_new_tokens():
    simulation = Simulation(pages=500, prefill_tokens=700, slots=20)
    first = list(range(1000))
    _, with_reply = simulation.tokens_run_for(first, new_tokens=200)

    keeping_the_reply, _ = simulation.tokens_run_for(with_reply + [7] * 50)
    dropping_the_reply, _ = simulation.tokens_run_for(first[:-5] + [8] * 50)

    assert keeping_the_reply <= 50 + CHUNK
    assert dropping_the_reply <= 50 + CHUNK + 16


def test_with_recurrent_state_requests_that_arrive_together_run_their_preamble_at_most_twice():
    simulation = Simulation(pages=2000, prefill_tokens=1500, slots=40)
    preamble = list(range(1000))

    together, _ = simulation.tokens_run_for(*(preamble + [n] * 200 for n in range(8)))
    later, _ = simulation.tokens_run_for(preamble + [9] * 200)

    assert together <= 2 * 1000 + 8 * (200 + CHUNK)
    assert later <= 200 + CHUNK


def test_prefixes_are_shared_only_under_the_same_salt():
    def digests(salt):
        return Sequence(Request(0, [1] * 70, 1, cache_salt=salt), LONGEST).digests(2)

    assert digests("a") == digests("a")
    assert len({digest for salt in (None, "None", "", "a") for digest in digests(salt)}) == 8


def test_short_prompts_pass_a_long_one_which_keeps_half_of_every_step():
    simulation = Simulation(pages=400, prefill_tokens=256, prefix_caching=False)
    long, also_long = (simulation.add([n] * 2560, 1, longest=10**6) for n in range(2))
    simulation.step()
    short = simulation.add([2] * 20, 1)
    simulation.step()
    assert short.cached == 20

    for step in range(18):
        for number in range(4):
            simulation.add([step, number] * 20, 1)
        if not long.ended and long.cached < 2560:
            assert not also_long.cached
            assert long.cached >= 128 * step
        simulation.step()
    assert long.ended


def test_a_conversations_next_turn_counts_as_short():
    simulation = Simulation(pages=400, prefill_tokens=256)
    simulation.tokens_run_for([1] * 1500)
    simulation.add([0] * 2560, 1, longest=10**6)
    turn = simulation.add([1] * 1500 + [2] * 30, 1, longest=10**6)

    simulation.step()

    assert turn.cached == 1530


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("scores", [True, False])
@pytest.mark.parametrize("slots", [0, 20])
def test_choices_share_one_run_of_their_prompt(prefix_caching, scores, slots):
    simulation = Simulation(pages=400, prefill_tokens=256, prefix_caching=prefix_caching, slots=slots)
    for _ in range(8):
        simulation.add([1] * 1000, 1, scores, longest=10**6)

    simulation.drain()

    assert simulation.tokens_run <= 1000 + 7 * (CHUNK + 16)
    assert (simulation.tokens_run_for([1] * 1000)[0] < 1000) == prefix_caching


def test_a_lower_priority_number_runs_first_and_is_preempted_last():
    simulation = Simulation(pages=3, sequences=2, prefix_caching=False)
    first, second = (simulation.add([n] * 20, 40) for n in range(2))
    simulation.step()
    late, urgent = simulation.add([2] * 20, 40), simulation.add([3] * 20, 40, priority=-1)
    simulation.end(second)

    while not urgent.ended:
        simulation.step()

    assert simulation.scheduler.preemptions
    assert not first.ended
    assert len(late.tokens) == 20


def test_steps_stay_small_while_others_decode_unless_prompts_pile_up():
    def rows_beside_a_decoder(*lengths):
        simulation = Simulation(pages=1000, prefill_tokens=8192, sequences=200)
        simulation.add([0, 0], 50)
        simulation.step()
        for number, length in enumerate(lengths):
            simulation.add([number + 1] * length, 1, longest=10**6)
        return sum(chunk.length for chunk in simulation.scheduler.schedule().plan.chunks)

    assert rows_beside_a_decoder(6000) == SMOOTH_ROWS
    assert rows_beside_a_decoder(6000, 6000) == 1 + 8192
    assert rows_beside_a_decoder(*[100] * 80) == SMOOTH_ROWS
    assert rows_beside_a_decoder(*[100] * 90) == 1 + 8192


def test_the_rest_of_a_pile_runs_at_once_and_then_steps_are_small_again():
    simulation = Simulation(pages=1000, prefill_tokens=8192)
    simulation.add([0, 0], 50)
    simulation.step()

    def prompt_rows_after_adding(*lengths):
        for length in lengths:
            simulation.add([length] * length, 1, longest=10**6)
        return sum(chunk.length for chunk in simulation.scheduler.schedule().plan.chunks if chunk.length > 1)

    assert prompt_rows_after_adding(6000, 7000) == 8192
    assert prompt_rows_after_adding() == 6000 + 7000 - 8192
    assert prompt_rows_after_adding(5000) < SMOOTH_ROWS
