"""deploy/ray-serve.yaml on a real Ray, with two replicas on the CPU. The tests share it, and the last ones harm it."""

import contextlib
import ipaddress
import itertools
import json
import shutil
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

from checkpoints import CHECKPOINTS, FULL_LIMIT, expected, relative_error
from local_ray import LocalRay
from servers import Reply, has_ended, wait_until

ROOT = Path(__file__).parent.parent
CHECKPOINT = CHECKPOINTS / "ct-static"
CONTEXT = 65536
SHORT = {"inputs": "The if", "parameters": {"max_new_tokens": 9}}
ENDLESS = {"prompt": "The", "ignore_eos": True}  # Many minutes, with so long a context.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = shutil.copytree(CHECKPOINT, tmp_path_factory.mktemp("replicas") / "model")
    model_config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(model_config | {"max_position_embeddings": CONTEXT}))
    config = yaml.safe_load((ROOT / "deploy" / "ray-serve.yaml").read_text())
    (application,) = config["applications"]
    application["args"] |= {
        "model-id": str(model),
        "quantize": None,
        "device": "cpu",
        "dtype": "float32",
        "max-concurrent-requests": 1,
        "max-batch-total-tokens": CONTEXT,
    }
    with LocalRay(config) as cluster:
        scrape(cluster)
        yield cluster


def sample(cluster, name, **labels):
    """`{replica: value}` from whichever replica answers. Ray prefers the one with fewer open requests."""
    lines = cluster.request("/metrics").text.splitlines(True)
    families = text_string_to_metric_families("".join(line for line in lines if line.startswith(name)))
    samples = [each for family in families for each in family.samples if labels.items() <= each.labels.items()]
    return {each.labels["replica"]: each.value for each in samples}


def scrape(cluster, name="tgi_request_count", **labels):
    """The value on each of two replicas that are equally busy."""
    values, attempts = {}, itertools.count()

    def both_answered():
        if next(attempts) > 5:
            time.sleep(0.5)  # Leaves the cores to a replica that is loading.
        values.update(sample(cluster, name, **labels))
        return len(values) == 2

    wait_until(both_answered, "two replicas answer")
    return values


@contextlib.contextmanager
def both_replicas_busy(cluster, stream):
    """Yields open connections: one that each replica generates for, and perhaps some that were refused."""
    connections, busy = [], set()

    def both_generate():
        ((replica, running),) = sample(cluster, "tgi_batch_current_size").items()
        if running:
            busy.add(replica)
        else:
            connections.append(cluster.send("/v1/completions", ENDLESS | {"stream": stream}))
        return len(busy) == 2

    try:
        wait_until(both_generate, "both replicas generate")
        yield connections
    finally:
        for connection in connections:
            connection.close()


def wait_until_idle(cluster):
    wait_until(lambda: not any(scrape(cluster, "tgi_batch_current_max_tokens").values()), "every page has returned")


def running_streams(connections):
    return [response for each in connections if (response := each.getresponse()).status == 200]


def engines(cluster):
    found = []
    for process in cluster.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "fp8_server.engine.workers.process" in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_both_replicas_give_the_exporters_logprobs(cluster):
    ids, logits = expected(CHECKPOINT.name)["input_ids"], expected(CHECKPOINT.name)["logits"][:-1].float()
    wanted = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    def both_have_scored():
        reply = cluster.ok("/v1/completions", {"prompt": ids.tolist(), "max_tokens": 1, "echo": True, "logprobs": 0})
        served = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)])
        assert relative_error(served, wanted) < 2 * FULL_LIMIT[torch.float32]  # A difference of two logits.
        return all(scrape(cluster, "tgi_request_success").values())

    wait_until(both_have_scored, "each replica has had a request")


def test_the_routes_are_the_servers_own(cluster):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "ignore_eos": True}

    assert cluster.ok("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 3
    assert (
        cluster.ok("/generate_stream", SHORT)[-1]["generated_text"] == cluster.ok("/generate", SHORT)["generated_text"]
    )
    assert cluster.ok("/info")["max_concurrent_requests"] == 1
    refusal = cluster.request("/generate", {"inputs": 1})
    assert (refusal.status, refusal.json["error_type"]) == (422, "validation")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(cluster, stream):
    before = scrape(cluster, "tgi_request_failure", err="dropped")

    with both_replicas_busy(cluster, stream) as connections:
        if stream:  # Tokens arrive while the generation is far from its end.
            assert [each.readline()[:7] for each in running_streams(connections)] == [b"data: {"] * 2

    wait_until_idle(cluster)
    after = scrape(cluster, "tgi_request_failure", err="dropped")
    assert all(after[replica] > before[replica] for replica in before)


def test_full_replicas_refuse_instead_of_queueing_and_stay_healthy(cluster):
    with both_replicas_busy(cluster, stream=False):
        refusal = cluster.request("/generate", SHORT)

        assert (refusal.status, refusal.json["error_type"]) == (429, "overloaded")
        assert cluster.request("/health").status == 200
    wait_until_idle(cluster)


def test_ray_keeps_to_loopback(cluster):
    sockets = []
    for process in cluster.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    hosts = {address.ip for each in sockets for address in (each.laddr, each.raddr) if address}

    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts
    assert not cluster.asked_the_web


@pytest.mark.slow
def test_a_replica_whose_engine_dies_ends_its_streams_and_is_replaced(cluster):
    before = scrape(cluster)
    with contextlib.closing(cluster.send("/v1/completions", ENDLESS | {"stream": True})) as connection:
        stream = connection.getresponse()
        assert stream.readline() and stream.readline() == b"\n"
        doomed = max(engines(cluster), key=lambda engine: engine.cpu_percent(0.5))  # The other one is idle.
        replica = doomed.parent()

        doomed.kill()

        assert "the engine died" in Reply.read(stream).events[-2]["error"]["message"]
    wait_until(lambda: has_ended(replica), "Ray stops the replica")
    assert cluster.ok("/generate", SHORT)["generated_text"]
    assert len(scrape(cluster).keys() & before.keys()) == 1


def test_service_goes_on_when_a_replica_is_killed(cluster):
    scrape(cluster)
    reply = cluster.ok("/generate", SHORT)
    engine = engines(cluster)[0]

    engine.parent().kill()

    wait_until(lambda: has_ended(engine), "its engine has gone too")
    assert [cluster.ok("/generate", SHORT) for _ in range(10)] == [reply] * 10
