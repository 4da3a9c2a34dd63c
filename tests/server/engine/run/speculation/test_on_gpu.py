"""Speculation through the kernels and CUDA graphs, where rounding may change a token but hardly its logprob."""

import warnings
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import heads
from checkpoints import CHECKPOINTS, relative_error
from drafting import run
from exports import Draft, draft_of
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.speculation.speculator import _Round
from fp8_server.engine.workers.start import start_engine
from numerics import ON_GPU

pytestmark = ON_GPU
TEXT = heads.PROMPT.tolist()
HYBRID = str(CHECKPOINTS / "families/qwen3_5_moe")
DENSE = str(CHECKPOINTS / "ct-dynamic-ignore")
PINNED = {"speculate": 3, "fixed_drafts": True, "max_batch_size": 4, "max_total_tokens": 128}


def with_all_experts(folder):
    """Where two experts nearly tie, rounding chooses between them, and that does change a logprob."""
    draft = Draft(HYBRID)
    config = draft.config["text_config"]
    config["num_experts_per_tok"] = config["num_experts"]
    return str(draft.save(folder))


@pytest.mark.parametrize(("model", "drafter"), [(DENSE, "ngram"), (DENSE, DENSE), (HYBRID, "ngram"), (HYBRID, "mtp")])
def test_accepted_tokens_have_the_logprobs_of_one_plain_pass_and_nothing_compiles_or_waits(
    tmp_path, monkeypatch, model, drafter
):
    import triton

    folder = with_all_experts(tmp_path) if model == HYBRID else model
    engine = start_engine(EngineOptions(folder, weight_only=True, drafter=drafter, **PINNED))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
    sampling = Sampling(temperature=1.0, raw_logprobs=True)
    if drafter == "ngram":  # So that it is right half of the time.
        sampling = replace(sampling, allowed_token_ids=(5, 6), presence_penalty=0.1)
    elif drafter == "mtp":  # A random head agrees with the model only where their common noise decides.
        sampling = replace(sampling, temperature=8.0)
    requests = [Request(n, TEXT[n:], 70 - 9 * n, replace(sampling, seed=n), True, logprobs=0) for n in range(6)]

    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        replies, report = run(engine, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert compiled == []
    assert report.drafts.accepted[2] > (0.8 * report.drafts.verified[2] if drafter == model else 0)
    for request in requests:
        tokens = [token.id for token in replies[request.id]]
        wanted = engine.logits(request.prompt + tokens)[len(request.prompt) - 1 : -1].log_softmax(1)
        actual = [token.logprobs.chosen for token in replies[request.id]]
        assert actual == pytest.approx(wanted[range(len(tokens)), tokens].tolist(), abs=0.1)  # bfloat16's noise.


@pytest.mark.parametrize("name", ["eagle3", "eagle3-speculators", "dflash-options"])
def test_a_replayed_round_gives_the_logits_of_the_oracle(tmp_path, monkeypatch, device, name):
    draft_of(heads.target_model(), tmp_path / "model")
    stored = load_file(heads.STORED_LOGITS)
    text, length = stored["text"].tolist(), len(TEXT) + 5
    seen = torch.zeros(heads.DEPTH, 260, device=device)

    def draw(start, logits, index):
        seen[index] = logits[0]
        return torch.full_like(start.tokens, text[length + 1 + index])

    monkeypatch.setattr(_Round, "draw", draw)
    drafter = heads.write_drafter(name, tmp_path / "head")
    engine = start_engine(EngineOptions(str(tmp_path / "model"), dtype="float16", drafter=drafter, **PINNED))
    engine.add(Request(0, text[:length], 9, Sampling(allowed_token_ids=(text[length],))))

    engine.step()

    assert relative_error(seen[:, heads.COMPARED_TOKENS], stored[name][length - 1]) < 0.01  # Nine layers in float16.
