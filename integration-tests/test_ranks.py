"""A model that is split between two processes, over HTTP."""

import signal
import socket
import sys

import psutil
import pytest

from checkpoints import CHECKPOINTS
from fp8_server import LLM
from servers import Server, has_ended, wait_until

MODEL, PROMPT = CHECKPOINTS / "experts/qwen3-moe-block", "The object must be"
# Without activation rounding, float32 is exact enough for any number of ranks to pick the same tokens.
FLAGS = ("--model-id", MODEL, "--device", "cpu", "--dtype", "float32", "--weight-only")
BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 24}}


@pytest.fixture(scope="module")
def wanted():
    with LLM(MODEL, device="cpu", dtype="float32", weight_only=True, max_batch_size=1) as llm:
        return llm.generate(PROMPT, 24)[0].text


def assert_all_end(processes):
    wait_until(lambda: all(map(has_ended, processes)), "every process has ended")


def test_two_ranks_serve_and_the_server_stops_with_an_error_if_one_dies(wanted):
    with Server(*FLAGS, "--num-shard", 2) as server:
        assert server.ok("/generate", BODY)["generated_text"] == wanted
        assert server.ok("/generate_stream", BODY)[-1]["generated_text"] == wanted
        ranks = sorted(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
        listening = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}

        ranks[0].kill()  # The second rank, which is started first. The server is idle, so no step will notice.

        assert server.exit_status() == 1
        assert "Rank 0 lost contact" in server.log
        assert_all_end(ranks)


def test_an_impossible_split_is_refused_and_leaves_no_process():
    server = Server(*FLAGS, "--num-shard", 3)
    children = psutil.Process(server.process.pid).children
    ranks = wait_until(lambda: len(found := children()) == 3 and found, "the ranks exist")

    assert server.exit_status() == 1
    assert server.log.count("Set --num-shard to one of 1, 2, 4.") == 1
    assert_all_end(ranks)


@pytest.fixture
def node():
    """Starts one of two machines under torchrun, both on this one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}")
    started = []

    def start(rank, *flags):
        command = (sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={rank}", "-m", "fp8_server")
        started.append(Server(*FLAGS, *flags, command=(*command, "serve"), env={"GLOO_SOCKET_IFNAME": "lo"}))
        return started[-1]

    yield start
    for server in started:
        if server.process.poll() is None:
            for process in psutil.Process(server.process.pid).children(recursive=True):
                process.kill()  # torchrun gives them a session of their own.
        server.stop()


def test_two_nodes_under_torchrun_serve_and_drain(node, wanted):
    second, first = node(1), node(0).wait_until_ready()
    assert first.ok("/generate", BODY)["generated_text"] == wanted

    first.engine.send_signal(signal.SIGTERM)  # torchrun's child is the HTTP process.

    assert (first.exit_status(), second.exit_status()) == (0, 0)


@pytest.mark.slow
def test_nodes_that_differ_refuse_to_start(node):
    nodes = node(0), node(1, "--dtype", "float16", "--model-id", CHECKPOINTS / "experts/qwen3-moe-dynamic")

    for each in nodes:
        assert each.exit_status() == 1
        assert "The ranks differ in the checkpoint or --quantize, --dtype." in each.log


@pytest.mark.slow
def test_nodes_that_would_round_or_step_differently_refuse_to_start(node):
    nodes = node(0), node(1, "--backend", "reference", "--max-batch-prefill-tokens", 48)

    for each in nodes:
        assert each.exit_status() == 1
        assert "The ranks differ in --backend, --max-batch-prefill-tokens." in each.log


@pytest.mark.slow
def test_switches_in_which_nodes_differ_are_named_as_they_are_typed(node):
    nodes = node(0), node(1, "--no-prefix-caching", "--no-fp8-attention")

    for each in nodes:
        assert each.exit_status() == 1
        assert "The ranks differ in --no-prefix-caching, --no-fp8-attention." in each.log
