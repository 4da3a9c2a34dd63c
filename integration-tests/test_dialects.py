"""Each dialect, served by hub id from a hub on loopback, against its exporter's log-probabilities."""

import pytest
import torch

from checkpoints import CHECKPOINTS, FULL_LIMIT, expected, relative_error
from mock_hub import MockHub
from numerics import slow_except

# One for each exporter. tests/server/model/test_dialect_logits.py covers every scheme of each.
DIALECTS = {
    "ct-static-kv": "compressed-tensors",
    "autofp8-static-kv": "fp8 (per tensor)",
    "hf-finegrained": "fp8 (block)",
    "hf-fbgemm": "fbgemm_fp8",
    "modelopt-static-kv": "ModelOpt",
    "quark-static-kv": "Quark",
    "torchao-dynamic": "torchao",
}


@pytest.mark.parametrize("name", slow_except(DIALECTS, "ct-static-kv"))
def test_a_dialect_served_by_hub_id_gives_its_exporters_logprobs(start_server, tmp_path, name):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    with MockHub() as hub:
        commit = hub.add(f"acme/{name}", CHECKPOINTS / name, token="hf_secret")
        server = start_server(
            *("--model-id", f"acme/{name}", "--dtype", str(dtype).removeprefix("torch.")),
            # AutoFP8 stores a KV scale that its own forward pass does not apply.
            *("--kv-cache-dtype", "model" if name == "autofp8-static-kv" else "auto"),
            *("--max-batch-total-tokens", 1024, "--max-batch-size", 2),
            env=hub.environment | {"HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": "hf_secret"},
        )
    ids, logits = expected(name)["input_ids"], expected(name)["logits"][:-1].float()

    reply = server.ok("/v1/completions", {"prompt": ids.tolist(), "max_tokens": 1, "echo": True, "logprobs": 0})

    served = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)])
    wanted = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    # A log-probability is a difference of logits, so it gets twice their limit. Quark rounds keys before RoPE.
    assert relative_error(served, wanted) < 2 * FULL_LIMIT[torch.bfloat16 if name == "quark-static-kv" else dtype]
    info = server.ok("/info")
    assert (info["model_sha"], info["engine"]["dialect"]) == (commit, DIALECTS[name])
    assert DIALECTS[name] in server.log and "hf_secret" not in server.log
    assert "expected.safetensors" not in hub.whole_files()
