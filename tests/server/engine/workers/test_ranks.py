"""Real ranks, in processes of their own, against one rank."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import heads
from checkpoints import CHECKPOINTS, EXPERT_NAMES, FULL_LIMIT, WEIGHT_ONLY_LIMIT, expected, relative_error
from exports import HYBRID, ROW, SPARSE, Draft, draft_of, random_model
from fp8_server import LLM
from latent_models import latent_model
from numerics import ON_GPU
from small_models import MODELS, small_model

IDS = expected("base-bf16")["input_ids"].tolist()
SCRIPT = Path(__file__).parents[3] / "support/run_rank.py"
STORED = ["ct-static-kv", "ct-dynamic-ignore", "ct-block", "ct-w8a16-kv-head", *EXPERT_NAMES]
CASES = {name.rpartition("/")[2]: {"model_id": str(CHECKPOINTS / name)} for name in STORED}
CASES["quantized-at-load"] = {"model_id": str(CHECKPOINTS / "base-bf16"), "quantize": "fp8"}
CASES["weight-only"] = {"model_id": str(CHECKPOINTS / "hf-finegrained"), "weight_only": True}


def made_here(folder):
    """Models whose weights are fused on disk, have biases, or have a bound that their activations reach."""
    draft_of(random_model("phi3", num_key_value_heads=2), folder / "phi3")
    draft_of(random_model("llama", attention_bias=True, mlp_bias=True), folder / "biases")
    bounded = Draft()
    for module in bounded.projections:
        bounded.quantize(module, ROW)
    bounded.quantization.update(quant_method="fbgemm_fp8", activation_scale_ub=3.0)
    bounded.save(folder / "bounded")
    return {name: {"model_id": str(folder / name), "max_total_tokens": 128} for name in ("phi3", "biases", "bounded")}


def assert_ranks_match_one(folder, size, cases, device, dtype):
    """Returns how many graphs each case recorded."""
    cases = {
        name: case | {"device": device, "dtype": str(dtype).removeprefix("torch.")} for name, case in cases.items()
    }
    (folder / "cases.json").write_text(json.dumps([IDS, cases]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, SCRIPT, folder, str(n), str(size)], env=environment) for n in range(size)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    graphs = []
    for name, case in cases.items():
        logits, decoded, recorded = torch.load(folder / f"{name}.pt")
        tokens, logprobs = zip(*decoded, strict=True)
        with LLM(case.pop("model_id"), **case, max_batch_size=2, max_batch_total_tokens=512) as alone:
            wanted, continued = alone.logits(IDS), alone.logits([*IDS[:40], *tokens])[39:-1].log_softmax(1)
        exact = name in ("weight-only", "phi3", "biases", "next", *MODELS)
        assert relative_error(logits, wanted) < (WEIGHT_ONLY_LIMIT if exact else FULL_LIMIT)[dtype], name
        # A decode step that read a wrong page or head would be off by several units.
        assert logprobs == pytest.approx(continued[range(len(tokens)), tokens].tolist(), abs=0.25), name
        graphs.append(recorded)
    return graphs


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_over_gloo_match_one_rank(tmp_path, size):
    assert_ranks_match_one(tmp_path, size, CASES | made_here(tmp_path), "cpu", torch.float32)


def test_two_ranks_of_a_model_with_recurrent_layers_match_one(tmp_path):
    sizes = HYBRID | SPARSE | {"num_key_value_heads": 1, "shared_expert_intermediate_size": 48}
    draft_of(random_model("qwen3_next", **sizes), tmp_path / "next")
    cases = {"next": {"model_id": str(tmp_path / "next"), "max_total_tokens": 128}}
    cases["weight-only"] = {"model_id": str(CHECKPOINTS / "families/qwen3_5_moe"), "weight_only": True}
    cases["qwen3.5"] = {"model_id": str(CHECKPOINTS / "families/qwen3_5_moe")}

    assert_ranks_match_one(tmp_path, 2, cases, "cpu", torch.float32)


@pytest.mark.slow
def test_two_ranks_of_each_family_match_one(tmp_path):
    cases = {name: {"model_id": str(draft_of(small_model(name), tmp_path / name).source)} for name in MODELS}

    assert_ranks_match_one(tmp_path, 2, cases, "cpu", torch.float32)


@pytest.mark.slow
def test_two_ranks_of_models_with_latent_attention_match_one(tmp_path):
    draft_of(latent_model("deepseek-v3-plain-queries"), tmp_path / "biases")
    cases = {"biases": {"model_id": str(tmp_path / "biases")}}
    cases["weight-only"] = {"model_id": str(CHECKPOINTS / "families/glm_moe_dsa"), "weight_only": True}
    cases["glm"] = {"model_id": str(CHECKPOINTS / "families/glm_moe_dsa"), "kv_cache_dtype": "fp8_e4m3fn"}

    assert_ranks_match_one(tmp_path, 2, cases, "cpu", torch.float32)


@pytest.mark.slow
def test_all_ranks_verify_what_the_first_drafts(tmp_path):
    hybrid = {"model_id": str(CHECKPOINTS / "families/qwen3_5_moe"), "speculate": 3, "fixed_drafts": True}
    dense = hybrid | CASES["ct-static-kv"]
    cases = {drafter: hybrid | {"drafter": drafter} for drafter in ("ngram", "mtp")}
    cases |= {"dense": dense | {"drafter": "ngram"}, "model": dense | {"drafter": dense["model_id"]}}
    draft_of(heads.target_model(), tmp_path / "target")
    for name in ("eagle3", "dflash-options"):
        drafter = heads.write_drafter(name, tmp_path / name)
        cases[name] = hybrid | {"model_id": str(tmp_path / "target"), "drafter": drafter, "max_total_tokens": 128}

    assert_ranks_match_one(tmp_path, 2, cases, "cpu", torch.float32)


@ON_GPU
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "qwen3-moe-block", "mixtral-static"])
def test_two_ranks_can_share_a_gpu_over_gloo(tmp_path, name):
    assert assert_ranks_match_one(tmp_path, 2, {name: CASES[name]}, "cuda:0", torch.bfloat16) == [0]


@ON_GPU
@pytest.mark.parametrize("name", ["ct-dynamic-ignore", "qwen3-moe-dynamic"])
def test_nccl_is_recorded_in_the_graphs(tmp_path, name):
    size = 2 if torch.cuda.device_count() > 1 else 1
    graphs = 2 + 16  # For decoding, and for steps with prompts.

    assert assert_ranks_match_one(tmp_path, size, {name: CASES[name]}, "cuda", torch.bfloat16) == [graphs]
