from hypothesis import given, settings
from hypothesis import strategies as st

from fp8_server.text.stops import DroppedStops, KeptStops
from fp8_server.text.tools import OpenedCall

TOKENS = st.lists(st.text("ab\n", max_size=3), min_size=1, max_size=12)
STOPS = st.lists(st.text("ab\n", min_size=1, max_size=4), min_size=1, max_size=3)


def run(stops, tokens):
    shown = ""
    for count, token in enumerate(tokens, 1):
        text, stopped = stops.push(token, None, last=count == len(tokens))
        shown += text
        if stopped:
            return shown, count
    return shown, None


def prefixes(tokens):
    return [("".join(tokens[:count]), count) for count in range(1, len(tokens) + 1)]


@settings(max_examples=300)
@given(STOPS, TOKENS)
def test_dropped_stops_show_exactly_the_text_before_the_first_match(stops, tokens):
    matches = (
        (text[:start], count)
        for text, count in prefixes(tokens)
        for start in range(len(text))
        if text.startswith(tuple(stops), start)
    )
    assert run(DroppedStops(stops), tokens) == next(matches, ("".join(tokens), None))


@settings(max_examples=300)
@given(STOPS, TOKENS)
def test_kept_stops_fire_when_the_text_ends_with_one_before_the_last_token(stops, tokens):
    matches = (
        (text, count)
        for text, count in prefixes(tokens)[:-1]
        if text.endswith(tuple(stops)) or text.removesuffix("\n").endswith(tuple(stops))
    )
    assert run(KeptStops(stops), tokens) == next(matches, ("".join(tokens), None))


def test_text_that_cannot_become_a_stop_is_not_held():
    assert DroppedStops(["END"]).push("EN EN", None, last=False) == ("EN ", None)


@given(st.lists(st.integers(0, 22)))
def test_arguments_come_out_whole_however_the_call_is_cut_into_tokens(cuts):
    text, parser = ' {"a": {"b": "} }"}}}', OpenedCall("f")
    edges = [0, *sorted(cuts), len(text)]
    calls = [call for i in range(len(edges) - 1) for call in parser.push(text[edges[i] : edges[i + 1]])]
    assert "".join(call.text for call in calls) == text[1:-1]
    assert [call.name for call in calls] == ["f"] + [None] * len(cuts)


def test_the_work_for_a_token_does_not_grow_with_the_stop_strings(monkeypatch):
    stops = DroppedStops(["-" * 1023 + letter for letter in "abcdefghijklmnop"])
    tried = []
    begins_a_stop = stops._begins_a_stop
    monkeypatch.setattr(stops, "_begins_a_stop", lambda text: tried.append(text) or begins_a_stop(text))
    assert run(stops, ["-"] * 2000 + ["p"]) == ("-" * 977, 2001)
    assert len(tried) <= 2 * 2000
