"""Public checkpoints of each dialect. Needs `--hub`, the network, about 45 GB of disk, and memory for an 8B model."""

import pytest
from huggingface_hub import snapshot_download

PUBLIC_CHECKPOINTS = {
    "RedHatAI/Llama-3.2-1B-Instruct-FP8": "compressed-tensors",
    "RedHatAI/Llama-3.2-1B-Instruct-FP8-dynamic": "compressed-tensors",
    "RedHatAI/Qwen2-0.5B-Instruct-FP8": "fp8 (per tensor)",
    "Qwen/Qwen3-0.6B-FP8": "fp8 (block)",
    "nm-testing/Meta-Llama-3-8B-Instruct-FBGEMM-nonuniform": "fbgemm_fp8",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "ModelOpt",
    "amd/Llama-3.1-8B-Instruct-FP8-KV-Quark-test": "Quark",
    "pytorch/Qwen3-8B-FP8": "torchao",
}
PROMPT = "The capital of Germany is Berlin. The capital of Italy is Rome. The capital of France is"


@pytest.mark.hub
@pytest.mark.parametrize("repo", PUBLIC_CHECKPOINTS)
def test_a_public_checkpoint_is_recognised_and_answers_sensibly(start_server, repo):
    # Downloaded first, as that may take longer than a server is given to start.
    snapshot_download(repo, allow_patterns=["model*.safetensors"])
    server = start_server("--model-id", repo, "--max-total-tokens", 256, "--max-batch-total-tokens", 1024)

    reply = server.ok("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 4}})

    assert server.ok("/info")["engine"]["dialect"] == PUBLIC_CHECKPOINTS[repo]
    assert "Paris" in reply["generated_text"]
