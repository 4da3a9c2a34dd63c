"""What is loaded is one checkpoint, whole and sound, or the load is refused."""

import hashlib
import os
import shutil

import pytest
import torch

from checkpoints import CHECKPOINTS
from exports import Draft, Q
from fp8.numbers.formats import FP8_DTYPES
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files import digests, reader
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.values import holds_nan
from fp8_loaders.fingerprint import fingerprint
from fp8_loaders.load import load_weights
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from loading import plan_of, raw, refusal, weights_of
from mock_hub import REPO

CPU = torch.device("cpu")
WEIGHTS = "model.safetensors"
NORM = "model.norm.weight"


def flip(path, offset=-1):
    """Changes one bit in place, and puts the time of modification back."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    flip(shutil.copy2(path, path.with_name("new")))
    path.with_name("new").replace(path)


@pytest.mark.parametrize("change", [flip, rename_over])
@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("while_reading", [False, True])
def test_a_file_that_changes_during_a_load_is_refused(tmp_path, monkeypatch, change, name, while_reading):
    plan = plan_of(Draft("ct-static").save(tmp_path))
    pending = [tmp_path / name]
    read = reader._read
    monkeypatch.setattr(reader, "THREADS", 1)
    monkeypatch.setattr(reader, "_read", lambda *args: (read(*args), pending and change(pending.pop())))
    if not while_reading:
        change(pending.pop())

    with pytest.raises(CheckpointError, match=f"{name} changed while the model was read"):
        load_weights(plan, CPU, torch.bfloat16)


def test_quantize_writes_nothing_if_its_input_changes(tmp_path):
    source = Draft().save(tmp_path / "in")

    def track(items, label):
        rename_over(source / WEIGHTS)
        return items

    with pytest.raises(CheckpointError, match="changed while"):
        quantize_checkpoint(QuantizeOptions(str(source), tmp_path / "out", "dynamic"), track)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize("way", ["online", "offline", "as a folder"])
def test_a_rotten_byte_in_the_cache_is_refused_and_the_cure_works(hub, monkeypatch, name, way):
    monkeypatch.setattr(digests, "PIECE_BYTES", 100_000)
    weights_of(REPO)
    snapshot = open_checkpoint(REPO).folder
    blob = (snapshot / name).resolve()
    flip(blob)
    hub.interfere = lambda path: way == "offline" and (503, {})

    with pytest.raises(CheckpointError, match=f"{name} is damaged.*SHA-256.*Delete {blob}"):
        weights_of(snapshot if way == "as a folder" else REPO)
    hub.interfere = lambda path: None
    blob.unlink()
    assert weights_of(REPO).linears


def test_a_cache_without_links_is_checked_against_the_hubs_listing(hub, tmp_path):
    weights_of(REPO)
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    assert weights_of(REPO, cache_dir=tmp_path / "copy").linears
    flip(open_checkpoint(REPO, cache_dir=tmp_path / "copy").folder / WEIGHTS)

    with pytest.raises(CheckpointError, match="SHA-256"):
        weights_of(REPO, cache_dir=tmp_path / "copy")


def test_a_sound_files_sha256_is_computed_once(hub, monkeypatch):
    weights_of(REPO)
    monkeypatch.setattr(digests, "hashlib", None)

    assert weights_of(REPO).linears


def test_a_small_file_is_checked_against_gits_digest(tmp_path):
    config = Draft().save(tmp_path / "model") / "config.json"
    (tmp_path / "blobs").mkdir()
    content = config.read_bytes()
    blob = config.rename(tmp_path / "blobs" / hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest())
    config.symlink_to(blob)
    assert plan_of(config.parent).linears

    blob.write_bytes(content.replace(b"silu", b"gelu"))
    assert "config.json is damaged" in refusal(config.parent)


def test_scales_that_came_by_range_must_be_those_of_the_downloaded_file(hub, tmp_path):
    draft = Draft("ct-static")
    hub.add(REPO, draft.save(tmp_path / "model"))
    plan = plan_of(REPO)
    draft.tensors[f"{Q}.weight_scale"] *= 2
    draft.save(tmp_path / "model")

    with pytest.raises(CheckpointError, match="two different versions"):
        load_weights(plan, CPU, torch.bfloat16)


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_exactly_the_codes_that_are_not_finite_are_found(dtype, device):
    for byte in range(256):
        codes = torch.tensor([0x01, byte, 0xF0], dtype=torch.uint8).view(dtype)
        assert holds_nan(codes.to(device)) == (not codes.float().isfinite().all())


@pytest.mark.parametrize(
    ("name", "tensor", "quantize"),
    [
        ("experts/qwen3-moe-block", "model.layers.1.mlp.experts.2.up_proj.weight", None),
        ("ct-static", NORM, None),
        ("base-bf16", f"{Q}.weight", None),
        ("base-bf16", f"{Q}.weight", "fp8"),
    ],
)
def test_one_nan_is_refused_by_its_tensors_name(tmp_path, device, name, tensor, quantize):
    draft = Draft(name)
    draft.tensors[tensor].view(torch.uint8).view(-1)[10:12] = 0xFF

    with pytest.raises(CheckpointError, match=f"^{tensor} holds NaN"):
        weights_of(draft.save(tmp_path), device, torch.bfloat16, quantize=quantize)


def test_a_nan_code_is_not_converted(tmp_path):
    draft = Draft("autofp8-static-kv")
    raw(draft.tensors[f"{Q}.weight"])[3, 3] = 0x7F

    with pytest.raises(CheckpointError, match=f"{Q}.weight holds NaN"):
        quantize_checkpoint(QuantizeOptions(str(draft.save(tmp_path / "in")), tmp_path / "out"))


@pytest.mark.parametrize("from_hub", [False, True])
def test_a_tied_copy_must_be_equal_in_every_row(hub, tmp_path, from_hub):
    draft = Draft()
    draft.tensors["lm_head.weight"] = draft.tensors["model.embed_tokens.weight"].clone()
    hub.add("acme/equal", draft.save(tmp_path / "equal"))
    draft.tensors["lm_head.weight"][77] *= 2
    hub.add("acme/unequal", draft.save(tmp_path / "unequal"))

    assert weights_of("acme/equal" if from_hub else tmp_path / "equal").linears
    with pytest.raises(CheckpointError, match="Set tie_word_embeddings to false"):
        weights_of("acme/unequal" if from_hub else tmp_path / "unequal")


def test_the_fingerprint_follows_every_tensor_and_not_the_files_layout(tmp_path, device):
    def fingerprint_of(folder, device=device):
        plan = plan_of(folder)
        return fingerprint(plan, load_weights(plan, device, torch.bfloat16))

    found = [fingerprint_of(CHECKPOINTS / "ct-static-kv", CPU)]
    assert fingerprint_of(Draft("ct-static-kv").save(tmp_path / "shards", shards=3)) == found[0]
    for name in (NORM, f"{Q}.weight", f"{Q}.weight_scale", f"{Q}.input_scale", "model.layers.1.self_attn.v_scale"):
        draft = Draft("ct-static-kv")
        raw(draft.tensors[name].view(-1))[0] ^= 1
        found.append(fingerprint_of(draft.save(tmp_path / name)))

    assert len(set(found)) == len(found)
