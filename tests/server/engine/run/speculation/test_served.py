"""Speculation as a client sees it."""

import json
import subprocess
import sys

import pytest

from checkpoints import CHECKPOINTS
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
