"""Mixtures of experts through the serving path, against transformers' forward pass."""

import json
import re

import pytest
import torch

from checkpoints import CHECKPOINTS, EXPERT_NAMES, FULL_LIMIT, WEIGHT_ONLY_LIMIT, expected, relative_error
from exports import Draft, draft_of, random_model
from fp8_loaders.files import reader
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.load import load_weights
from fp8_server import LLM
from fp8_server.cli.inspect import inspect
from fp8_server.engine.options import EngineOptions
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.planning import plan_model, shard_model
from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from loading import plan_of, refusal, weights_of

IDS = expected("base-bf16")["input_ids"].tolist()
STATIC, BLOCK = "experts/mixtral-static", "experts/qwen3-moe-block"
MIXTRAL_EXPERTS = "model.layers.0.block_sparse_moe.experts"
QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 9}),
    "qwen3-moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
    "qwen3-moe-every-other": ("qwen3_moe", QWEN | {"decoder_sparse_step": 2}),
    "qwen3-moe-dense-last": ("qwen3_moe", QWEN | {"mlp_only_layers": [1]}),
}


def logits(folder, **options):
    with LLM(folder, **{"device": "cpu", "dtype": "float32"} | options, max_batch_size=1) as llm:
        return llm.logits(IDS)


def build(name):
    model_type, settings = MODELS[name]
    return random_model(model_type, num_key_value_heads=2, max_position_embeddings=128, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_16_bit_experts_give_transformers_logits(tmp_path, name):
    model = build(name)
    draft_of(model, tmp_path / "model")

    assert relative_error(logits(tmp_path / "model"), model(torch.tensor([IDS])).logits[0]) < 1e-4


@pytest.mark.parametrize("name", EXPERT_NAMES)
def test_llmcompressors_checkpoints_meet_both_limits(name):
    wanted = expected(name)

    assert relative_error(logits(CHECKPOINTS / name), wanted["logits"]) < FULL_LIMIT[torch.float32]
    weights_alone = logits(CHECKPOINTS / name, weight_only=True)
    assert relative_error(weights_alone, wanted["logits_weight_only"]) < WEIGHT_ONLY_LIMIT[torch.float32]


def stacked(name):
    """A fixture in the layout that transformers holds experts in."""
    draft = Draft(name)
    roles = {"weight": "", "weight_scale": "_scale_inv", "input_scale": "_activation_scale"}
    parents = {key.partition(".experts.")[0] for key in draft.tensors if ".experts." in key}
    count = draft.config.get("num_experts") or draft.config["num_local_experts"]
    for parent, (role, suffix) in ((parent, role) for parent in parents for role in roles.items()):
        if f"{parent}.experts.0.up_proj.{role}" in draft.tensors:
            gate, up, down = (
                torch.stack([draft.tensors.pop(f"{parent}.experts.{n}.{kind}_proj.{role}") for n in range(count)])
                for kind in ("gate", "up", "down")
            )
            gate_up = gate[:, 0] if role == "input_scale" else torch.cat((gate, up), dim=1)
            draft.tensors |= {f"{parent}.experts.gate_up_proj{suffix}": gate_up}
            draft.tensors |= {f"{parent}.experts.down_proj{suffix}": down}
    draft.tensors = {key.replace("block_sparse_moe", "mlp"): tensor for key, tensor in draft.tensors.items()}
    draft.config["quantization_config"] = {"quant_method": "fp8"}
    draft.quantization.update({"activation_scheme": "static"} if name == STATIC else {"weight_block_size": [128, 128]})
    return draft


@pytest.mark.parametrize("name", [STATIC, BLOCK])
def test_stacked_tensors_load_as_those_of_single_experts_do(tmp_path, name):
    assert torch.equal(logits(stacked(name).save(tmp_path / "stacked")), logits(CHECKPOINTS / name))


def transposed(draft):
    """Qwen3-VL and Llama 4 store each expert's matrices, and their scales, as [in, out]."""
    draft.tensors = {name: each.mT if each.ndim == 3 else each for name, each in draft.tensors.items()}
    return draft


@pytest.mark.parametrize("name", [STATIC, BLOCK])
def test_transposed_stacks_load_alike_whole_in_small_pieces_and_by_rank(tmp_path, monkeypatch, name):
    folders = stacked(name).save(tmp_path / "stacked"), transposed(stacked(name)).save(tmp_path / "transposed")
    monkeypatch.setattr(reader, "PIECE_BYTES", 5000)

    assert torch.equal(*map(logits, folders))
    plans = (shard_model(plan_model(open_checkpoint(folder)), Shard(1, 2)).plan for folder in folders)
    wanted, actual = (load_weights(plan, torch.device("cpu"), torch.float32).linears for plan in plans)
    for group in ("model.layers.0.gate_up", "model.layers.0.down"):
        assert torch.equal(actual[group][0].weight.dequantize(), wanted[group][0].weight.dequantize())


def test_a_stack_whose_halves_meet_inside_a_block_is_refused(tmp_path):
    draft = stacked(BLOCK)
    draft.quantization["weight_block_size"] = [192, 128]

    with pytest.raises(ValueError, match="gate and up meet inside a block of 192 rows"):
        plan_of(draft.save(tmp_path / "model"))


def test_one_experts_own_input_scales_are_honoured_even_where_gate_and_up_differ(tmp_path):
    def changed(*modules):
        draft = Draft(STATIC)
        for module in modules:
            draft.tensors[f"{MIXTRAL_EXPERTS}.2.{module}.input_scale"] /= 64
        return draft.save(tmp_path / "-".join(modules))

    folders = [CHECKPOINTS / STATIC, changed("up_proj"), changed("gate_proj"), changed("gate_proj", "up_proj")]
    results = [logits(folder) for folder in [*folders, changed("down_proj")]]

    gate, up = weights_of(folders[1]).linears["model.layers.0.gate_up"]
    assert (gate.input_scale / up.input_scale).tolist() == [1, 1, 64, 1]
    assert all(relative_error(a, b) > 0.02 for n, a in enumerate(results) for b in results[:n])


def test_an_expert_without_its_input_scale_is_refused_at_load(tmp_path):
    draft = Draft(STATIC)
    del draft.tensors[f"{MIXTRAL_EXPERTS}.3.down_proj.input_scale"]

    assert "experts.3.w2.input_scale is missing" in refusal(draft.save(tmp_path / "model"))


def test_experts_of_one_layer_in_different_formats_are_refused(tmp_path):
    draft, module = Draft(BLOCK), "model.layers.1.mlp.experts.4.down_proj"
    draft.tensors[f"{module}.weight"] = draft.tensors[f"{module}.weight"].bfloat16()
    del draft.tensors[f"{module}.weight_scale"]

    assert f"{module} are not quantized in the same way" in refusal(draft.save(tmp_path / "model"))


def test_the_router_keeps_its_stored_precision(tmp_path):
    draft_of(build("mixtral"), tmp_path / "model")

    linears = weights_of(tmp_path / "model", dtype=torch.bfloat16, quantize="fp8").linears

    assert linears["model.layers.0.router"][0].weight.dtype == torch.float32
    assert linears["model.layers.0.down"][0].weight.data.dtype == torch.float8_e4m3fn


def test_inspect_names_the_experts_once(capsys):
    inspect(str(CHECKPOINTS / BLOCK), device="cpu")

    table = re.sub(r"\s+", " ", capsys.readouterr().out)
    assert "5 in a layer, of which each token uses 3" in table
    assert "experts' gate_proj, experts' up_proj, experts' down_proj in layers 0-1" in table
    assert "embeddings, norms, gate in layers 0-1" in table
    assert "Warning" not in table


@pytest.mark.parametrize(("name", "scheme"), [("mixtral", "static"), ("qwen3-moe", "dynamic"), ("qwen3-moe", "block")])
def test_experts_are_quantized_and_evaluated(tmp_path, name, scheme):
    source, out, text = tmp_path / "source", tmp_path / "out", tmp_path / "text.txt"
    draft_of(build(name), source)
    text.write_text(json.__doc__)
    sample = TextSample(text, window=64, max_tokens=256)

    quantize_checkpoint(QuantizeOptions(str(source), out, scheme, calibration=sample if scheme == "static" else None))
    report = evaluate_checkpoint(EvaluateOptions(EngineOptions(str(out)), str(source), sample))

    plan = plan_of(out)
    assert plan.warnings == ()
    assert [product.scheme for product in plan.linears["model.layers.1.router"]] == [None]
    experts = [layer["sqnr_db"] for layer in report["layers"] if ".experts.*." in layer["module"]]
    assert len(experts) == 6
    assert all(25 < sqnr < 34 for sqnr in experts)  # Two e4m3 roundings give about 28.6 dB.
    assert 0 < report["mean_kl"] < 0.05
    if scheme == "static":
        assert len(plan.linears["model.layers.1.down"][0].input_scales().unique()) > 1
        assert all(0.25 < scale["peak_ratio"] <= 1 for scale in report["scales"])
