"""Damaged files get one message with file, cause and cure. Ordinary files work however they were saved."""

import json
import os
import pickle
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS
from exports import Draft
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.tokenizer import load_tokenizer
from loading import plan_of, refusal, weights_of

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 930000\n"


@pytest.fixture
def folder(tmp_path):
    return Draft("modelopt-static-kv").save(tmp_path / "modèle [1]", shards=2)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def with_header(content, change):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    change(header[max(header)])
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + content[end:]


def shift(entry):
    entry["data_offsets"] = [offset + 2 for offset in entry["data_offsets"]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content[:100], "is truncated"),
        (lambda content: content[:3], "is truncated"),
        (lambda content: b"", "is truncated"),
        (lambda content: content + b"\0", "is damaged"),
        (lambda content: LFS_POINTER, "git lfs pull"),
        (lambda content: (2**40).to_bytes(8, "little") + content[8:], "claims a header of 1099511627776 bytes"),
        (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "is not a safetensors file"),
        (lambda content: content[:8] + b"?" + content[9:], "is not valid JSON"),
        (lambda content: with_header(content, lambda entry: entry.update(shape=[7])), "do not agree"),
        (lambda content: with_header(content, lambda entry: entry.pop("dtype")), "do not agree"),
        (lambda content: with_header(content, shift), "overlaps another tensor or leaves a gap"),
    ],
)
def test_a_damaged_shard_is_named_with_its_cause(folder, damage, cause):
    edit(folder / SECOND, damage)

    problem = refusal(folder)

    assert SECOND in problem and cause in problem


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.symlink_to("gone"), "is a link to a file that is gone"),
        (lambda path: path.mkdir(), "is not a regular file"),
        (os.mkfifo, "is not a regular file"),
    ],
)
def test_a_missing_shard_is_named(folder, replace, cause):
    (folder / SECOND).unlink()
    replace(folder / SECOND)

    assert f"{SECOND} {cause}" in refusal(folder)


def test_every_bad_shard_and_the_bad_scheme_are_reported_together(folder):
    (folder / FIRST).unlink()
    (folder / SECOND).write_bytes(LFS_POINTER)
    edit(folder / "config.json", lambda content: content.replace(b'"FP8"', b'"NVFP4"'))

    with pytest.raises(CheckpointError, match=rf"(?s)3 problems.*{FIRST}.*{SECOND}.*NVFP4"):
        plan_of(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_may_not_point_outside_the_folder_even_at_a_good_shard(folder, absolute):
    outside = (folder / SECOND).rename(folder.parent / SECOND)
    target = str(outside) if absolute else f"../{SECOND}"
    edit(folder / INDEX, lambda content: content.replace(SECOND.encode(), target.encode()))

    assert "points outside the model's folder" in refusal(folder)


def test_a_tensor_in_two_shards_is_refused(folder):
    save_file({"model.norm.weight": torch.ones(256)}, folder / "extra.safetensors")
    edit(folder / INDEX, lambda content: content.replace(b'_map": {', b'_map": {"x": "extra.safetensors", '))

    assert "model.norm.weight is stored in both" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("pytorch_model.bin", "pytorch_model.bin is a pickle"),
        ("consolidated.safetensors", "Mistral's native layout"),
        (FIRST, f"{INDEX} is missing"),
        ("expected.safetensors", "model.safetensors is missing"),
    ],
)
def test_a_folder_without_usable_weights_says_what_it_holds(folder, file, cause):
    for weights in list(folder.glob("model*")):
        weights.unlink()
    (folder / file).write_bytes(b"never read")

    assert cause in refusal(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "not valid JSON"), (b"[" * 100_000, "not valid JSON"), (b"[]", "JSON object"), (LFS_POINTER, "Git LFS")],
    ids=["empty", "deep", "list", "pointer"],
)
def test_a_bad_json_file_is_named(folder, file, content, cause):
    (folder / file).write_bytes(content)

    problem = refusal(folder)

    assert file in problem and cause in problem


def test_a_wrong_path_is_explained(folder):
    assert "has no config.json" in refusal(folder.parent)
    assert "is not a folder" in refusal(folder / FIRST)
    assert "neither a folder nor a hub id" in refusal(folder / "typo")
    assert "neither a folder nor a hub id" in refusal("x" * 5000)
    assert "is empty" in refusal("")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_saved_on_windows_reads_the_same(folder, encoding):
    edit(folder / "config.json", lambda content: content.replace(b'"quantization_config"', b'"unread"'))
    before = plan_of(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=2).replace("\n", "\r\n").encode(encoding))

    after = plan_of(folder)

    assert (after.dialect, after.tensors, after.checkpoint.eos_token_ids) == ("ModelOpt", before.tensors, (258,))


def test_links_to_blobs_elsewhere_and_unrelated_files_do_no_harm(folder):
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(folder.parent / f"blob{number}")
        path.symlink_to(f"../blob{number}")
    for unrelated in ("expected.safetensors", "consolidated.safetensors", "pytorch_model.bin", f"._{FIRST}"):
        (folder / unrelated).write_bytes(b"never read")

    assert len(weights_of(folder).linears) == 8


def test_a_single_file_wins_over_an_index_left_behind(folder):
    (folder / FIRST).unlink()

    assert plan_of(Draft("ct-static").save(folder)).dialect == "compressed-tensors"


@pytest.mark.parametrize(
    ("generation", "config", "wanted"),
    [([258, 257], 2, (258, 257, 2)), (None, [5, 5], (5, 258)), (0, None, (0, 258)), (None, None, (258,))],
)
def test_eos_ids_come_from_both_configs_and_the_tokenizer(folder, generation, config, wanted):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": config}))

    assert open_checkpoint(folder).eos_token_ids == wanted


def test_an_error_with_many_problems_stays_short_and_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(CheckpointError(*(f"tensor {number}\n" for number in range(500)))))

    assert len(error.problems) == 500
    assert len(str(error).splitlines()) == 14 and "lists the other 488" in str(error)


@settings(max_examples=150)
@given(st.integers(0, 5000), st.sampled_from(b'09-.e"[]{},: \0\xff'))
def test_any_wrong_byte_in_a_header_is_harmless_or_refused_but_never_a_crash(tmp_path_factory, position, byte):
    source, folder = CHECKPOINTS / "ct-static-kv", tmp_path_factory.getbasetemp() / "wrong-byte"
    content = bytearray((source / "model.safetensors").read_bytes())
    content[position] = byte
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    (folder / "model.safetensors").write_bytes(content)

    with suppress(CheckpointError):
        weights_of(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize("depth", [900, 200_000])
def test_every_json_file_may_be_utf_16_and_none_may_be_nested_without_end(folder, file, depth):
    def read():
        return open_checkpoint(folder).eos_token_ids, load_tokenizer(folder).encode("a<|im_end|>").ids

    text = (folder / file).read_text()
    (folder / file).write_text(text, "utf-16")
    assert read() == ((258,), [97, 258])

    (folder / file).write_text(text.replace("{", '{"deep": ' + "[" * depth + "]" * depth + ",", 1))
    with pytest.raises(CheckpointError, match=file):
        read()


@pytest.mark.parametrize("listed", [[], {"x": {}}, {"300": 5}, {"300": {"content": 5}}])
def test_malformed_added_tokens_are_named(folder, listed):
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))

    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json: added_tokens_decoder"):
        load_tokenizer(folder)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(("token", "wanted"), [({"content": "<|im_start|>"}, 257), ("a", 97)])
def test_the_tokenizers_eos_token_may_be_any_of_its_tokens(folder, file, token, wanted):
    (folder / "tokenizer_config.json").unlink()
    (folder / file).write_text(json.dumps({"eos_token": token}))

    assert open_checkpoint(folder).eos_token_ids == (258, wanted)
