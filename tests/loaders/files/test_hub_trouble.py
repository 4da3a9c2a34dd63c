"""A model in the cache starts whatever the hub does, and a download's errors name their cause."""

import logging
import shutil
import threading
import time

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS
from exports import Draft
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.hub import client
from fp8_loaders.load import load_weights
from loading import plan_of, refusal, weights_of
from mock_hub import REPO

SIGN_IN = (200, {"Content-Type": "text/html"}, b"<!DOCTYPE html><title>Sign in</title>")
DOWN = (503, {})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the client would have slept."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def commit_loaded(**options):
    plan = plan_of(REPO, **options)
    load_weights(plan, torch.device("cpu"), torch.bfloat16)
    return plan.checkpoint.sha


@pytest.mark.parametrize(
    "reply",
    [SIGN_IN, DOWN, (429, {"Retry-After": 300}), (200, {}, b"[]"), (200, {}, b'{"sha": "../x", "siblings": []}')],
)
def test_a_cached_model_starts_at_once_whatever_the_hub_answers(hub, reply, waits, caplog):
    commit_loaded()
    hub.interfere = lambda path: reply

    assert commit_loaded() == hub.commit
    assert waits == [] and f"Using the cached copy of {REPO} at commit {hub.commit}" in caplog.text


def test_a_cached_model_does_not_wait_for_a_hub_that_hangs(hub, monkeypatch):
    commit_loaded()
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.05)
    released = threading.Event()
    hub.interfere = lambda path: released.wait() and DOWN

    try:
        assert commit_loaded() == hub.commit
    finally:
        released.set()


@pytest.mark.parametrize(("revision", "by_another_tool"), [("main", False), ("main", True), ("v2", False)])
def test_a_look_at_a_new_commit_does_not_hide_the_whole_old_one(hub, revision, by_another_tool):
    old = hub.add(REPO, CHECKPOINTS / "ct-static", revision=revision)
    commit_loaded(revision=revision)
    new = hub.add(REPO, CHECKPOINTS / "ct-block", revision=revision)
    if by_another_tool:
        hf_hub_download(REPO, "config.json", endpoint=hub.url)
    else:
        assert plan_of(REPO, revision=revision, headers_only=True).checkpoint.sha == new

    hub.interfere = lambda path: DOWN
    assert commit_loaded(revision=revision) == old
    hub.interfere = lambda path: None
    assert commit_loaded(revision=revision) == new
    hub.interfere = lambda path: DOWN
    assert commit_loaded(revision=revision) == new


def test_a_new_commit_whose_weights_cannot_be_had_leaves_the_old_one_running(hub, waits):
    commit_loaded()
    hub.add(REPO, CHECKPOINTS / "ct-block")
    hub.interfere = lambda path: path.endswith(".safetensors") and DOWN

    assert commit_loaded() == hub.commit and waits == []


def test_a_model_downloaded_by_commit_stands_in_for_main_but_another_branch_does_not(hub):
    hub.add(REPO, CHECKPOINTS / "ct-block", revision="v2")
    commit_loaded(revision="v2")
    hub.interfere = lambda path: DOWN
    assert "503" in refusal(REPO)

    hub.interfere = lambda path: None
    commit_loaded(revision=hub.commit)
    hub.interfere = lambda path: DOWN
    assert commit_loaded() == hub.commit


def test_a_shard_of_unused_tensors_is_not_missed_without_the_hub(hub, tmp_path):
    folder = Draft("ct-static").save(tmp_path / "model", shards=2)
    save_file({"model.rotary_emb.inv_freq": torch.ones(4)}, folder / "extra.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('_map": {', '_map": {"x": "extra.safetensors", '))
    commit = hub.add(REPO, folder)
    commit_loaded()
    hub.interfere = lambda path: DOWN

    assert commit_loaded() == commit


@pytest.mark.parametrize("busy_at", ["/api/", "config.json", ".safetensors"])
def test_a_first_download_waits_as_long_as_the_hub_asks(hub, waits, busy_at):
    replies = [(429, {"Retry-After": 7})] * 2
    hub.interfere = lambda path: busy_at in path and replies and replies.pop()

    assert commit_loaded() == hub.commit
    assert not replies and waits and min(waits) >= 7


@pytest.mark.parametrize("where", ["/", "/resolve/"])
@pytest.mark.parametrize(
    ("reply", "cause"), [(SIGN_IN, "a sign-in page"), (DOWN, "down or overloaded"), ((429, {}), "limits how often")]
)
def test_without_a_cached_copy_the_real_cause_is_named(hub, where, reply, cause):
    hub.interfere = lambda path: where in path and reply

    assert cause in refusal(REPO)


def test_blocked_xet_storage_is_named_with_a_cure_that_works(hub, monkeypatch, tmp_path):
    pytest.importorskip("hf_xet")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.has_blocked_xet = True

    with pytest.raises(CheckpointError, match=r"Xet storage.*403.*HF_HUB_DISABLE_XET=1"):
        weights_of(REPO)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    assert commit_loaded() == hub.commit


@pytest.mark.parametrize("stored", ['"hf_right"', "'hf_right'\r\n", "\ufeffhf_right", "Bearer hf_right", " hf_right\n"])
@pytest.mark.parametrize("place", ["variable", "utf-8", "utf-16"])
def test_a_token_works_however_it_was_stored(hub, monkeypatch, tmp_path, caplog, stored, place):
    caplog.set_level(logging.DEBUG)
    hub.tokens[REPO] = "hf_right"
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", stored)
    else:
        (tmp_path / "token").write_text(stored, place)

    assert open_checkpoint(REPO, headers_only=True).sha == hub.commit
    assert "hf_right" not in caplog.text


def test_a_mangled_token_is_refused_without_being_shown_and_stops_no_cached_model(hub, tmp_path, caplog):
    commit_loaded()
    (tmp_path / "token").write_text("hf_secret\n# for the café\n")

    assert commit_loaded() == hub.commit
    shutil.rmtree(tmp_path / "cache")
    problem = refusal(REPO)
    assert "characters that no token has" in problem and "hf_secret" not in problem + caplog.text
