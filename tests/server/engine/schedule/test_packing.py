"""Laying a step out as a graph's rows, and sending its plan to other ranks."""

from array import array

from hypothesis import assume, given
from hypothesis import strategies as st

from fp8.matmul.backends.base import FEW_ROWS
from fp8.matmul.backends.invariant import TRIED_ROWS
from fp8.ops.attention.batch import Span, attention_tables
from fp8.ops.attention.parts import Readers
from fp8.ops.recurrent.state import recurrent_tables
from fp8_server.engine.schedule.cuts import Cuts
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.schedule.packing import graph_rooms, pack
from fp8_server.engine.schedule.plan import Chunk, StepPlan


@st.composite
def plans(draw):
    """Each token is 1000 * its sequence + its position, and a sequence's places are its number."""
    shapes = st.tuples(st.integers(0, 500), st.sampled_from([1, 1, 2, 9, 70]), st.booleans(), st.integers(0, 7))
    chunks = []
    for number, (start, length, draws, luck) in enumerate(draw(st.lists(shapes, min_size=1, max_size=9))):
        tokens = array("i", range(1000 * number + start, 1000 * number + start + length))
        scored = range(start, start + length - 1 if luck == 0 else start)
        chunks.append(Chunk(start, length, (array("i", [number]), array("i")), draws, scored, tokens))
    return StepPlan(tuple(sorted(chunks, key=lambda chunk: chunk.length > 1)))


INVARIANT = StepLimits(256, 8192, 10**6, cuts=Cuts())
LIMITS = st.sampled_from([StepLimits(9, 99, 10**6), StepLimits(100, 8192, 10**6), INVARIANT])


def packed(plan, limits, with_graphs=True):
    return pack(plan, graph_rooms(limits) if with_graphs else [], limits)


@given(plans(), LIMITS, st.booleans())
def test_every_token_gets_one_row_and_the_wanted_rows_are_the_right_tokens(plan, limits, with_graphs):
    packing = packed(plan, limits, with_graphs)

    rows = {}
    for first, chunk in zip(packing.first_rows, plan.chunks, strict=True):
        assert chunk.length > 1 or first < packing.room.decode_rows
        assert chunk.length == 1 or packing.room.rows > packing.room.decode_rows
        rows |= dict(enumerate(chunk.tokens, first))
    assert max(rows) < packing.room.rows
    assert sorted(rows.values()) == sorted(token for chunk in plan.chunks for token in chunk.tokens)
    assert [rows[row] for row in packing.drawing] == [chunk.tokens[-1] for chunk in plan.chunks if chunk.draws]
    scored = [chunk.tokens[position - chunk.start] for chunk in plan.chunks for position in chunk.scored]
    assert [rows[row] for row in packing.scoring] == scored


@given(plans(), LIMITS, st.sampled_from([None, 40]))
def test_a_replayed_steps_tables_have_the_shapes_that_its_graph_was_recorded_with(plan, limits, window):
    packing = packed(plan, limits)
    assume(packing.replayed)

    def shapes(chunks):
        paged = [Span(chunk.start, chunk.length, array("i", [0] * 20)) for chunk in chunks]
        slotted = [Span(chunk.start, chunk.length, array("i", [0, 1])) for chunk in chunks]
        tables = attention_tables(paged, packing.room, Readers(4, 9), window) | recurrent_tables(slotted, packing.room)
        return {name: table.shape for name, table in tables.items() if name != "pages"}

    assert shapes(plan.chunks) == shapes([])


def test_a_step_takes_the_smallest_graph_that_holds_its_rows_contexts_and_results():
    def graph_rows(start, length, scored=range(0)):
        plan = StepPlan((Chunk(7, 1, (), True), Chunk(start, length, (), True, scored)))
        packing = packed(plan, StepLimits(64, 8192, 10**6))
        return packing.room.rows if packing.replayed else None

    assert graph_rows(9, 1) == 2
    assert graph_rows(0, 63) == 64
    assert graph_rows(0, 64) == 128
    assert graph_rows(0, 2047) == 2048
    assert graph_rows(0, 2048) is None
    assert graph_rows(0, 100, range(99)) is None
    assert graph_rows(100_000, 63) is None


@given(st.integers(1, 255), st.sampled_from([1, 2]) | st.integers(1, 8192))
def test_with_batch_invariance_a_step_has_rows_that_products_need_not_pad(decoding, length):
    plan = StepPlan((Chunk(7, 1, (), True),) * decoding + (Chunk(0, length, (), True),))

    rows = packed(plan, INVARIANT).room.rows

    assert rows <= FEW_ROWS or rows in TRIED_ROWS


@given(plans())
def test_other_ranks_get_the_plan_without_its_tokens(plan):
    received = StepPlan.from_numbers(plan.to_numbers())

    assert received.chunks == tuple(chunk._replace(tokens=None) for chunk in plan.chunks)
