"""MXFP8 beyond the logits of the exporters' own files, which test_dialect_logits.py compares."""

import pytest
import torch

from checkpoints import CHECKPOINTS, expected, relative_error
from exports import SPARSE, Draft, Q, draft_of, random_model
from fp8_server import LLM
from loading import plan_of, refusal, weights_of

IDS = expected("base-bf16")["input_ids"].tolist()


def logits(folder, **options):
    with LLM(folder, device="cpu", dtype="float32", max_batch_size=1, **options) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize("name", ["ct-mxfp8", "modelopt-mxfp8"])
def test_each_exponent_becomes_exactly_its_power_of_two(name):
    exponents = Draft(name).tensors["model.layers.0.mlp.down_proj.weight_scale"]

    (down,) = weights_of(CHECKPOINTS / name).linears["model.layers.0.down"]

    assert down.weight.scale.tolist() == [[2.0 ** (byte - 127) for byte in row] for row in exponents.tolist()]
    assert (down.activations, down.power_of_two) == ((1, 32), True)


def test_activations_are_rounded_as_the_exporter_rounds_them():
    wanted = expected("ct-mxfp8")
    error = relative_error(logits(CHECKPOINTS / "ct-mxfp8"), wanted["logits"])

    assert error < relative_error(wanted["logits_weight_only"], wanted["logits"]) / 4


def test_without_input_activations_only_the_weights_are_mxfp8(tmp_path):
    draft = Draft("ct-mxfp8")
    draft.quantization["config_groups"]["group_0"]["input_activations"] = None

    assert relative_error(logits(draft.save(tmp_path)), expected("ct-mxfp8")["logits_weight_only"]) < 0.001


def test_the_least_exponent_stands_for_zeros_and_the_greatest_is_nan(tmp_path):
    draft = Draft("modelopt-mxfp8")
    draft.tensors[f"{Q}.weight_scale"][0] = 0
    assert logits(draft.save(tmp_path)).isfinite().all()

    draft.tensors[f"{Q}.weight_scale"][0] = 255
    assert f"{Q}.weight_scale holds nan" in refusal(draft.save(tmp_path))


def test_experts_in_mxfp8_give_transformers_logits(tmp_path):
    model = random_model("qwen3_moe", num_key_value_heads=2, **SPARSE | {"moe_intermediate_size": 64})
    draft = draft_of(model, tmp_path / "source")
    for module in draft.projections:
        draft.quantize(module, (1, 32), power_of_two=True)
        draft.tensors[f"{module}.weight_scale"] = (draft.tensors[f"{module}.weight_scale"].log2() + 127).byte()
    draft.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
    folder = draft.save(tmp_path / "mxfp8")
    del draft.config["quantization_config"]
    draft.tensors = {name: tensor.float() for name, tensor in draft.real.items()}
    wanted = type(model).from_pretrained(draft.save(tmp_path / "dequantized"))(torch.tensor([IDS])).logits[0]

    assert plan_of(folder).linears["model.layers.0.gate_up"][0].granularity == (1, 32)
    assert relative_error(logits(folder, weight_only=True), wanted) < 0.001
