"""Speculation as a client sees it."""

import json
import subprocess
import sys
from functools import partial

import pytest

import heads
from checkpoints import CHECKPOINTS
from exports import draft_of
from fp8_server import LLM
from servers import Server


@pytest.mark.slow
def test_a_stop_string_cuts_an_accepted_run_and_bench_reports_the_acceptance():
    config = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    with Server(CHECKPOINTS / "ct-block", "--speculative-config", config, "--fixed-drafts") as server:
        body = {"prompt": "abcdefgh abcdefgh ", "max_tokens": 30, "logprobs": 1, "temperature": 0, "stop": "d"}
        reply = server.ok("/v1/completions", body | {"structured_outputs": {"regex": "(abcdefgh ){3}"}})
        sizes = "--clients", "2", "--prompt-tokens", "9", "--new-tokens", "80"
        command = [sys.executable, "-m", "fp8_server", "bench", "--url", server.url, *sizes, "--json"]
        drafts = json.loads(subprocess.run(command, capture_output=True).stdout)["workloads"]["custom"]["drafts"]

    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("abc", "stop", 4)
    assert len(choice["logprobs"]["tokens"]) <= 4
    assert drafts["accepted_by_position"] == sorted(drafts["accepted_by_position"], reverse=True)
    assert len(drafts["accepted_by_position"]) == 4
    # Near a reply's end, steps have no drafts and are not rounds.
    assert drafts["rounds"] * drafts["tokens_per_round"] == pytest.approx(8 * 80, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["ngram", "mtp", "model", "eagle3", "dflash"])
def test_every_drafter_gives_the_plain_text_through_serve_and_llm(tmp_path, drafter):
    model = CHECKPOINTS / "families/qwen3_5_moe"
    if drafter in heads.CONFIGS:
        draft_of(heads.target_model(), model := tmp_path / "model")
        drafter = heads.write_drafter(drafter, tmp_path / "head")
    elif drafter == "model":
        drafter = str(CHECKPOINTS / "ct-block")
    # So hot that the noise, which drafter and model share, lets a random drafter be right.
    prompt, settings = heads.PROMPT.tolist(), {"temperature": 8.0, "seed": 1, "ignore_eos": True}
    if drafter == "ngram":
        settings["allowed_token_ids"] = [97, 98]
    exact = {"device": "cpu", "dtype": "float32", "weight_only": True}
    with LLM(model, **exact) as llm:
        (wanted,) = llm.generate([prompt], 40, **settings)

    with LLM(model, **exact, speculate=3, drafter=drafter) as llm:
        (offline,) = llm.generate([prompt], 40, **settings)
    flags = ("--dtype", "float32", "--weight-only", "--speculate", "3", "--drafter", drafter, "--fixed-drafts")
    with Server(model, *flags) as server:
        (served,) = server.ok("/v1/completions", {"prompt": prompt, "max_tokens": 40, **settings})["choices"]
        counter = partial(server.metric, model_name=str(model))
        accepted = counter("vllm:spec_decode_num_accepted_tokens_total")
        rounds = counter("vllm:spec_decode_num_drafts_total")
        verified_at, accepted_at = (
            [counter(f"vllm:spec_decode_num_{what}_tokens_per_pos_total", position=position) for position in "012"]
            for what in ("draft", "accepted")
        )

    assert offline.token_ids == wanted.token_ids
    assert served["text"] == wanted.text
    assert sum(accepted_at) == accepted > 0
    assert verified_at[0] == rounds and verified_at[2] > accepted_at[2]
