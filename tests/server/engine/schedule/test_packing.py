"""Laying a step out as a graph's rows, and sending its plan to other ranks."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from fp8_server.engine.schedule.packing import graph_sizes, pack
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


@given(plans(), st.sampled_from([[], graph_sizes(9), graph_sizes(100)]))
def test_every_token_gets_one_row_and_the_wanted_rows_are_the_right_tokens(plan, sizes):
    packing = pack(plan, sizes)

    rows = {}
    for first, chunk in zip(packing.first_rows, packing.chunks, strict=True):
        assert (first < packing.decode_rows) == (chunk.length == 1)
        assert chunk.tokens[0] == 1000 * chunk.places[0][0] + chunk.start
        rows |= dict(enumerate(chunk.tokens, first))
    assert sorted(rows.values()) == sorted(token for chunk in plan.chunks for token in chunk.tokens)
    assert [rows[row] for row in packing.drawing] == [chunk.tokens[-1] for chunk in plan.chunks if chunk.draws]
    scored = [chunk.tokens[position - chunk.start] for chunk in plan.chunks for position in chunk.scored]
    assert [rows[row] for row in packing.scoring] == scored
    if packing.replayed:
        assert packing.decode_rows == min(size for size in sizes if size >= len(rows))


def test_a_few_prompt_tokens_join_a_graph_unless_they_are_scored_or_too_many():
    def replayed(start, length, scored=range(0)):
        return pack(StepPlan((Chunk(7, 1, ()), Chunk(start, length, (), True, scored))), graph_sizes(64)).replayed

    assert replayed(0, 63)
    assert not replayed(0, 64)
    assert not replayed(0, 63, range(5))
    assert not replayed(100_000, 63)


@given(plans())
def test_other_ranks_get_the_plan_without_its_tokens(plan):
    received = StepPlan.from_numbers(plan.to_numbers())

    assert received.chunks == tuple(chunk._replace(tokens=None) for chunk in plan.chunks)
