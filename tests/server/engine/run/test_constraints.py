import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import CHECKPOINTS
from fp8_server.engine.messages import FinishReason, Reasoning, Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.reasoning import Phase, ReasoningTracker
from fp8_server.engine.workers.start import start_engine

EOS = 258
THINK = Reasoning(tuple(b"<t"), tuple(b"/>"))


@pytest.fixture(scope="module")
def engine():
    return start_engine(EngineOptions(str(CHECKPOINTS / "base-bf16")))


def generate(engine, likes, length=8, prompt=b"Hi", sampling=None, **fields):
    """The model takes the first of `likes` that it may, where $ is EOS. Beside it runs a request without rules."""
    bias = {EOS if byte == ord("$") else byte: 1e4 - 100 * place for place, byte in enumerate(likes.encode())}
    engine.add(Request(1, [1], length, ignore_eos=True))
    engine.add(Request(0, list(prompt), length, replace(sampling or Sampling(), logit_bias=bias), **fields))
    tokens = []
    failures = []
    while engine.has_work:
        report = engine.step()
        tokens += report.tokens
        failures += report.failures
    assert sum(token.request_id == 1 for token in tokens) == length
    return [token for token in tokens if token.request_id == 0], failures


def reply(*arguments, **fields):
    tokens, failures = generate(*arguments, **fields)
    assert failures == []
    return "".join("$" if token.id == EOS else chr(token.id) for token in tokens)


def test_a_stop_token_is_told_from_eos_and_neither_comes_before_min_tokens(engine):
    stop = (ord("s"),)
    tokens, _ = generate(engine, "s$a", min_tokens=2, stop_token_ids=stop, ignore_eos=True)

    assert [token.finish_reason for token in tokens] == [None, None, FinishReason.STOP_TOKEN]
    assert reply(engine, "$sa", min_tokens=3, stop_token_ids=stop) == "aaa$"


def test_min_tokens_prolongs_a_grammar_as_far_as_it_goes(engine):
    assert reply(engine, "$a", sampling=Sampling(grammar="start: /a+/"), min_tokens=3) == "aaa$"
    assert reply(engine, "$a", sampling=Sampling(grammar="start: /aa?/"), min_tokens=5) == "aa$"


def test_only_allowed_tokens_come_and_no_bad_word(engine):
    words = (tuple(b"x"), tuple(b"aaa"), tuple(b"ba"), tuple(b"bb"), tuple(b"ia"))  # The prompt ends in "i".

    assert reply(engine, "xyabc", sampling=Sampling(allowed_token_ids=tuple(b"xabc"), bad_words=words)) == "aabcaabc"
    assert reply(engine, "xa", 2, sampling=Sampling(bad_words=words[:1])) == "aa"


def test_rules_that_leave_no_token_fail_their_request_and_say_so(engine):
    tokens, (failure,) = generate(engine, "", sampling=Sampling(grammar='start: "ab"', allowed_token_ids=tuple(b"a")))

    assert (len(tokens), failure.request_id) == (1, 0)
    assert "allowed_token_ids" in failure.message


@pytest.mark.parametrize(
    ("likes", "grammar", "reasoning", "wanted"),
    [
        ("r", None, replace(THINK, opened=True, budget=3), "rrr/>rrr"),
        ("r", None, replace(THINK, opened=True, budget=0), "/>rrrrrr"),
        ("/", None, replace(THINK, opened=True, budget=2), "//>/////"),  # A marker that was begun is continued.
        ("r", None, replace(THINK, budget=1), "rrrrrrrr"),  # It never opened.
        ("$r", '"ok"', replace(THINK, opened=True, budget=2), "rr/>ok$"),
        ("r<", '"ok"', replace(THINK, budget=1), "<tr/>ok$"),
        ("o<", '"ok"', THINK, "ok$"),
        ("<ct", '"<c"', THINK, "<c$"),  # The answer begins as the marker does.
        ("t<", '"<c"', replace(THINK, budget=0), "<t/><c$"),
        ("r", '"ok"', replace(THINK, opened=True), "rrrrrrrr"),
        ("r", '"ok"', Reasoning((), tuple(b"rr"), opened=True), "rrok$"),
    ],
)
def test_a_grammar_binds_what_follows_the_reasoning_and_a_budget_closes_it(engine, likes, grammar, reasoning, wanted):
    sampling = Sampling(grammar=grammar and f"start: {grammar}")

    assert reply(engine, likes, sampling=sampling, reasoning=reasoning) == wanted


@given(st.text("ab", min_size=1, max_size=4), st.text("ab", max_size=12))
def test_reasoning_ends_where_its_marker_first_occurs(marker, text):
    tracker = ReasoningTracker(Reasoning((), tuple(marker.encode()), opened=True))

    for byte in (text + marker).encode()[: re.search(marker, text + marker).end()]:
        assert tracker.phase is Phase.INSIDE
        tracker.advance(byte)

    assert tracker.phase is Phase.CLOSED


def test_the_first_token_says_how_much_of_the_prompt_was_cached(engine):
    counts = [[token.cached_tokens for token in generate(engine, "a", 2, b"z" * 70)[0]] for _ in range(2)]

    assert counts == [[0, 0], [64, 0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stop_token_ids": (260,)}, "no token 260"),
        ({"sampling": Sampling(allowed_token_ids=())}, "allowed_token_ids has no tokens"),
        ({"sampling": Sampling(allowed_token_ids=(-1,))}, "no token -1"),
        ({"sampling": Sampling(bad_words=((1,), ()))}, "bad word has no tokens"),
        ({"reasoning": Reasoning((), (1,))}, "opens reasoning has no tokens"),
        ({"reasoning": Reasoning((1,), (999,))}, "no token 999"),
    ],
)
def test_a_bad_list_of_tokens_is_refused(engine, fields, message):
    with pytest.raises(ValueError, match=message):
        engine.add(Request(0, [1], 1, **fields))
    assert not engine.has_work
