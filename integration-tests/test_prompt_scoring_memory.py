"""Logits for a whole prompt can be larger than the model, so scoring must never hold them all."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from checkpoints import CHECKPOINTS

CONTEXT, VOCABULARY = 4096, 260 * 128
ALL_LOGITS_BYTES = CONTEXT * VOCABULARY * 4


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "ct-static", tmp_path / "model")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].repeat(128, 1)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def peak_bytes(process):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's peak memory from /proc")
def test_scoring_a_prompt_of_the_full_context_never_holds_all_its_logits(start_server, folder):
    server = start_server("--model-id", folder, "--device", "cpu", "--dtype", "float32", "--max-batch-size", 1)
    before = peak_bytes(server.engine)

    body = {"prompt": [index % 256 for index in range(CONTEXT - 1)], "max_tokens": 1, "echo": True, "logprobs": 1}
    (choice,) = server.ok("/v1/completions", body)["choices"]

    assert len(choice["logprobs"]["token_logprobs"]) == CONTEXT
    assert peak_bytes(server.engine) - before < ALL_LOGITS_BYTES
