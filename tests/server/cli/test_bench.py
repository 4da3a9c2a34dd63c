import json
import socket
import subprocess
import sys

import pytest

from fp8_server.cli import bench as command
from fp8_server.cli import load, workloads

SIZES = "--clients", "3", "--requests", "5", "--prompt-tokens", "7", "--new-tokens", "300"


def bench(url, *flags):
    arguments = [sys.executable, "-m", "fp8_server", "bench", "--url", url, *flags]
    return subprocess.run(arguments, capture_output=True, text=True)


def test_bench_sends_the_load_that_it_reports(scripted_server):
    before = scripted_server.metric("tgi_request_generated_tokens_sum")
    report = json.loads(bench(f"{scripted_server.url}/v1/", *SIZES, "--repeat-prompt", "--json").stdout)
    result = report["workloads"]["custom"]

    assert scripted_server.metric("tgi_request_generated_tokens_sum") - before == 5 * 300 + 3 * 8  # With the warm-up.
    assert report["version"] == 1
    assert result["output_tokens_per_second"] == pytest.approx(5 * 300 / result["seconds"], rel=0.02)
    assert 0 < result["ms_per_token"]["median"] <= result["ms_per_token"]["p99"] < result["seconds"] * 1000 / 299


def test_the_table_has_a_row_for_each_named_workload(scripted_server):
    lines = bench(
        scripted_server.url, "single", "prefill", "--prompt-tokens", "9", "--new-tokens", "1"
    ).stdout.splitlines()
    assert [line.split()[:5] for line in lines if "9 + 1" in line] == [
        [name, "1", "9", "+", "1"] for name in ("single", "prefill")
    ]


def test_a_refusal_or_an_absent_server_is_an_error_not_a_figure(scripted_server):
    refused = bench(scripted_server.url, "prefill")
    with socket.socket() as shut:
        shut.bind(("127.0.0.1", 0))
        absent = bench(f"http://127.0.0.1:{shut.getsockname()[1]}")
    assert [(each.returncode, each.stdout) for each in (refused, absent)] == [(1, "")] * 2
    assert "answered 422" in refused.stderr
    assert "Is the server ready" in absent.stderr


@pytest.mark.parametrize(
    ("last", "complaint"),
    [('{"usage": {"prompt_tokens": 512, "completion_tokens": 9}}', "ignore_eos"), ('{"error": "died"}', "died")],
)
def test_a_stream_that_ends_early_is_an_error(last, complaint):
    with pytest.raises(ValueError, match=complaint):
        load._check_usage(bytearray(f"data: {last}\n\ndata: [DONE]\n\n".encode()), workloads.PRESETS["single"])


@pytest.mark.parametrize("url", ["127.0.0.1:3000", "http://", "http://127.0.0.1:99999", "http://[::1"])
def test_an_address_that_is_not_one_is_refused(url):
    with pytest.raises(ValueError, match="Give a server's address"):
        command.bench(url=url)


def test_all_presets_run_by_default_and_an_unknown_one_is_refused():
    assert list(workloads.choose([], clients=None)) == ["single", "chat", "batch", "prefill", "long"]
    with pytest.raises(ValueError, match="Choose from single"):
        workloads.choose(["chats"])
