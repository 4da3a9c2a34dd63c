"""With --batch-invariant, nothing that happens around a request changes a bit of its tokens or logprobs."""

import random
from dataclasses import replace

import pytest

from checkpoints import CHECKPOINTS, relative_error
from fp8_server import LLM
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from numerics import slow_except

MODELS = ["ct-dynamic-ignore", "ct-block", "experts/qwen3-moe-block", "experts/mixtral-static", "families/qwen3_5_moe"]
SAMPLED = Sampling(temperature=0.9, top_p=0.9, repetition_penalty=1.3, seed=7)


def requests():
    """Prompts that share a beginning, and end before, at and after the edges of pages and chunks."""
    dice = random.Random(0)
    text = dice.choices(range(256), k=140)
    prompts = [text[:length] for length in (140, 129, 128, 97, 33, 1)] + [text[:70] + text[:40]]
    scored = Request(6, prompts.pop(), 5, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    return [
        Request(n, prompt, 36 if n in (1, 2, 3) else 5, SAMPLED if n % 2 else Sampling(), ignore_eos=True, logprobs=2)
        for n, prompt in enumerate(prompts)
    ] + [scored]


def run(engine, batch):
    replies, last = {request.id: [] for request in batch}, None
    for request in batch:
        engine.add(request)
    while engine.has_work:
        last = engine.step()
        assert not last.failures
        for token in last.tokens:
            replies[token.request_id].append(token._replace(cached_tokens=0))
    return replies, last.preemptions


@pytest.mark.parametrize("name", slow_except(MODELS, "ct-dynamic-ignore"))
def test_load_chunks_the_prefix_cache_and_preemption_change_no_bit(name):
    options = EngineOptions(
        str(CHECKPOINTS / name), kv_cache_dtype="fp8_e4m3fn", max_batch_size=8, batch_invariant=True
    )
    roomy = start_engine(replace(options, prefix_caching=False, max_batch_prefill_tokens=512))
    alone = {request.id: run(roomy, [request])[0][request.id] for request in requests()}
    cramped = start_engine(replace(options, max_batch_total_tokens=256, max_batch_prefill_tokens=70))

    crowded, preemptions = run(cramped, requests())

    assert crowded == alone
    assert preemptions
    assert run(cramped, requests()[::-1])[0] == alone


def test_a_reply_that_becomes_a_prompt_gives_what_it_gives_uncached():
    options = EngineOptions(str(CHECKPOINTS / "ct-dynamic-ignore"), max_batch_size=8, batch_invariant=True)
    engine, first = start_engine(options), replace(requests()[4], max_new_tokens=40)
    reply = [token.id for token in run(engine, [first])[0][first.id]]
    second = replace(first, prompt=first.prompt + reply, max_new_tokens=3)

    assert run(engine, [second]) == run(engine, [replace(second, cache_salt="unseen")])


def test_the_model_stays_the_same_but_for_rounding():
    def logits(**options):
        with LLM(CHECKPOINTS / "ct-dynamic-ignore", kv_cache_dtype="fp8_e4m3fn", max_batch_size=8, **options) as llm:
            return llm.logits(requests()[0].prompt)

    assert relative_error(logits(batch_invariant=True), logits()) < 0.03


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ct-block", {"batch_invariant": True, "speculate": 2}, "--batch-invariant does not work with --speculate"),
        ("ct-block", {"batch_invariant": True, "max_batch_prefill_tokens": 63}, "--max-batch-prefill-tokens below 64"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_by_name(name, options, message):
    with pytest.raises(ValueError, match=message):
        start_engine(EngineOptions(str(CHECKPOINTS / name), **options))
