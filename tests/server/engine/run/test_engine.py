import gc
import json
import logging
import shutil
import warnings
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from llguidance import LLMatcher

from checkpoints import CHECKPOINTS, EXPERT_NAMES, FAMILY_NAMES, expected
from fp8_server import LLM
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.warm_up import EVERY_RULE, compile_ahead, measure_working_bytes, warm_up
from fp8_server.engine.schedule.limits import StepLimits
from fp8_server.engine.workers.start import start_engine
from numerics import ON_GPU

MODEL = CHECKPOINTS / "ct-dynamic-ignore"
TEXT = expected("ct-dynamic-ignore")["input_ids"].tolist()
# Without activation rounding, float32 on a CPU is exact enough for different batches to pick the same tokens.
EXACT = EngineOptions(str(MODEL), device="cpu", dtype="float32", weight_only=True)
ANYWHERE = EngineOptions(str(MODEL), kv_cache_dtype="fp8_e4m3fn")


def run(engine, requests):
    tokens, failures, reports = {request.id: [] for request in requests}, {}, []
    for request in requests:
        engine.add(request)
    while engine.has_work:
        reports.append(engine.step())
        failures |= dict(reports[-1].failures)
        for token in reports[-1].tokens:
            tokens[token.request_id].append(token)
    assert reports[-1].held_tokens == 0
    return tokens, failures, reports


def ids(tokens):
    return {request_id: [token.id for token in output] for request_id, output in tokens.items()}


@pytest.fixture(scope="module")
def engine():
    return start_engine(ANYWHERE)


def test_greedy_tokens_are_the_argmax_of_the_logits():
    with LLM(MODEL, device="cpu", dtype="float32", weight_only=True) as llm:
        first, second = llm.generate([bytes(TEXT[:40]).decode(), TEXT[:3]], max_new_tokens=30)

        assert llm.logits(TEXT[:40] + first.token_ids)[39:-1].argmax(1).tolist() == first.token_ids
        assert llm.logits(TEXT[:3] + second.token_ids)[2:-1].argmax(1).tolist() == second.token_ids
    assert (first.text, first.finish_reason) == (bytes(first.token_ids).decode(), "length")
    with pytest.raises(ValueError, match="closed"):
        llm.generate("x")


def test_preemption_chunking_and_neighbours_change_no_token():
    sampled = Sampling(temperature=0.9, top_p=0.9, repetition_penalty=1.3, seed=7)
    requests = [
        Request(n, TEXT[n : 20 + 4 * n], 60, sampled if n % 2 else Sampling(), ignore_eos=True) for n in range(5)
    ]
    roomy = start_engine(replace(EXACT, prefix_caching=False))
    alone = {request.id: ids(run(roomy, [request])[0])[request.id] for request in requests}

    tokens, _, reports = run(
        start_engine(replace(EXACT, max_batch_total_tokens=160, max_batch_prefill_tokens=17)), requests
    )

    assert ids(tokens) == alone
    queue = [report.waiting for report in reports]
    assert any(after > before for before, after in pairwise(queue)), "nothing was preempted"
    assert reports[0].preemptions == 0 < reports[-1].preemptions


def test_the_same_prompt_gives_the_same_output_first_and_hundredth():
    engine = start_engine(replace(ANYWHERE, prefix_caching=False))
    request = Request(0, TEXT, 8, logprobs=0)
    first = run(engine, [request])[0]
    run(engine, [Request(n, [n + 100] * 5, 2) for n in range(98)])

    assert run(engine, [request])[0] == first


def test_prompt_logprobs_are_whole_on_a_cached_prefix_and_across_chunks():
    engine = start_engine(replace(EXACT, max_batch_prefill_tokens=21))
    logprobs = engine.logits(TEXT).log_softmax(1)

    first = run(engine, [Request(0, TEXT, 2, logprobs=1, prompt_logprobs=2)])[0][0][0]

    wanted = logprobs[range(63), TEXT[1:]].tolist()
    assert [entry.chosen for entry in first.prompt_logprobs] == pytest.approx(wanted, abs=1e-4)
    assert [entry.top[0][0] for entry in first.prompt_logprobs] == logprobs[:-1].argmax(1).tolist()
    assert first.logprobs.top == [(first.id, first.logprobs.chosen)]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_choices_that_share_a_prompt_get_its_logprobs_even_if_the_first_is_aborted(prefix_caching):
    engine = start_engine(replace(EXACT, max_batch_prefill_tokens=24, prefix_caching=prefix_caching))
    wanted = engine.logits(TEXT).log_softmax(1)[range(len(TEXT) - 1), TEXT[1:]].tolist()
    requests = [Request(n, TEXT, 1, prompt_logprobs=0) for n in range(3)]
    for request in requests:
        engine.add(request)
    engine.step()
    engine.step()
    engine.abort(0)

    tokens = []
    while engine.has_work:
        tokens += engine.step().tokens

    assert sorted(token.request_id for token in tokens) == [1, 2]
    for token in tokens:
        assert [entry.chosen for entry in token.prompt_logprobs] == pytest.approx(wanted, abs=1e-4)


def test_the_rotary_table_follows_the_context_that_is_served(tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 10**7}))

    engine = start_engine(replace(EXACT, model_id=str(folder), max_batch_total_tokens=256))

    assert len(engine._runner.decoder._for_all_rows[0].module._rotary.table) == 256


@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "families/qwen3_5_moe"])
@pytest.mark.parametrize("sequences", [1, 3])
def test_warming_up_changes_no_later_reply(name, sequences):
    engine = start_engine(replace(EXACT, model_id=str(CHECKPOINTS / name), max_batch_size=sequences))
    before = engine.logits(TEXT[:9])

    with torch.inference_mode():
        warm_up(engine._runner, StepLimits(sequences, 20, 1000), 100)

    assert torch.equal(engine.logits(TEXT[:9]), before)


@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "families/qwen3_5_moe", "families/glm_moe_dsa"])
def test_steps_on_several_threads_all_succeed_and_change_no_later_reply(name, device, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "fp8_server.engine.run.warm_up")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    options = replace(ANYWHERE, model_id=str(CHECKPOINTS / name), device=device.type, max_batch_size=40)
    engine = start_engine(replace(options, enforce_eager=True))
    before, plans, launch = engine.logits(TEXT[:9]), [], engine._runner.run
    monkeypatch.setattr(engine._runner, "run", lambda plan: plans.append(len(plan.chunks)) or launch(plan))

    compile_ahead(engine._runner, StepLimits(40, 70, 1000), 100)

    assert sorted(plans) == [1, 1, 32, 40, 40] and "failed" not in caplog.text
    assert torch.equal(engine.logits(TEXT[:9]), before)


def test_eos_ends_a_request_unless_ignored_and_length_beats_it(engine):
    eos = Sampling(logit_bias={258: 100.0})
    requests = [Request(0, TEXT, 3, eos), Request(1, TEXT, 3, eos, ignore_eos=True), Request(2, TEXT, 1, eos)]

    tokens, _, _ = run(engine, [*requests, Request(3, (TEXT * 8)[:510], 99, ignore_eos=True)])

    reasons = [[token.finish_reason for token in output] for output in tokens.values()]
    assert reasons == [["eos_token"], [None, None, "length"], ["length"], [None, "length"]]


def test_nan_in_free_pages_and_in_one_request_harms_no_other():
    engine = start_engine(replace(ANYWHERE, prefix_caching=False))
    requests = [Request(0, TEXT[:40], 6, logprobs=0), Request(1, [*TEXT[:9], 200], 1), Request(2, TEXT[:5], 6)]
    healthy = run(engine, requests)[0]
    with torch.inference_mode():
        engine._runner.decoder._tables[0][200] = torch.nan
        for cache in engine._runner.caches.by_module.values():
            for tensor in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
                tensor.view(torch.uint8).fill_(0xFF)

    tokens, failures, _ = run(engine, requests)

    assert list(failures) == [1]
    assert "not finite" in failures[1]
    assert tokens == healthy | {1: []}


@pytest.mark.parametrize("meeting", ["together", "afterwards", "aborted"])
def test_a_request_that_overflows_leaves_nothing_cached_and_harms_none_that_shares_its_prefix(meeting):
    engine = start_engine(EXACT)
    sound = Request(1, TEXT[:50], 4, ignore_eos=True)
    wanted = ids(run(start_engine(EXACT), [sound])[0])[1]
    overflowing = Request(0, [*TEXT[:60], 200, 1], 4)
    with torch.inference_mode():
        engine._runner.decoder._tables[0][200] = torch.nan
    if meeting == "afterwards":
        assert list(run(engine, [overflowing])[1]) == [0]
    if meeting == "aborted":
        engine.add(overflowing)
        engine.step()
        engine.abort(0)

    tokens, failures, reports = run(engine, [overflowing, sound] if meeting == "together" else [sound])

    assert (ids(tokens)[1], tokens[1][0].cached_tokens) == (wanted, 0)
    assert list(failures) == ([0] if meeting == "together" else [])
    assert sum(report.started.count(1) for report in reports) == 1
    if meeting == "afterwards":
        assert [report.method for report in reports].count("prefill") == 1  # It met no bad page, so it ran once.


def test_a_grammar_shapes_its_own_request_and_a_bad_one_fails_alone(engine):
    digits = Sampling(grammar=LLMatcher.grammar_from_regex("[0-9]{3}"), temperature=1)
    requests = [Request(0, TEXT, 9, digits), Request(1, TEXT, 9, Sampling(grammar="start: (")), Request(2, TEXT, 9)]

    tokens, failures, _ = run(engine, requests)

    assert bytes(ids(tokens)[0][:3]).isdigit()
    assert ids(tokens)[0][3:] == [258]
    assert list(failures) == [1]
    assert len(tokens[2]) == 9


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_an_aborted_request_yields_nothing_more_and_returns_its_pages(engine, steps):
    engine.add(Request(7, TEXT, 100, ignore_eos=True))
    for _ in range(steps):
        engine.step()

    engine.abort(7)

    report = engine.step()
    assert (report.tokens, report.held_tokens, engine.has_work) == ([], 0, False)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "has 0 tokens"),
        (["fine", [260]], {}, "no token 260"),
        ([[-1]], {}, "no token -1"),
        (["x" * 512], {}, "between 1 and 511"),
        ([1, 2], {}, "list of such prompts"),
        (["x"], {"max_new_tokens": 0}, "at least 1"),
        (["x"], {"top_p": 0}, "top_p is 0"),
        (["x"], {"temperature": float("nan")}, "temperature is nan"),
    ],
)
def test_a_bad_call_is_named_and_leaves_the_model_usable(prompts, options, message):
    llm = LLM(MODEL, device="cpu", max_batch_size=2)

    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, **options)
    assert len(llm.generate("ok", 2)[0].token_ids) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_total_tokens": 513}, "context is 512"),
        ({"max_total_tokens": 100, "max_batch_total_tokens": 99}, "--max-batch-total-tokens is 99"),
        ({"max_batch_total_tokens": 10**13}, "GB left"),
        ({"max_batch_size": 0}, "--max-batch-size is 0"),
    ],
)
def test_impossible_limits_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LLM(MODEL, **options)


@ON_GPU
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "ct-static-kv", "ct-block", *EXPERT_NAMES, *FAMILY_NAMES])
def test_after_the_start_nothing_compiles_and_no_step_waits_for_the_device(name, monkeypatch):
    import triton

    engine = start_engine(EngineOptions(str(CHECKPOINTS / name), kv_cache_dtype="fp8_e4m3fn"))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
    everything = Sampling(1.2, 0.1, 0.1, 0.1, {5: 1.0}, None, 0.7, 20, 0.9, 0.9)
    masked = replace(everything, grammar="start: /[a-z]+/", min_p=0.1, raw_logprobs=True)

    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        for count, length in ((1, 1), (1, 2), (1, 17), (3, 11), (1, 64), (1, 65), (37, 3), (5, 333), (300, 41)):
            prompts = [[n % 256, *TEXT * 6][:length] for n in range(count)]
            run(engine, [Request(n, prompt, 3 + n % 5) for n, prompt in enumerate(prompts)])
            run(engine, [Request(n, prompt, 3, everything, True, 2, 1) for n, prompt in enumerate(prompts)])
            run(engine, [Request(n, prompt, 3, masked, logprobs=count % 17) for n, prompt in enumerate(prompts)])
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert compiled == []


@ON_GPU
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", *FAMILY_NAMES])
def test_prompts_beside_decoding_replay_a_graph_and_give_what_launching_each_kernel_gives(name, monkeypatch):
    options = replace(ANYWHERE, model_id=str(CHECKPOINTS / name), weight_only=True)
    wanted = start_engine(replace(options, enforce_eager=True)).logits(TEXT).log_softmax(1)
    engine = start_engine(options)
    run(engine, [Request(0, TEXT[:40], 1)])  # Caches the first page.
    monkeypatch.setattr(engine._runner, "_forward", None)  # Only steps outside a graph call it.
    lengths = [64, 1, 40, 9]

    tokens, _, _ = run(engine, [Request(n, TEXT[:n], 1, logprobs=0) for n in lengths])

    for length in lengths:
        (token,) = tokens[length]
        assert token.logprobs.chosen == pytest.approx(wanted[length - 1].max().item(), abs=0.05)  # bfloat16's noise.


@ON_GPU
def test_closing_returns_the_memory():
    LLM(MODEL, max_batch_size=2).close()  # Libraries keep workspaces from their first use.
    gc.collect()
    before = torch.cuda.memory_allocated()

    with LLM(MODEL, max_batch_size=2, max_batch_total_tokens=10**6):
        assert torch.cuda.memory_allocated() > before + 10**9

    assert torch.cuda.memory_allocated() < before + 10**6


@ON_GPU
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", *FAMILY_NAMES])
def test_the_largest_real_steps_take_no_more_memory_than_was_measured(name, monkeypatch):
    monkeypatch.setattr("fp8_server.engine.run.warm_up.UNSEEN_BYTES", 0)
    engine = start_engine(replace(ANYWHERE, model_id=str(CHECKPOINTS / name), enforce_eager=True))
    context = engine.info.max_total_tokens
    with torch.inference_mode():
        measured = measure_working_bytes(engine._runner, engine._scheduler._limits, context, with_graphs=False)
    prompts = [[n % 250, n // 250, *TEXT * 9][: min(context - 3, 500)] for n in range(300)]
    torch.cuda.reset_peak_memory_stats()

    run(engine, [Request(n, each, 3, EVERY_RULE, logprobs=5, prompt_logprobs=1) for n, each in enumerate(prompts)])

    assert measured / 4 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= measured
