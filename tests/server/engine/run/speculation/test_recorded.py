"""Rounds that are replayed from a recording, through the kernels, against the twins' eager ones."""

from dataclasses import replace

import pytest
import torch

import heads
from checkpoints import CHECKPOINTS, relative_error
from drafting import assert_same_replies, correct_drafts, run
from exports import draft_of, random_model
from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.speculation.speculator import _Round
from fp8_server.engine.workers.start import start_engine
from recording import go_on_as_on_a_gpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU records real graphs")]
EXACT = {"dtype": "float32", "weight_only": True, "max_batch_size": 1, "max_total_tokens": 64}
EXACT |= {"max_batch_prefill_tokens": 32}
REQUEST = Request(0, heads.PROMPT[:29].tolist(), 7, ignore_eos=True, logprobs=0)  # It crosses a page's edge.


def reply_and_draft_logits(options, wanted, recorded):
    with pytest.MonkeyPatch.context() as monkeypatch:
        latest, draw = torch.zeros(2, 260), _Round.draw

        def draw_and_keep(start, logits, index):
            latest[index] = logits[0].nan_to_num(neginf=0)
            return draw(start, logits, index)

        monkeypatch.setattr(_Round, "draw", draw_and_keep)
        engine = start_engine(options)
        correct_drafts(engine, wanted, 0.8)
        engine.add(REQUEST)
        if options.drafter != "mtp":  # One case also replays the graph that holds a prompt.
            engine.step()
        if recorded:
            go_on_as_on_a_gpu(engine, monkeypatch)
        tokens, logits = [], []
        while engine.has_work:
            tokens += (report := engine.step()).tokens
            logits.append(latest.clone())
    assert 0 < sum(report.drafts.accepted) < sum(report.drafts.verified)
    return {0: tokens}, torch.stack(logits)


@pytest.mark.parametrize("drafter", ["mtp", "model", "eagle3", "dflash"])
def test_a_recorded_round_does_what_an_eager_one_does(tmp_path, drafter):
    model, backend = tmp_path / "model", "auto"
    if drafter == "mtp":
        model, backend = CHECKPOINTS / "families/qwen3_5_moe", "triton"  # The reference reads the experts on the host.
    else:
        draft_of(random_model("llama", num_key_value_heads=2), model)
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]} if drafter == "eagle3" else {"target_layer_ids": [0, 1]}
        small = str(CHECKPOINTS / "base-bf16")
        drafter = small if drafter == "model" else heads.write_drafter(drafter, tmp_path / "head", **taps)
    wanted, _ = run(start_engine(EngineOptions(str(model), **EXACT)), [REQUEST])
    options = EngineOptions(str(model), speculate=2, drafter=drafter, fixed_drafts=True, **EXACT)

    reply, logits = reply_and_draft_logits(replace(options, backend=backend), wanted, recorded=True)

    assert_same_replies(reply, wanted)
    assert relative_error(logits, reply_and_draft_logits(options, wanted, recorded=False)[1]) < 1e-4  # float32.
