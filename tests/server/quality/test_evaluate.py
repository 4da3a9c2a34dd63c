"""`fp8-server evaluate`, against logits that the exporters computed and activations that transformers saw."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from checkpoints import CHECKPOINTS, expected
from exports import ATTENTION, OUT, Draft, draft_of, random_model, static
from fp8_server.quality import plot
from fp8_server.quality.divergence import Divergence
from numerics import ON_HOPPER, randn
from quality import BASE, activations, command, stored, text_file

IDS = expected("base-bf16")["input_ids"]
STATIC = CHECKPOINTS / "ct-static-kv"
EXACT = ["--device", "cpu", "--dtype", "float32"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    held_out = text_file(tmp_path_factory.mktemp("text"), bytes(IDS.tolist()).decode())

    def evaluate(model, *flags, reference=BASE, text=held_out):
        return command("evaluate", model, "--reference", reference, "--text", text, *flags)

    return evaluate


def report_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def static_report(run):
    return report_of(run(STATIC, "--json", *EXACT))


def figures(logits, reference, next_tokens):
    q, p = (np.exp(each.double().numpy()) for each in (logits, reference))
    q, p = q / q.sum(1, keepdims=True), p / p.sum(1, keepdims=True)
    kl = (p * np.log(p / q)).sum(1)
    return {
        "perplexity": np.exp(-np.log(q[np.arange(len(q)), next_tokens]).mean()),
        "mean_kl": kl.mean(),
        "p99_kl": np.percentile(kl, 99),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).mean(),
    }


def test_the_figures_are_those_of_float64(device):
    reference, tokens = randn(150, 50) * 3, torch.arange(150) % 50
    logits, divergence = reference + randn(150, 50, seed=1), Divergence(device)

    for rows in (slice(100), slice(100, None)):
        divergence.add(logits[rows], reference[rows], tokens[rows])

    assert divergence.figures() == pytest.approx(figures(logits, reference, tokens), rel=1e-5)
    assert divergence.reference_perplexity() == pytest.approx(figures(reference, logits, tokens)["perplexity"], 1e-5)


def test_each_stage_has_the_loss_of_the_exporters_own_logits(static_report):
    reference, exported = expected("base-bf16")["logits"][:-1], expected("ct-static-kv")
    names = {"weights": "logits_weight_only", "activations": "logits_no_kv", "kv_cache": "logits"}

    assert [stage["rounds"] for stage in static_report["stages"]] == list(names)
    for stage in static_report["stages"]:
        wanted = figures(exported[names[stage["rounds"]]][:-1], reference, IDS[1:])
        # The expected logits are stored in float16, which moves each by up to 0.004.
        assert stage["mean_kl"] == pytest.approx(wanted["mean_kl"], rel=0.05)
        assert stage["perplexity"] == pytest.approx(wanted["perplexity"], rel=0.002)
    assert static_report["mean_kl"] == static_report["stages"][-1]["mean_kl"]
    assert static_report["mean_kl"] == pytest.approx(sum(stage["added_kl"] for stage in static_report["stages"]))
    assert (static_report["version"], static_report["tokens"], static_report["windows"]) == (1, 64, 1)


def test_each_layers_sqnr_is_that_of_its_own_rounding(static_report):
    seen, original, tensors = activations(BASE, IDS.tolist()), stored(BASE), stored(STATIC)
    wanted = {}
    for module in Draft().projections:
        x, weight = seen[f"{module}.input_scale"], tensors[f"{module}.weight"].float()
        exact = x @ original[f"{module}.weight"].float().T
        rounded = static(tensors[f"{module}.input_scale"].float())(x) @ weight.T * tensors[f"{module}.weight_scale"]
        wanted[module] = 20 * (exact.norm() / (rounded - exact).norm()).log10().item()

    found = {layer["module"]: layer["sqnr_db"] for layer in static_report["layers"]}

    assert found == pytest.approx(wanted, abs=0.05)  # An input at a tie may round the other way.
    assert list(found.values()) == sorted(found.values())


def test_a_stale_calibration_shows_as_clipping(run, tmp_path, device):
    draft = Draft("ct-w8a16-kv-head")
    draft.tensors[f"{ATTENTION}.k_scale"][1] /= 4
    per_head = draft.save(tmp_path / "per-head")
    draft = Draft("ct-static-kv")
    draft.tensors[f"{OUT}.input_scale"] /= 8
    seen = activations(BASE, IDS.tolist())

    for folder, stale in ((per_head, f"{ATTENTION}.k_scale"), (draft.save(tmp_path / "static"), f"{OUT}.input_scale")):
        scales = report_of(run(folder, "--json", *(EXACT if device.type == "cpu" else ["--dtype", "float16"])))[
            "scales"
        ]

        tensors = stored(folder)
        assert scales[0]["scale"] == stale and scales[0]["clipped_share"] > 0.005
        assert {scale["scale"] for scale in scales} == tensors.keys() & seen.keys()
        noise = 1e-4 if device.type == "cpu" else 0.01
        for scale in scales:
            ratios = seen[scale["scale"]].abs() / (448 * tensors[scale["scale"]].float())
            assert scale["peak_ratio"] == pytest.approx(ratios.max().item(), rel=noise)
            assert scale["clipped_share"] == pytest.approx((ratios > 1).float().mean().item(), abs=noise / 10)


@pytest.mark.parametrize(
    ("model", "flags", "stages", "layers", "scales"),
    [
        ("base-bf16", ["--quantize", "fp8"], ["weights", "activations"], 14, 0),
        ("base-bf16", ["--kv-cache-dtype", "fp8_e4m3fn"], ["weights", "kv_cache"], 0, 0),
        ("ct-static-kv", ["--weight-only"], ["weights", "kv_cache"], 14, 4),
        ("ct-static-kv", ["--kv-cache-dtype", "model"], ["weights", "activations"], 14, 14),
        ("ct-dynamic-ignore", [], ["weights", "activations"], 12, 0),
        ("hf-finegrained", [], ["weights", "activations"], 14, 0),
    ],
)
def test_only_what_would_be_served_is_rated(run, device, model, flags, stages, layers, scales):
    report = report_of(run(CHECKPOINTS / model, "--json", "--device", device, "--window", 33, *flags))

    assert [stage["rounds"] for stage in report["stages"]] == stages
    assert (len(report["layers"]), len(report["scales"])) == (layers, scales)
    assert 0 < report["mean_kl"] < 0.02 and all(25 < layer["sqnr_db"] < 60 for layer in report["layers"])


@ON_HOPPER
def test_fp8_attention_is_rated_as_a_stage_of_its_own(run, tmp_path):
    model = random_model("llama", num_key_value_heads=2, head_dim=64, max_position_embeddings=4096)
    folder = draft_of(model, tmp_path / "source").save(tmp_path / "model")
    inputs = {"reference": folder, "text": text_file(tmp_path, (bytes(IDS.tolist()).decode() * 100)[:4000])}
    flags = (folder, "--json", "--window", 4096, "--kv-cache-dtype", "fp8_e4m3fn")

    report, without = (report_of(run(*flags, *more, **inputs)) for more in ([], ["--no-fp8-attention"]))

    *_, cache, attention = report["stages"]
    assert without["stages"][-1] == cache
    assert (cache["rounds"], attention["rounds"]) == ("kv_cache", "attention")
    assert cache["mean_kl"] != attention["mean_kl"] == report["mean_kl"] < 0.02


def test_a_model_loses_nothing_against_itself_and_repeated_text_counts_twice(run, tmp_path, static_report):
    twice = text_file(tmp_path, bytes(IDS.tolist()).decode() * 2)

    report = report_of(run(BASE, "--json", "--window", 64, "--max-kl", 0, *EXACT, text=twice))

    assert (report["mean_kl"], report["top1_agreement"], report["passed"], report["tokens"]) == (0, 1, True, 128)
    assert report["perplexity"] == pytest.approx(static_report["reference_perplexity"])


def test_the_limit_sets_the_exit_status_and_the_report_still_comes(run, tmp_path, static_report):
    pytest.importorskip("matplotlib")
    mean_kl, folder = static_report["mean_kl"], Draft("ct-static-kv").save(tmp_path / "[red]$\\x$\x1b[2J")

    under = run(folder, "--max-kl", mean_kl * 1.01, *EXACT)
    over = run(folder, "--max-kl", mean_kl * 0.99, "--plot", tmp_path / "plot.png", *EXACT)

    assert (under.exit_code, over.exit_code) == (0, 3) and "above --max-kl" in over.stderr
    assert f"{mean_kl:.5f}" in over.stdout and static_report["layers"][0]["module"] in over.stdout
    assert "[red]$\\x$\\x1b[2J" in over.stdout and "of 18 static scales clip" in over.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_reference_of_another_model_is_refused(run, tmp_path):
    smaller = draft_of(random_model("llama"), tmp_path / "smaller").source
    retokenized = Draft().save(tmp_path / "retokenized")
    tokenizer = json.loads((retokenized / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (retokenized / "tokenizer.json").write_text(json.dumps(tokenizer))

    for reference, cause in ((STATIC, "FP8 itself"), (smaller, "hidden_size is 256"), (retokenized, "tokenizers")):
        with pytest.raises(ValueError, match=cause):
            run(STATIC, reference=reference)


def test_a_model_that_gives_nan_never_passes(run, tmp_path):
    draft = Draft("ct-static")
    draft.tensors["model.norm.weight"][0] = torch.inf  # A NaN would be refused at load.

    with pytest.raises(ValueError, match="not finite"):
        run(draft.save(tmp_path / "broken"), "--max-kl", 1000)


def test_mistakes_are_named_before_any_model_runs(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(plot, "find_spec", lambda name: name)
    for flags, cause in (
        (["--max-kl", "nan"], "--max-kl is nan"),
        (["--plot", tmp_path / "notes.txt"], "ends in .png"),
        (["--plot", tmp_path / "absent" / "plot.png"], "folder that exists"),
        ([], "TMPDIR"),
    ):
        with pytest.raises(ValueError, match=cause):
            run(STATIC, *flags)
    monkeypatch.setattr(plot, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="needs matplotlib"):
        run(STATIC, "--plot", tmp_path / "plot.png")
