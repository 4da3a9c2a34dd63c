"""Many rows that decode at once, in a model with the shape for which Hopper streams their pages."""

import pytest
import torch
import triton

from checkpoints import expected
from drafting import run
from exports import draft_of, random_model
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers import start
from numerics import ON_GPU

TEXT = expected("ct-dynamic-ignore")["input_ids"].tolist() * 2
LIMITS = {"max_batch_size": 20, "max_total_tokens": 128}


def model_with(query_heads, folder):
    model = random_model("llama", num_attention_heads=query_heads, num_key_value_heads=4, head_dim=64)
    return str(draft_of(model.to(torch.bfloat16), folder / "source").save(folder / "model"))


def requests():
    return [
        Request(n, TEXT[n : 2 + 5 * n], 9 + n % 3, Sampling(temperature=1.0, seed=n, raw_logprobs=True), True, 0)
        for n in range(20)
    ]


# Each has another number of heads, so that none finds its kernels compiled by another.
@ON_GPU
@pytest.mark.parametrize(
    ("query_heads", "options"),
    [(4, {}), (8, {"enforce_eager": True}), (16, {"speculate": 2, "fixed_drafts": True})],
    ids=["graphs", "eager", "drafts"],
)
def test_tokens_have_the_logprobs_of_one_plain_pass_and_nothing_compiles(query_heads, options, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "compile_ahead", lambda *_: None)  # As with several ranks.
    engine = start.start_engine(EngineOptions(model_with(query_heads, tmp_path), **LIMITS, **options))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))

    replies, _ = run(engine, requests())

    assert compiled == []
    for request in requests():
        tokens = [token.id for token in replies[request.id]]
        wanted = engine.logits(request.prompt + tokens)[len(request.prompt) - 1 : -1].log_softmax(1)
        actual = [token.logprobs.chosen for token in replies[request.id]]
        assert actual == pytest.approx(wanted[range(len(tokens)), tokens].tolist(), abs=0.1)  # bfloat16's noise.


@ON_GPU
def test_with_batch_invariance_the_other_rows_change_no_bit(tmp_path):
    options = {"kv_cache_dtype": "fp8_e4m3fn", "batch_invariant": True, "prefix_caching": False}
    engine = start.start_engine(EngineOptions(model_with(4, tmp_path), **LIMITS, **options))

    together, _ = run(engine, requests())

    assert together == {request.id: run(engine, [request])[0][request.id] for request in requests()}
