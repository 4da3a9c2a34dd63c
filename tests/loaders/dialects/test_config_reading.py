"""Settings that are easy to pass over, and would then change the results without a word."""

import json
import re

import pytest
import torch

from exports import Draft, Q, fp8_arguments
from fp8_loaders.dialects.description import Dialect, Scheme
from fp8_server.model.summary import uses_fp8_cache
from loading import plan_of, weights_of

ORIGINAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
HELD = {original: held for held, original in ORIGINAL.items()}


def spelled(name, words):
    return ".".join(words.get(word, word) for word in name.split("."))


@pytest.mark.parametrize("stored", [ORIGINAL, HELD], ids=["original", "held"])
@pytest.mark.parametrize("targeted", [ORIGINAL, HELD], ids=["original", "held"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_group_finds_mixtrals_experts_under_either_spelling(tmp_path, stored, targeted, by_name):
    draft = Draft("experts/mixtral-static")
    kept = (name for name in draft.tensors if not (".experts." in name and name.endswith("input_scale")))
    draft.tensors = {spelled(name, stored): draft.tensors[name] for name in kept}
    names = {spelled(name.rpartition(".")[0], targeted) for name in draft.tensors if ".experts." in name}
    patterns = {rf"re:.*\.{name.split('.')[3]}\.experts\.\d+\.{name.split('.')[6]}$" for name in names}
    (linears,) = draft.quantization["config_groups"].values()
    experts = {"targets": sorted(names if by_name else patterns), "weights": linears["weights"]}
    draft.quantization["config_groups"]["experts"] = experts

    plan = plan_of(draft.save(tmp_path))

    served = {(bool(each.experts), each.scheme.activations) for each in plan.products() if each.scheme}
    assert served == {(True, None), (False, "tensor")} and plan.warnings == ()


def test_a_target_finds_a_multimodal_models_layer_under_either_prefix():
    scheme = Scheme("row", None)
    dialect = Dialect("", (("model.language_model.layers.0.mlp.up_proj", scheme),))

    assert dialect.scheme_of("language_model.model.layers.0.mlp.up_proj") is scheme
    assert dialect.scheme_of("language_model.model.layers.1.mlp.up_proj") is None


def test_a_glob_that_leaves_layers_out_may_name_the_multimodal_parent():
    dialect = Dialect("", ignore=("language_model.backbone.layers.4.mixer*",))

    assert dialect.ignores("language_model.backbone.layers.4.mixer.in_proj")
    assert not dialect.ignores("language_model.backbone.layers.41.mixer.in_proj")


@pytest.mark.parametrize("size", [{"group_size": 32}, {"config_groups": {"group_0": {"weights": {"group_size": 32}}}}])
def test_modelopts_group_size_is_the_side_of_its_blocks(tmp_path, size):
    draft = Draft()
    for module in draft.projections:
        draft.quantize(module, (32, 32))
        draft.tensors[f"{module}.weight_scale"] = draft.tensors[f"{module}.weight_scale"][:, None, :, None]
    draft.quantization.update(quant_method="modelopt", quant_algo="FP8_PB_WO", **size)

    (qkv,) = weights_of(draft.save(tmp_path)).linears["model.layers.0.qkv"]

    assert torch.equal(qkv.weight.dequantize(torch.float64)[:256], draft.real[f"{Q}.weight"])


@pytest.mark.parametrize("only_in_sidecar", [False, True])
def test_modelopts_fp8_cache_without_stored_scales_has_scales_of_one(tmp_path, only_in_sidecar):
    draft = Draft("modelopt-static-kv")
    draft.tensors = {name: t for name, t in draft.tensors.items() if not name.endswith(("k_scale", "v_scale"))}
    if only_in_sidecar:
        del draft.quantization["kv_cache_scheme"]

    plan = plan_of(draft.save(tmp_path))

    assert uses_fp8_cache(plan, "auto") and plan.warnings == ()
    assert [each.key.tolist() + each.value.tolist() for each in plan.kv_scales.values()] == [[1.0] * 4] * 2


def test_a_dynamic_kv_scheme_means_an_fp8_cache(tmp_path):
    folder = Draft("ct-static").save(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    assert not uses_fp8_cache(plan_of(folder), "auto")

    config["quantization_config"]["kv_cache_scheme"] = fp8_arguments("token", dynamic=True)
    (folder / "config.json").write_text(json.dumps(config))
    assert uses_fp8_cache(plan_of(folder), "auto")


def test_the_first_target_that_names_a_module_decides_whether_it_is_a_name_or_a_pattern():
    schemes = [Scheme("row", "row", upper_bound=bound) for bound in range(4)]
    dialect = Dialect("", tuple(zip(("a.b", re.compile("a"), "a.c", "a.b"), schemes, strict=True)))

    assert [dialect.scheme_of(module) for module in ("a.b", "a.c", "b")] == [schemes[0], schemes[1], None]
