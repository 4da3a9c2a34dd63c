"""Adapters, swaps and sleep beside drafts, grammars, recurrent state and cached prefixes.

The reference is an engine without those features, which runs each whole text at once.
"""

import json
import re
from itertools import count

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS, expected
from exports import Draft, retrained
from fp8_server import LLM
from fp8_server.engine import orders
from fp8_server.engine.messages import Request, Sampling
from numerics import slow_except

PROMPT = (expected("base-bf16")["input_ids"].tolist() * 4)[:150]
LENGTH = 14
PATTERN = "(abc|acb)+"  # It repeats itself, so that lookups find drafts.
EXACT = {"device": "cpu", "dtype": "float32", "weight_only": True, "kv_cache_dtype": "model"}
EXACT |= {"max_total_tokens": 192, "max_batch_size": 4, "max_batch_total_tokens": 4096}
DRAFTS = {"speculate": 2, "fixed_drafts": True}
HYBRID = "families/qwen3_5_moe"
CASES = {
    "lookup": ("ct-static", DRAFTS),
    "draft model": ("ct-static", DRAFTS | {"drafter": str(CHECKPOINTS / "ct-static")}),
    "batch-invariant": ("ct-static", {"batch_invariant": True}),
    "recurrent": (HYBRID, {}),
    "recurrent, MTP": (HYBRID, DRAFTS | {"drafter": "mtp"}),
    "latent": ("families/glm_moe_dsa", {}),
}
ADAPTED = re.compile(
    r"model\.(language_model\.)?layers\.[01]\.\w+_attn\.(o_proj|out_proj|in_proj_qkv|[kv]_proj)\.weight"
)


def write_adapter(name, folder):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for key, weight in Draft(name).tensors.items():
        if ADAPTED.fullmatch(key):
            for half, shape in (("A", (4, weight.shape[1])), ("B", (weight.shape[0], 4))):
                tensors[key.replace(".weight", f".lora_{half}.weight")] = torch.randn(shape, generator=generator) / 20
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4}))
    return folder


@pytest.fixture(params=slow_except(CASES, "recurrent, MTP"))
def case(request, tmp_path_factory):
    """The engine, the folder of its next checkpoint, and references for the first and the next."""
    name, features = CASES[request.param]
    new = retrained(name).save(tmp_path_factory.mktemp("new"))
    options = EXACT | {"lora_adapters": {"a": write_adapter(name, tmp_path_factory.mktemp("adapter"))}}
    with (
        LLM(CHECKPOINTS / name, **options | features) as llm,
        LLM(CHECKPOINTS / name, **options) as before,
        LLM(new, **options) as after,
    ):
        yield llm._engine, new, before, after


def requests():
    """One prompt, with and without an adapter, and with and without a grammar."""
    grammars = None, LLMatcher.grammar_from_regex(PATTERN)
    numbers = count()
    return [
        Request(next(numbers), PROMPT, LENGTH, sampling, grammar is None, 0, min_tokens=LENGTH, adapter=adapter)
        for grammar in grammars
        for sampling in [Sampling(grammar=grammar, raw_logprobs=True)]
        for adapter in (None, "a")
    ]


def run(engine, interruptions=()):
    """Each request's tokens, and how many it had when the orders, sent once all had two, were carried out."""
    replies, cuts, waiting = [[] for _ in requests()], [], list(interruptions)

    def note(outcome):
        assert outcome.error is None
        cuts[:] = map(len, replies)

    for request in requests():
        engine.add(request)
    while engine.has_work:
        while waiting and min(map(len, replies)) >= 2:
            engine.submit(waiting.pop(0), note)
        report = engine.step()
        assert not report.failures
        for token in report.tokens:
            replies[token.request_id].append(token)
    return replies, cuts


def assert_made_by(reference, replies, parts=(slice(None),) * 4):
    for request, reply, part in zip(requests(), replies, parts, strict=True):
        ids = [token.id for token in reply]
        scores = reference.logits(PROMPT + ids, adapter=request.adapter)[len(PROMPT) - 1 : -1].log_softmax(1)
        wanted = scores[range(LENGTH), ids].tolist()
        # float32 sums in another order.
        assert [token.logprobs.chosen for token in reply[part]] == pytest.approx(wanted[part], abs=1e-3)
        if request.sampling.grammar:
            assert re.fullmatch(PATTERN, bytes(ids[:12]).decode())


def cached_tokens(replies):
    return [reply[0].cached_tokens for reply in replies]


def test_a_cached_prefix_serves_only_its_own_adapter_and_weights(case):
    engine, new, before, after = case
    first, second = run(engine)[0], run(engine)[0]
    engine.carry_out(orders.LoadWeights(str(new)))
    third = run(engine)[0]

    for reference, replies in ((before, first), (before, second), (after, third)):
        assert_made_by(reference, replies)
    assert cached_tokens(first)[:2] == cached_tokens(third)[:2] == [0, 0] and all(cached_tokens(second))
    firsts = [reply[0].logprobs.chosen for reply in (*first[2:], *third[2:])]
    assert torch.tensor(firsts).sort().values.diff().min() > 0.01  # Or the reference could not tell them apart.


def test_requests_that_are_kept_through_a_sleep_and_a_swap_go_on_with_the_new_weights(case):
    engine, new, before, after = case
    changes = orders.Sleep("keep"), orders.Wake(cache=False), orders.LoadWeights(str(new), mode="keep"), orders.Wake()

    replies, cuts = run(engine, changes)

    assert all(2 <= cut < LENGTH for cut in cuts)
    assert_made_by(before, replies, [slice(cut) for cut in cuts])
    assert_made_by(after, replies, [slice(cut, None) for cut in cuts])
