"""Reading each exporter's config."""

import copy
import json
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import CHECKPOINTS, NAMES
from exports import OUT, Draft, Q
from fp8_loaders.dialects.description import Dialect
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.plan.load_plan import plan_load
from fp8_server.model.families import read_config
from loading import plan_of, refusal

GROUP = "config_groups/group_0"
TORCHAO = "quant_type/default"


def put(config, path, value):
    *parents, key = path
    for parent in parents:
        config = config[parent]
    config[key] = value


@pytest.mark.parametrize("name", NAMES)
def test_an_exporters_own_output_loads_without_a_warning_or_a_skipped_tensor(name):
    plan = plan_of(CHECKPOINTS / name)

    assert (plan.warnings, plan.skipped) == ((), {})
    assert bool(plan.kv_scales) == ("-kv" in name)


def test_modelopt_is_recognised_by_its_own_file_alone(tmp_path):
    draft = Draft("modelopt-static-kv")
    del draft.config["quantization_config"]

    plan = plan_of(draft.save(tmp_path))
    assert plan.dialect == "ModelOpt" and len(plan.kv_scales) == 2
    assert all(product.scheme.static for product in plan.products())

    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(CheckpointError, match="is FP8, but nothing says how it was quantized"):
        plan_of(tmp_path)


def test_modelopt_may_give_each_layer_its_own_algorithm(tmp_path):
    draft = Draft("modelopt-static-kv")
    layers = {module: {"quant_algo": "FP8"} for module in draft.projections}
    draft.quantization.update(quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert all(product.scheme.static for product in plan_of(draft.save(tmp_path)).products())

    layers[Q]["quant_algo"] = "NVFP4"
    assert f"{Q}.quant_algo is 'NVFP4'" in refusal(draft.save(tmp_path))


def test_a_block_size_may_be_written_as_text(tmp_path):
    draft = Draft("ct-block")
    draft.quantization["config_groups"]["group_0"]["weights"]["block_structure"] = "128x128"

    assert {product.granularity for product in plan_of(draft.save(tmp_path)).products()} == {(128, 128)}


def test_a_compressed_tensors_group_may_target_attention(tmp_path):
    draft = Draft("ct-static-kv")
    group = {"targets": ["LlamaAttention"], "weights": None, "input_activations": draft.quantization["kv_cache_scheme"]}
    draft.quantization["config_groups"]["attention"] = group

    assert len(plan_of(draft.save(tmp_path)).kv_scales) == 2


@pytest.mark.parametrize(
    ("fixture", "path", "value", "named"),
    [
        ("ct-static", "quant_method", "awq", "awq"),
        ("ct-static", "quant_method", "gptq", "gptq"),
        ("ct-static", "quant_method", "bitsandbytes", "bitsandbytes"),
        ("hf-finegrained", "quant_method", "mxfp8", "mxfp8"),
        ("hf-finegrained", "expert_dtype", "fp4", "fp4"),
        ("hf-finegrained", "weight_block_size", [128], "weight_block_size"),
        ("hf-finegrained", "activation_scheme", "sometimes", "sometimes"),
        ("hf-fbgemm", "activation_scale_ub", -1, "activation_scale_ub"),
        ("ct-static", f"{GROUP}/weights/type", "int", "int8"),
        ("ct-static", f"{GROUP}/input_activations/type", "int", "int8"),
        ("ct-static", f"{GROUP}/weights/num_bits", 4, "float4"),
        ("ct-block", f"{GROUP}/weights/scale_dtype", "torch.uint8", "MXFP8"),
        ("ct-static", f"{GROUP}/weights/symmetric", False, "Zero points"),
        ("ct-static", f"{GROUP}/output_activations", {"num_bits": 8}, "output_activations"),
        ("ct-block", f"{GROUP}/input_activations/dynamic", False, "must be per tensor"),
        ("ct-static", f"{GROUP}/targets", ["re:("], "not a regular expression"),
        ("ct-static", "format", "pack-quantized", "pack-quantized"),
        ("ct-static", "transform_config", {"config_groups": {"R1": {}}}, "Rotations"),
        ("ct-static", "transform_config", {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}, "Rotations"),
        ("ct-static", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("ct-static-kv", "kv_cache_scheme/type", "int", "kv_cache_scheme is int8"),
        ("modelopt-static-kv", "quant_algo", "NVFP4", "NVFP4"),
        ("modelopt-mxfp8", "quant_algo", "MXFP4", "MXFP4"),
        ("modelopt-mxfp8", "quant_algo", "W4A8_MXFP4_FP8", "W4A8_MXFP4_FP8"),
        ("modelopt-mxfp8", "group_size", 16, "In MXFP8 it must be 32"),
        ("ct-mxfp8", f"{GROUP}/weights/num_bits", 4, "float4"),
        ("ct-mxfp8", f"{GROUP}/input_activations/num_bits", 4, "float4"),
        ("ct-mxfp8", f"{GROUP}/weights/group_size", 64, "In MXFP8 it must be 32"),
        ("ct-mxfp8", f"{GROUP}/input_activations/scale_dtype", None, "weights and activations alike"),
        ("ct-mxfp8", f"{GROUP}/input_activations/dynamic", False, "computes its input scales"),
        ("ct-static-kv", "kv_cache_scheme/scale_dtype", "torch.uint8", "A cache in MXFP8"),
        ("modelopt-static-kv", "kv_cache_quant_algo", "INT8", "INT8"),
        ("modelopt-static-kv", "kv_cache_scheme/type", "int", "kv_cache_scheme"),
        ("quark-static-kv", "global_quant_config/weight/dtype", "int4", "int4"),
        ("quark-static-kv", "global_quant_config/weight/scale_format", "e8m0", "MXFP8"),
        ("quark-static-kv", "layer_quant_config/*k_proj/output_tensors/dtype", "fp8_e5m2", "e4m3 KV scales"),
        ("quark-static-kv", "export/weight_format", "fake_quantized", "fake_quantized"),
        ("torchao-dynamic", f"{TORCHAO}/_type", "Int4WeightOnlyConfig", "Int4WeightOnlyConfig"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, fixture, path, value, named):
    draft = Draft(fixture)
    put(draft.quantization, path.split("/"), value)

    assert named in refusal(draft.save(tmp_path))


def test_rotations_that_are_merged_into_the_weights_are_accepted(tmp_path):
    draft = Draft("ct-static")
    uses = [{"location": "weight_output", "targets": ["re:.*o_proj"]}, {"location": "weight_input", "inverse": True}]
    draft.quantization["transform_config"] = {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}

    assert plan_of(draft.save(tmp_path)).warnings == ()


def test_fp8_over_4_bit_experts_is_refused(tmp_path):
    draft = Draft("hf-finegrained")
    draft.config["expert_dtype"] = "fp4"

    assert "expert_dtype is 'fp4'" in refusal(draft.save(tmp_path))


def test_torchaos_lower_bound_is_refused_and_its_upper_bound_is_kept(tmp_path):
    draft = Draft("torchao-dynamic")
    entry = draft.metadata[f"{OUT}.weight"]

    draft.metadata[f"{OUT}.weight"] = entry.replace('"hp_value_ub": null', '"hp_value_ub": 100.0')
    assert plan_of(draft.save(tmp_path)).linears["model.layers.0.output"][0].scheme.upper_bound == 100

    draft.metadata[f"{OUT}.weight"] = entry.replace('"hp_value_lb": null', '"hp_value_lb": 0.1')
    assert "hp_value_lb is 0.1" in refusal(draft.save(tmp_path))


@pytest.mark.parametrize(
    ("entry", "module", "covered"),
    [
        ("model.layers.0.mlp.gate", "model.layers.0.mlp.gate_proj", False),
        ("re:.*gate$", "model.layers.0.mlp.gate_proj", False),
        ("model.layers.1", "model.layers.10.mlp.up_proj", False),
        ("model.layers.1", "model.layers.1.mlp.up_proj", True),
    ],
)
def test_an_ignore_entry_covers_whole_components_only(entry, module, covered):
    assert Dialect("any", ignore=(entry,)).ignores(module) == covered


@pytest.mark.parametrize(
    "entry",
    [
        "0.self_attn.o_proj",
        r"re:.*0\.self_attn\.o_proj$",
        "*.0.*o_proj",
        f"language_model.{OUT}",
        "model.language_model.layers.0.self_attn.o_proj",
    ],
)
def test_an_ignore_entry_is_understood_however_it_is_written(tmp_path, entry):
    draft = Draft("hf-fbgemm")
    draft.quantization["modules_to_not_convert"] = [entry]

    assert plan_of(draft.save(tmp_path)).warnings == ()


def test_stored_dtypes_win_over_a_wrong_ignore_list_with_a_warning(tmp_path):
    draft = Draft("hf-fbgemm")
    draft.quantization["modules_to_not_convert"] = [Q]

    plan = plan_of(draft.save(tmp_path))

    assert plan.linears["model.layers.0.qkv"][0].scheme and not plan.linears["model.layers.0.output"][0].scheme
    assert Q in plan.warnings[0] and OUT in plan.warnings[1]


def test_declared_kv_scales_that_are_not_stored_are_reported(tmp_path):
    draft = Draft("ct-static-kv")
    draft.tensors = {name: t for name, t in draft.tensors.items() if not name.endswith(("k_scale", "v_scale"))}

    assert "declares KV scales" in plan_of(draft.save(tmp_path)).warnings[0]


def test_the_quantize_option_is_checked_against_the_checkpoint():
    assert plan_of(CHECKPOINTS / "ct-static", "compressed-tensors").dialect == "compressed-tensors"
    assert "is fbgemm_fp8" in refusal(CHECKPOINTS / "hf-fbgemm", quantize="compressed-tensors")
    assert "'awq'" in refusal(CHECKPOINTS / "base-bf16", quantize="awq")


@cache
def key_paths(name):
    def walk(value, path):
        for key, child in value.items() if isinstance(value, dict) else ():
            yield (*path, key)
            yield from walk(child, (*path, key))

    return list(walk(json.loads((CHECKPOINTS / name / "config.json").read_text()), ()))


JUNK = st.sampled_from([None, True, 0, -1, 3, 1.5, 10**400, float("nan"), "", "x", [], [0], ["x"], [[]], {}, {"x": 1}])


@settings(max_examples=400)
@given(st.sampled_from(NAMES), st.data(), JUNK)
def test_any_value_under_any_config_key_is_accepted_or_refused_but_never_a_crash(name, data, junk):
    checkpoint = open_checkpoint(CHECKPOINTS / name)
    config = copy.deepcopy(checkpoint.config)
    put(config, data.draw(st.sampled_from(key_paths(name))), junk)

    with suppress(CheckpointError):
        plan_load(replace(checkpoint, config=config), read_config(config).layout())
