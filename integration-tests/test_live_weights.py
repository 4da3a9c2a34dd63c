"""Adapters and changes of weights on real servers, with one rank and with two."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adapters import peft_adapter, real_model
from checkpoints import CHECKPOINTS, expected
from exports import Draft, Q
from fp8 import fp8_quantize
from fp8_server import LLM, WeightSender
from numerics import slow_except
from servers import Reply, Server, wait_until

IDS = expected("base-bf16")["input_ids"].tolist()[:40]
BODY = {"prompt": IDS, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
ADMIN = {"authorization": "Bearer s3cret"}
# Unrounded activations in float32 leave no room for a batch's neighbours to matter.
EXACT = {"device": "cpu", "dtype": "float32", "quantize": "fp8", "weight_only": True, "max_batch_total_tokens": 4096}
FLAGS = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in EXACT.items()]
POSTS = ["/load_weights", "/pause", "/resume", "/reset_prefix_cache", "/sleep", "/wake_up", "/update_weights"]
POSTS += ["/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update"]
POSTS += ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"]


def retrained():
    draft = Draft()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in draft.tensors.items():
        draft.tensors[name] = tensor * (1 + torch.randn(tensor.shape, generator=generator) / 4).to(tensor.dtype)
    return draft


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("allowed")
    Draft().save(root / "old")
    draft = retrained()
    draft.save(root / "new", shards=2)
    draft.tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = torch.nan  # In the last rank's part.
    draft.save(root / "nan")
    for seed, name in enumerate("ab"):
        peft_adapter(real_model(Draft()), root / name, seed)
    return root


@pytest.fixture(scope="module")
def wanted(root):
    """The logprobs of a fresh start, by checkpoint and adapter."""
    found = {}
    for name in ("old", "new"):
        with LLM(root / name, lora_adapters={"a": root / "a", "b": root / "b"}, **EXACT) as llm:
            for adapter in (None, "a", "b"):
                (reply,) = llm.generate([IDS], 12, ignore_eos=True, logprobs=0, adapter=adapter)
                found[name, adapter] = pytest.approx([token.logprob for token in reply.logprobs], abs=2e-4)
    assert len({repr(each) for each in found.values()}) == 6
    return found


def launch(root, *flags, model="old"):
    ours = "--enable-weight-updates", "--weight-source", root, "--weight-source", "tcp://127.0.0.1"
    environment = {"FP8_SERVER_ADMIN_KEY": "s3cret", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return Server(root / model, "--served-model-name", "base", *FLAGS, *ours, *flags, env=environment)


@pytest.fixture(scope="module", params=slow_except([1, 2], 1))
def running(root, request):
    with launch(root, "--lora-modules", f"a={root / 'a'}", "--max-loras", 1, "--num-shard", request.param) as server:
        yield server
    assert "Traceback" not in server.log and "s3cret" not in server.log


@pytest.fixture
def server(running, root):
    yield running
    admin(running, "/resume")
    admin(running, "/load_weights", model=str(root / "old"))


def admin(server, path, status=200, **body):
    reply = server.request(path, body, ADMIN)
    assert reply.status == status, reply.text
    return reply


def logprobs(reply):
    return (reply.json if isinstance(reply, Reply) else reply)["choices"][0]["logprobs"]["token_logprobs"]


def ask(server, **fields):
    return logprobs(server.ok("/v1/completions", BODY | fields))


def test_adapters_are_listed_chosen_by_either_field_and_loaded_and_unloaded(server, root, wanted):
    admin(server, "/v1/load_lora_adapter", lora_name="b", lora_path=str(root / "b"))
    cards = server.ok("/v1/models")["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("base", None), ("a", "base"), ("b", "base")]
    names = ["a", "b", "base", "a", "b"]
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda name: server.ok("/v1/completions", BODY | {"model": name}), names))
    for name, reply in zip(names, replies, strict=True):
        assert (reply["model"], logprobs(reply)) == (name, wanted["old", None if name == "base" else name])
    assert ask(server, adapter_id="b") == wanted["old", "b"]
    tgi = [{"inputs": "The", "parameters": {"adapter_id": name, "details": True, "max_new_tokens": 2}} for name in "ab"]
    assert server.ok("/generate", tgi[0]) != server.ok("/generate", tgi[1])
    chat = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "max_output_tokens": 16}
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
        assert server.ok(path, chat | {"max_tokens": 1})["model"] == "b"

    admin(server, "/v1/load_lora_adapter", 400, lora_name="b", lora_path=str(root / "a"))
    admin(server, "/v1/load_lora_adapter", lora_name="b", lora_path=str(root / "a"), load_inplace=True)
    assert ask(server, model="b") == wanted["old", "a"]
    admin(server, "/v1/unload_lora_adapter", lora_name="b")
    for path, body in (("/v1/completions", BODY | {"model": "b"}), ("/generate", tgi[1]), ("/v1/models/b", None)):
        assert server.request(path, body).status == 404


def test_swaps_under_load_with_faults_lose_no_request_and_mix_no_versions(server, root, wanted):
    admin(server, "/load_weights", model=str(root / "old"), weight_version="old.0")
    done, replies = threading.Event(), []

    def client(adapter):
        while not done.is_set():
            replies.append((adapter, server.request("/v1/completions", BODY | {"model": adapter or "base"})))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, adapter) for adapter in (None, None, "a", "a")]
        try:
            for number, name in enumerate(["new", "nan", "old", "missing", "new"], 1):
                count = len(replies)
                wait_until(lambda count=count: len(replies) > count + 5, "more replies have come")
                status = 200 if name in ("old", "new") else 400
                admin(server, "/load_weights", status, model=str(root / name), weight_version=f"{name}.{number}")
            wait_until(lambda: replies[-1][1].headers["x-weight-version"] == "new.5", "the last version answers")
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * 4
    for adapter, reply in replies:
        version = reply.headers["x-weight-version"]
        assert logprobs(reply) == wanted[version.partition(".")[0], adapter]
        assert reply.json["system_fingerprint"].endswith(f"-weights-{version}")
    assert {reply.headers["x-weight-version"] for _, reply in replies} == {"old.0", "new.1", "old.3", "new.5"}


def test_a_stream_that_is_kept_through_a_swap_names_both_versions(server, root):
    first = admin(server, "/load_weights", model=str(root / "old"), weight_version="v1").json
    with contextlib.closing(server.send("/v1/completions", BODY | {"stream": True, "max_tokens": 450})) as connection:
        response = connection.getresponse()
        assert response.readline() == b": weight-version v1\n"
        admin(server, "/pause?mode=keep")
        second = admin(server, "/load_weights", model=str(root / "new"), weight_version="v2").json
        assert server.request("/is_paused", None, ADMIN).json == {"is_paused": True}
        admin(server, "/resume")
        text = response.read().decode()
    chunks = [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
    assert len(chunks) == 450 and chunks[-1]["system_fingerprint"].endswith("-weights-v1,v2")
    assert first["fingerprint"] != second["fingerprint"] == server.ok("/info")["fingerprint"]


def test_requests_wait_while_the_server_sleeps_and_its_weights_change(server, root, wanted):
    admin(server, "/sleep?level=2")
    waiting = server.send("/v1/completions", BODY)
    server.wait_for_metric("tgi_queue_size", 1)
    assert server.request("/health").status == 200
    admin(server, "/load_weights", 400, model=str(root / "new"))
    admin(server, "/wake_up?tags=weights")
    admin(server, "/load_weights", model=str(root / "new"))
    assert server.request("/is_sleeping", None, ADMIN).json == {"is_sleeping": True}
    admin(server, "/wake_up?tags=kv_cache")

    assert logprobs(Reply.read(waiting.getresponse())) == wanted["new", None]


def test_a_trainer_in_another_process_sends_floats_and_codes_and_a_bad_update_is_undone(server, wanted, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sender, draft = WeightSender(server.url, "s3cret"), retrained()
    codes = {name: fp8_quantize(draft.tensors[f"{name}.weight"], granularity="row") for name in draft.projections[::2]}

    assert sender.send(draft.tensors | codes, "step-1") == "step-1"
    assert ask(server) == wanted["new", None]
    with pytest.raises(ValueError, match="holds NaN"):
        sender.send(Draft().tensors | {f"{Q}.weight": torch.full((256, 256), torch.nan)})
    assert ask(server) == wanted["new", None]
    sender.send(Draft().tensors.items())
    assert ask(server, model="a") == wanted["old", "a"]


def test_a_trainer_that_dies_in_the_middle_of_an_update_leaves_the_old_weights(server, wanted, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    link, name = WeightSender(server.url, "s3cret")._connect(), "model.norm.weight"
    admin(server, "/start_weight_update")
    announcement = {"names": [name] * 2, "dtype_names": ["float32"] * 2, "shapes": [[256]] * 2}
    update = server.send("/update_weights", {"update_info": announcement}, ADMIN)
    link.broadcast(torch.zeros(256))
    del link

    assert "was undone" in Reply.read(update.getresponse()).text
    assert ask(server) == wanted["old", None]


def test_the_routes_need_their_key_and_read_only_what_was_allowed(server, root, tmp_path):
    for path in POSTS:
        assert [server.request(path, {}, key).status for key in (None, {"x-api-key": "wrong"})] == [401, 401]
    outside = shutil.copytree(root / "new", tmp_path / "outside")
    (link := root / tmp_path.name).symlink_to(outside)
    for source in (outside, link, root / ".." / outside.relative_to(root.parent), f"{root}-not", "acme/tiny", "~"):
        admin(server, "/load_weights", 403, model=str(source))
        admin(server, "/v1/load_lora_adapter", 403, lora_name="x", lora_path=str(source))
    address = {"master_address": "localhost", "master_port": server.port, "world_size": 9, "backend": "gloo"}
    admin(server, "/init_weight_transfer_engine", 403, init_info=address)
    empty = {"names": [], "dtype_names": [], "shapes": []}
    assert "pickles" in admin(server, "/update_weights", 422, update_info=empty | {"ipc_handles_pickled": "x"}).text
    for path, status, body in (
        ("/update_weights", 400, {"update_info": empty}),
        ("/update_weights", 422, {"update_info": empty | {"names": ["x"]}}),
        ("/finish_weight_update", 400, {}),
        ("/load_weights", 422, {"model": "a\0b"}),
        ("/load_weights", 422, {"model": str(root / "new"), "weight_version": "a\r\nb"}),
        ("/pause?mode=later", 422, {}),
    ):
        admin(server, path, status, **body)
    assert server.request("/v1/unload_lora_adapter", {"lora_name": "x"}, ADMIN).status == 404


@pytest.mark.slow
def test_without_the_flag_the_routes_do_not_exist(start_server):
    server = start_server(CHECKPOINTS / "ct-static", "--api-key", "s3cret", "--max-batch-total-tokens", 512)

    assert {server.request(path, {}, ADMIN).status for path in POSTS} == {404}


@pytest.mark.slow
def test_a_server_that_cannot_undo_a_failed_swap_stops(root):
    shutil.copytree(root / "old", root / "doomed")
    with launch(root, "--max-batch-total-tokens", 64, model="doomed") as server:
        shutil.rmtree(root / "doomed")
        assert "cannot be brought back" in server.request("/load_weights", {"model": str(root / "nan")}, ADMIN).text
        assert server.exit_status() == 1
