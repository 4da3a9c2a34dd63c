"""Whatever is drafted, a request gets the tokens of plain decoding."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

import heads
from checkpoints import CHECKPOINTS, expected
from drafting import Seer, assert_same_replies, correct_drafts, replay_on_cpu, run, start_with
from exports import draft_of, random_model
from fp8_server.engine.messages import Reasoning, Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.warm_up import warm_up
from fp8_server.engine.workers.start import start_engine
from small_models import small_model

TEXT = expected("ct-dynamic-ignore")["input_ids"].tolist()
SLOW = pytest.mark.slow
WARM = Sampling(temperature=1.5, seed=3)
WORDS = LLMatcher.grammar_from_regex("([a-f]{3}[0-9]{2},){3}")
PENALIZED = replace(WARM, repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=0.3, share_penalty=2.0)
# Each has a prompt of its own, by which the drafter tells them apart. Most share their first page.
REQUESTS = [
    Request(0, TEXT[:40], 45, ignore_eos=True, logprobs=2),
    Request(1, TEXT[:41], 30, replace(PENALIZED, top_k=5, logit_bias={7: 9.0}), True, logprobs=1),
    Request(2, [9], 34, replace(WARM, top_p=0.8, min_p=0.01, raw_logprobs=True), True, logprobs=0),
    Request(3, TEXT[:43], 30, replace(WARM, grammar=WORDS), logprobs=1),
    Request(4, TEXT[:44], 30, replace(WARM, grammar=WORDS), reasoning=Reasoning((60,), (62, 63), True, budget=5)),
    Request(5, TEXT[:45], 30, replace(WARM, allowed_token_ids=(1, 2, 3), bad_words=((1, 2), (3, 3, 1)))),
    Request(6, TEXT[:33], 30, Sampling(logit_bias={258: 50.0}), min_tokens=6, prompt_logprobs=1),
    Request(7, TEXT[:47], 30, replace(WARM, allowed_token_ids=tuple(range(9))), stop_token_ids=(4,), min_tokens=3),
    Request(8, TEXT[:48], 2),
]
CRAMPED = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 23}


@pytest.fixture(scope="module")
def plainly(tmp_path_factory):
    @functools.cache
    def options_and_replies(name):
        folder = CHECKPOINTS / name
        if not folder.exists():
            folder = tmp_path_factory.mktemp(name) / "model"
            windowed = {"sliding_window": 9, "num_key_value_heads": 2}
            makers = {"window": functools.partial(random_model, "mistral", **windowed), "target": heads.target_model}
            draft_of(makers[name]() if name in makers else small_model(name), folder)
        # Without activation rounding, float32 is exact enough for different batches to pick the same tokens.
        options = EngineOptions(str(folder), device="cpu", dtype="float32", weight_only=True, max_total_tokens=128)
        options = replace(options, max_batch_size=6)
        return options, run(start_engine(options), REQUESTS)[0]

    return options_and_replies


def seer_of(replies, chance):
    seer = Seer()
    seer.texts = [[*request.prompt, *(token.id for token in replies[request.id])] for request in REQUESTS]
    seer.chance = chance
    return seer


@pytest.mark.parametrize(
    ("name", "chance", "drafts", "limits", "graphs"),
    [
        ("ct-dynamic-ignore", 1.0, 3, {}, False),
        ("ct-dynamic-ignore", 0.0, 2, {}, False),
        pytest.param("ct-dynamic-ignore", 0.7, 4, CRAMPED, True, marks=SLOW),
        ("families/qwen3_5_moe", 0.7, 3, CRAMPED, True),
        ("window", 0.8, 5, CRAMPED, False),
        pytest.param("families/glm_moe_dsa", 0.7, 4, CRAMPED, True, marks=SLOW),
        *(
            pytest.param(name, chance, drafts, limits, graphs, marks=SLOW)
            for name in ("ct-static-kv", "window", "families/qwen3_5_moe", "nemotron-3", "gemma4-sharing")
            for chance, drafts, graphs in ((0.0, 1, True), (0.6, 3, False), (0.9, 16, True), (1.0, 7, False))
            for limits in ({"prefix_caching": False}, CRAMPED)
        ),
    ],
)
def test_drafts_change_no_token_or_logprob(plainly, monkeypatch, name, chance, drafts, limits, graphs):
    options, wanted = plainly(name)
    engine = start_with(seer_of(wanted, chance), replace(options, speculate=drafts, fixed_drafts=True, **limits))
    if graphs:
        replay_on_cpu(engine, monkeypatch)

    replies, report = run(engine, REQUESTS)

    assert_same_replies(replies, wanted)
    assert report.drafts.accepted[0] / report.drafts.verified[0] == pytest.approx(chance, abs=0.2)
    assert bool(report.preemptions) == (limits is CRAMPED)


@SLOW
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "window", "families/qwen3_5_moe"])
@settings(max_examples=10)
@given(
    chance=st.sampled_from([0.7, 1.0, 0.0]),
    drafts=st.integers(1, 6),
    chunk=st.integers(16, 64),
    # For some of the requests, the step at which it arrives and after how many more its client leaves.
    visits=st.dictionaries(
        st.sampled_from(range(len(REQUESTS))), st.tuples(st.integers(0, 12), st.none() | st.integers(1, 12)), min_size=4
    ),
)
def test_requests_may_come_and_go_between_any_two_rounds(plainly, name, chance, drafts, chunk, visits):
    options, wanted = plainly(name)
    limits = CRAMPED | {"max_batch_prefill_tokens": chunk}
    engine = start_with(seer_of(wanted, chance), replace(options, speculate=drafts, fixed_drafts=True, **limits))
    replies, step = {index: [] for index in visits}, 0

    while engine.has_work or any(arrival >= step for arrival, _ in visits.values()):
        for index, (arrival, stay) in visits.items():
            if step == arrival:
                engine.add(REQUESTS[index])
            elif step - arrival == stay:
                engine.abort(index)
        report = engine.step()
        assert not report.failures
        for token in report.tokens:
            replies[token.request_id].append(token)
        step += 1

    ends = {index: len(replies[index]) if stay else None for index, (_, stay) in visits.items()}
    assert_same_replies(replies, {index: wanted[index][:end] for index, end in ends.items()})
    assert report.held_tokens == 0


@SLOW
@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("families/qwen3_5_moe", "ngram"),
        ("families/qwen3_5_moe", "mtp"),
        ("families/qwen3_5_moe", "window"),
        ("window", "window"),
        ("target", "eagle3"),
        ("target", "dflash-options"),
    ],
)
def test_no_drafters_own_state_changes_a_token_or_logprob(plainly, tmp_path, monkeypatch, name, drafter):
    """It shares the model's pages, and writes ahead of the model. Its drafts are mostly replaced with right ones."""
    options, wanted = plainly(name)
    if drafter in heads.CONFIGS:
        drafter = heads.write_drafter(drafter, tmp_path / "head")
    elif drafter == "window":
        drafter = plainly(drafter)[0].model_id
    engine = start_engine(replace(options, speculate=3, drafter=drafter, fixed_drafts=True, **CRAMPED))
    replay_on_cpu(engine, monkeypatch)
    correct_drafts(engine, wanted, 0.8)

    replies, report = run(engine, REQUESTS)

    assert_same_replies(replies, wanted)
    assert report.preemptions and report.drafts.accepted[2] > 0.3 * report.drafts.verified[2]


@pytest.mark.parametrize("name", ["ct-dynamic-ignore", pytest.param("families/qwen3_5_moe", marks=SLOW)])
def test_the_number_of_drafts_may_change_with_every_step(plainly, name):
    options, wanted = plainly(name)
    seer = seer_of(wanted, 0.8)
    engine = start_with(seer, replace(options, speculate=3))
    engine._runner.speculator.pacing.choose = lambda sequences, most: seer.random.choice([0, 0, 1, most])
    with torch.inference_mode():
        warm_up(engine._runner, replace(engine._scheduler._limits, prefill_tokens=15), 128)

    assert_same_replies(run(engine, REQUESTS)[0], wanted)


# A recurrent state is kept only if a step without drafts ends at position 64, as one does when none is ever right.
@pytest.mark.parametrize(("name", "chance"), [("ct-dynamic-ignore", 0.8), ("families/qwen3_5_moe", 0.0)])
def test_a_reply_is_found_as_a_later_prompts_prefix(plainly, name, chance):
    options, wanted = plainly(name)
    seer = seer_of(wanted, chance)
    engine = start_with(seer, replace(options, speculate=3, fixed_drafts=True))
    run(engine, [replace(REQUESTS[0], max_new_tokens=26 if chance == 0 else 33)])
    going_on = replace(REQUESTS[0], prompt=seer.texts[0][:70], max_new_tokens=15)

    replies, _ = run(engine, [going_on])

    assert_same_replies(replies, {0: wanted[0][30:]})
    assert replies[0][0].cached_tokens == 64


def test_a_request_that_overflows_among_its_drafts_harms_no_other_and_a_draft_that_would_harms_none(plainly):
    options, wanted = plainly("ct-dynamic-ignore")
    seer = Seer()
    seer.draft = lambda start, count: [torch.full_like(start.tokens, 200)] * count
    engine = start_with(seer, replace(options, speculate=3, fixed_drafts=True))
    with torch.inference_mode():
        engine._runner.decoder.embeddings[200] = torch.nan
    engine.add(REQUESTS[0])
    engine.add(Request(1, TEXT[:35], 9, Sampling(logit_bias={200: 99.0})))

    reports = [engine.step() for _ in range(50)]

    tokens = [token for report in reports for token in report.tokens]
    assert_same_replies({0: [token for token in tokens if token.request_id == 0]}, {0: wanted[0]})
    assert [failure.request_id for report in reports for failure in report.failures] == [1]


def test_lookup_takes_few_steps_for_a_text_that_repeats(plainly):
    options, _ = plainly("ct-dynamic-ignore")
    engine = start_engine(replace(options, speculate=4, fixed_drafts=True))
    request = Request(
        0, list(b"a quote, and "), 99, Sampling(grammar=LLMatcher.grammar_from_regex("(a quote, and ){7}"))
    )

    replies, report = run(engine, [request])

    assert bytes(token.id for token in replies[0][:-1]) == b"a quote, and " * 7
    assert sum(report.drafts.accepted) >= 68  # Four of every five.


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speculate": 17}, "between 0 and 16"), ({"drafter": "ngram"}, "Add --speculate")],
)
def test_flags_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        start_engine(EngineOptions(str(CHECKPOINTS / "ct-block"), **options))
