"""Hub ids, against a hub on loopback."""

import logging

import pytest
import torch
from huggingface_hub import constants

from checkpoints import CHECKPOINTS
from exports import Draft, Q
from fp8_loaders import load
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.headers import read_headers
from loading import plan_of, raw, refusal, weights_of
from mock_hub import REPO, TOKEN_VARIABLES


def assert_is_ct_static(weights):
    (qkv,), stored = weights.linears["model.layers.0.qkv"], Draft("ct-static").tensors
    assert torch.equal(raw(qkv.weight.data[:256]), raw(stored[f"{Q}.weight"]))
    assert qkv.weight.scale[0].item() == stored[f"{Q}.weight_scale"].item()


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    folder = Draft("ct-static").save(tmp_path / "model", shards=2)
    needed = {path.name for path in folder.iterdir()}
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "modeling_custom.py", "vocab.json", "README.md"):
        (folder / extra).write_text("unwanted")
    commit = hub.add(REPO, folder)

    assert_is_ct_static(weights_of(REPO, cache_dir=tmp_path / "elsewhere"))

    checkpoint = open_checkpoint(REPO, cache_dir=tmp_path / "elsewhere")
    assert hub.whole_files() == needed == {path.name for path in checkpoint.folder.iterdir()}
    assert (checkpoint.sha, checkpoint.pipeline_tag) == (commit, "text-generation")
    assert checkpoint.folder.is_relative_to(tmp_path / "elsewhere")


def test_planning_reads_headers_and_scales_but_no_byte_of_a_weight_matrix(hub):
    plan = plan_of(REPO, headers_only=True)

    assert hub.whole_files() == {"config.json", "generation_config.json"}
    ranges = [download for download in hub.downloads if download.ranged]
    assert 0 < len(ranges) <= 4  # The header's length, the header, and neighbouring scales together.
    for matrix in (tensor for tensor in read_headers(plan.checkpoint.files).tensors.values() if len(tensor.shape) == 2):
        assert all(part.stop <= matrix.offset or part.start >= matrix.offset + matrix.nbytes for part in ranges)


def test_a_model_with_a_bad_scale_or_too_large_is_refused_before_its_weights_are_downloaded(hub, tmp_path, monkeypatch):
    draft = Draft("ct-static")
    draft.tensors[f"{Q}.weight_scale"] *= -1
    hub.add("acme/bad", draft.save(tmp_path / "bad"))
    monkeypatch.setattr(load, "free_bytes", lambda device: 1000)

    assert f"{Q}.weight_scale" in refusal("acme/bad")
    with pytest.raises(CheckpointError, match="of memory free"):
        weights_of(REPO)
    assert "model.safetensors" not in hub.whole_files()


def test_a_second_start_downloads_nothing(hub):
    weights_of(REPO)
    hub.downloads.clear()

    assert_is_ct_static(weights_of(REPO))
    assert hub.downloads == []


def test_a_revision_picks_its_own_files(hub):
    commit = hub.add(REPO, CHECKPOINTS / "hf-fbgemm", revision="v2")

    assert plan_of(REPO, revision="v2").dialect == plan_of(REPO, revision=commit).dialect == "fbgemm_fp8"
    assert plan_of(REPO).dialect == "compressed-tensors"
    assert "has no revision v3" in refusal(REPO, revision="v3")


@pytest.mark.parametrize("outage", ["unreachable", "offline"])
def test_without_the_hub_a_cached_model_starts_and_others_are_explained(hub, monkeypatch, outage):
    hub.add("acme/inspected", CHECKPOINTS / "ct-block")
    weights_of(REPO)
    plan_of("acme/inspected")
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()

    assert_is_ct_static(weights_of(REPO))
    assert open_checkpoint(REPO).sha == hub.commit
    assert ("HF_HUB_OFFLINE" if outage == "offline" else "cannot be reached") in refusal("acme/other")
    assert "with access to the hub" in refusal("acme/inspected")


@pytest.mark.parametrize("variable", TOKEN_VARIABLES)
def test_a_gated_model_needs_a_token_which_is_never_logged(hub, monkeypatch, caplog, variable):
    caplog.set_level(logging.DEBUG)
    hub.add("acme/gated", CHECKPOINTS / "ct-static", token="hf_right")

    monkeypatch.setenv(variable, "hf_wrong")
    problem = refusal("acme/gated")
    monkeypatch.setenv(variable, "hf_right\n")

    assert_is_ct_static(weights_of("acme/gated"))
    assert "is gated" in problem and "HF_TOKEN" in problem
    assert not any(token in problem + caplog.text for token in ("hf_wrong", "hf_right"))


def test_an_unknown_model_is_explained(hub):
    assert "acme/typo is neither a folder nor a model" in refusal("acme/typo")


def test_a_missing_or_truncated_shard_on_the_hub_is_named(hub, tmp_path):
    folder = Draft("ct-static").save(tmp_path / "model", shards=2)
    first, second = sorted(folder.glob("*.safetensors"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    hub.add(REPO, folder)

    with pytest.raises(CheckpointError, match=rf"(?s){first.name} is missing.*{second.name} is truncated"):
        plan_of(REPO)


def test_a_mirror_without_range_requests_can_be_served_from_but_not_inspected(hub):
    hub.honours_ranges = False

    assert "ignores range requests" in refusal(REPO, headers_only=True)
    assert_is_ct_static(weights_of(REPO))


def test_a_cache_that_cannot_be_written_is_explained(hub, tmp_path):
    (tmp_path / "file").touch()

    assert "cannot be saved in the hub's cache" in refusal(REPO, cache_dir=tmp_path / "file")
