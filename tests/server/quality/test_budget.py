"""`quantize --max-kl`, checked by `evaluate` and by trying every choice."""

import json
import random
import re
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import CHECKPOINTS
from exports import HYBRID, SPARSE, draft_of, random_model
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.memory import format_bytes
from fp8_server.model.planning import plan_model
from fp8_server.quality import quantizing
from fp8_server.quality.budget import Unit, best_subsets, choose, units_of
from fp8_server.quality.calibration import execution_for
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.trials import Trials
from fp8_server.quality.windows import TextSample
from loading import plan_of, raw
from quality import BASE, PROSE, command, quantization_of, quantized, stored, text_file

HELD_OUT = PROSE[1024:1152]
MODELS = {
    "hybrid-experts": ("qwen3_5_moe_text", {**HYBRID, **SPARSE, "shared_expert_intermediate_size": 48}),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 16}
        | {"final_logit_softcapping": 5.0},
    ),
}


def evaluated_kl(folder, source, text):
    flags = ["--reference", source, "--text", text, "--dtype", "float32", "--device", "cpu", "--json"]
    return json.loads(command("evaluate", folder, *flags).stdout)["mean_kl"]


def subsets_of(items):
    return [chosen for size in range(len(items) + 1) for chosen in combinations(items, size)]


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def test_the_limit_is_met_as_evaluate_sees_it_and_the_cost_is_stated(tmp_path):
    (calibration := tmp_path / "calibration.txt").write_text(PROSE[:256])
    flags = ["--scheme", "static", "--calibration", calibration, "--device", "cpu"]
    text, whole = text_file(tmp_path, HELD_OUT), quantized(BASE, tmp_path / "whole", *flags)
    limit = 0.7 * evaluated_kl(whole, BASE, text)

    said = command("quantize", BASE, tmp_path / "out", *flags, "--max-kl", limit, "--text", text).stdout

    assert evaluated_kl(tmp_path / "out", BASE, text) <= limit
    tensors, original, rounded = stored(tmp_path / "out"), stored(BASE), stored(whole)
    kept = {name.removesuffix(".weight") for name in original if "_proj" in name and tensors[name].itemsize == 2}
    listed = [names.split(", ") for names in re.findall(r"B  (model\..*)", said)]
    assert kept == {f"{names[0].rpartition('.')[0]}.{name.rpartition('.')[2]}" for names in listed for name in names}
    assert 0 < len(kept) < 14 and kept <= set(quantization_of(tmp_path / "out")["ignore"])
    assert f"for {format_bytes(size_of(tensors) - size_of(rounded))} more" in said
    for name, tensor in tensors.items():
        assert torch.equal(raw(tensor), raw((original if name.rpartition(".")[0] in kept else rounded)[name]))
    plan = plan_of(tmp_path / "out")
    assert not plan.warnings and all(len(products) == 1 for products in plan.linears.values())
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in whole.iterdir()}


@pytest.mark.parametrize("name", ["hybrid-experts", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_other_kinds_of_layers_are_measured_as_they_are_served(tmp_path, name):
    family, settings = MODELS[name]
    source = draft_of(random_model(family, num_key_value_heads=2, **settings), tmp_path / "source").source
    text = text_file(tmp_path, HELD_OUT[:48])
    limit = 0.5 * evaluated_kl(quantized(source, tmp_path / "whole", "--device", "cpu"), source, text)
    options = QuantizeOptions(str(source), tmp_path / "out", device="cpu", max_kl=limit, text=TextSample(text, 512, 48))

    choice = quantize_checkpoint(options).choice

    # The engine sums in another order, which turns a few roundings the other way.
    assert evaluated_kl(tmp_path / "out", source, text) == pytest.approx(choice.mean_kl, rel=0.02)
    assert choice.kept and choice.mean_kl <= limit < choice.mean_kl_without


def test_a_layers_experts_are_one_unit_and_ignored_layers_are_none(tmp_path):
    family, settings = MODELS["hybrid-experts"]
    source = draft_of(random_model(family, num_key_value_heads=2, **settings), tmp_path / "source").source
    draft = quantized(source, tmp_path / "draft", "--ignore", "layers.0")

    units = units_of(plan_model(open_checkpoint(source), optimized=False), plan_model(open_checkpoint(draft)).plan)

    assert [unit.label.removeprefix("model.layers.1.") for unit in units] == [
        "self_attn.q_proj, k_proj, v_proj",
        "self_attn.o_proj",
        "mlp.experts.*",
        "mlp.shared_expert.gate_proj, up_proj",
        "mlp.shared_expert.down_proj",
    ]


def test_groups_are_ranked_by_the_kl_with_each_alone_in_fp8(tmp_path, device, monkeypatch):
    folders = (BASE, quantized(BASE, tmp_path / "draft"))
    source, draft = (plan_model(open_checkpoint(folder), optimized=False) for folder in folders)
    groups = [unit.groups for unit in units_of(source, draft.plan)]

    def trials_on(device):
        execution = execution_for(source.architecture, device)
        return Trials(source, draft, [list(HELD_OUT.encode())], execution, lambda items, _: items)

    estimates = trials_on(device).own_kls(groups)

    exact = trials_on(torch.device("cpu"))
    alone = [exact.mean_kl({name for other in groups if other != own for name in other}, "") for own in groups]
    assert max(alone) > 5 * min(alone)
    # A GPU's 16-bit inputs round to other codes, so it draws another sample of the same noise.
    assert all(0.5 < estimate / kl < 2 for estimate, kl in zip(estimates, alone, strict=True))
    monkeypatch.setattr("fp8_server.quality.trials._MAGNIFICATION", 1)
    assert exact.own_kls(groups) == pytest.approx(alone, rel=1e-3)


class AdditiveTrials:
    def __init__(self, kls, estimates):
        self.kls, self.estimates, self.count = kls, estimates, 0

    def own_kls(self, units):
        return self.estimates

    def mean_kl(self, kept, label):
        self.count += 1
        return sum(kl for index, kl in enumerate(self.kls) if str(index) not in kept)


def units_costing(costs):
    return [Unit("", (str(index),), cost) for index, cost in enumerate(costs)]


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 50)), min_size=2, max_size=7), st.data())
def test_no_cheaper_choice_meets_the_limit(items, data):
    costs, kls = zip(*items, strict=True)
    limit = data.draw(st.integers(min(kls), sum(kls)))

    choice = choose(units_costing(costs), AdditiveTrials(kls, kls), limit)

    meeting = [kept for kept in subsets_of(items) if sum(kls) - sum(kl for _, kl in kept) <= limit]
    assert sum(unit.extra_bytes for unit in choice.kept) == min(sum(cost for cost, _ in kept) for kept in meeting)
    assert all(subset.cost == sum(costs[index] for index in subset.members) for subset in best_subsets(costs, kls))


def test_a_deep_model_takes_few_trials_and_wrong_estimates_cannot_pass_the_limit():
    draws = random.Random(0)
    kls, estimates = ([draws.expovariate(1) for _ in range(128)] for _ in range(2))
    trials = AdditiveTrials(kls, estimates)

    choice = choose(units_costing([25, 17, 117, 59] * 32), trials, sum(kls) / 2)

    assert trials.count <= 12
    assert choice.mean_kl == trials.mean_kl({unit.groups[0] for unit in choice.kept}, "") <= sum(kls) / 2


def test_a_limit_that_is_met_already_changes_nothing(tmp_path):
    text, out = text_file(tmp_path), tmp_path / "out"
    flags = ["--kv-scales", "--calibration", __file__, "--max-tokens", 128, "--device", "cpu"]

    said = command("quantize", BASE, out, *flags, "--max-kl", 1, "--text", text).stdout

    assert f"is {evaluated_kl(out, BASE, text):.5f}, with nothing kept in 16 bits" in said  # With the FP8 cache.
    plain = quantized(BASE, tmp_path / "plain", *flags)
    assert all(file.read_bytes() == (out / file.name).read_bytes() for file in plain.iterdir())


@pytest.mark.parametrize(
    ("flags", "calibrated", "measured"),
    [
        ([], (2048, 32768), (512, 8192)),
        (["--window", 2048], (2048, 32768), (2048, 8192)),
        (["--max-tokens", 100], (2048, 100), (512, 100)),
    ],
)
def test_each_text_has_its_own_default_sizes_and_a_flag_sets_both(tmp_path, flags, calibrated, measured):
    with patch.object(quantizing, "quantize_checkpoint", return_value=quantizing.Written(0, 0, 0)) as run:
        quantized(BASE, tmp_path / "out", "--calibration", "a", "--max-kl", 1, "--text", "b", *flags)

    options = run.call_args.args[0]
    assert options.calibration == TextSample(Path("a"), *calibrated)
    assert options.text == TextSample(Path("b"), *measured)


def test_a_limit_that_cannot_be_met_is_said_and_writes_nothing(tmp_path):
    text = text_file(tmp_path)

    result = command("quantize", BASE, tmp_path / "out", "--max-kl", 1e-12, "--text", text, "--calibration", text)

    assert result.exit_code == 3 and re.search("cannot be met.* with 7 of 8 groups", result.stderr)
    assert "--text is the calibration text" in result.stderr
    assert list(tmp_path.iterdir()) == [text]


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("base-bf16", ["--max-kl", "0.01"], "needs text to measure on"),
        ("base-bf16", ["--text", __file__], "Only --max-kl uses --text"),
        ("base-bf16", ["--max-kl", "0", "--text", __file__], "must be a number above 0"),
        ("base-bf16", ["--max-kl", "nan", "--text", __file__], "must be a number above 0"),
        ("base-bf16", ["--max-kl", "0.01", "--text", BASE / "absent"], "absent cannot be read"),
        ("ct-static", ["--max-kl", "0.01", "--text", __file__], "needs its weights in 16 bits"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tmp_path, model, flags, cause):
    with pytest.raises(ValueError, match=cause):
        quantized(CHECKPOINTS / model, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())
