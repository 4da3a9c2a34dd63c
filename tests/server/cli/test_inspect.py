"""`fp8-server inspect`, and the summary that it shares with the start-up log."""

import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from checkpoints import CHECKPOINTS
from exports import ATTENTION, OUT, Draft, Q
from fp8_loaders import memory
from fp8_server.cli.inspect import inspect
from variants import VARIANTS


def run(folder, *flags):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, [str(folder), "--device", "cpu", *flags], catch_exceptions=False)


def report(folder, *flags):
    return json.loads(run(folder, "--json", *flags).stdout)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("base-bf16", ["unquantized", "1.7 MB of weights"]),
        ("ct-static", ["compressed-tensors", "per tensor from weight_scale", "static scale from input_scale"]),
        ("ct-dynamic-ignore", ["embeddings, norms, o_proj in layer 0; down_proj in layer 1; lm_head"]),
        ("ct-w8a16-kv-head", ["activations not quantized", "fp8_e4m3fn, scales per head from k_scale and v_scale"]),
        ("hf-finegrained", ["per 128x128 block from weight_scale_inv", "per token and 128 features"]),
        ("hf-fbgemm", ["capped at 1200", "backend reference"]),
        ("quark-static-kv", ["Quark", "from k_proj.output_scale and v_proj.output_scale"]),
    ],
)
def test_the_table_is_short_and_names_each_scales_source(name, phrases):
    result = run(CHECKPOINTS / name)

    assert result.exit_code == 0 and len(result.stdout.splitlines()) <= 14
    for phrase in phrases:
        assert phrase in " ".join(result.stdout.split())


def test_json_lists_every_linear_layer_once_with_the_memory_needed():
    draft, summary = Draft("hf-fbgemm"), report(CHECKPOINTS / "hf-fbgemm")

    (group,) = summary["fp8_layers"]
    assert (summary["version"], summary["problems"], summary["unquantized_layers"]) == (1, [], [OUT, "lm_head"])
    assert sorted([*group["modules"], OUT]) == draft.projections
    assert summary["weight_bytes"] == sum(tensor.nbytes for tensor in draft.tensors.values())
    assert summary["kv_cache"]["bytes_per_token"] == 2 * 2 * 2 * 64 * 2  # Layers, K and V, heads, head size, bytes.


def test_the_kv_warning_appears_only_for_layers_without_stored_scales(tmp_path):
    draft = Draft("ct-static")
    draft.tensors[f"{ATTENTION}.kv_scale"] = torch.tensor(0.1)

    partly = report(draft.save(tmp_path))

    assert [layer["from_checkpoint"] for layer in partly["kv_cache"]["layers"]] == [True, False]
    assert "no KV scales for layer 1," in partly["warnings"][0]
    assert "any layer" in report(CHECKPOINTS / "ct-static", "--kv-cache-dtype", "fp8_e4m3fn")["warnings"][0]
    assert report(CHECKPOINTS / "ct-static")["warnings"] == report(CHECKPOINTS / "ct-static-kv")["warnings"] == []


def test_stored_scales_that_the_options_leave_unused_are_reported():
    table = run(CHECKPOINTS / "ct-static-kv", "--weight-only", "--kv-cache-dtype", "model").stdout

    assert "input_scale is unused" in table and "stored but unused" in table


def test_departures_from_the_stored_layout_are_reported(tmp_path):
    per_tensor = report(VARIANTS["dynamic_per_tensor"]().save(tmp_path / "dynamic"))
    unequal = report(VARIANTS["unequal_input_scales"]().save(tmp_path / "unequal"))

    assert "per token, not across tokens as exported" in per_tensor["fp8_layers"][0]["activations"]
    assert unequal["unfused"] == ["model.layers.0.qkv"]
    assert "computed while loading" in run(CHECKPOINTS / "base-bf16", "--quantize", "fp8").stdout


def test_a_model_too_large_for_this_machine_gets_a_warning(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)

    assert "do not fit here" in report(CHECKPOINTS / "ct-static")["warnings"][0]


def test_all_problems_are_listed_and_the_exit_status_is_1(tmp_path):
    draft = Draft("ct-static")
    draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if not name.endswith("input_scale")}
    folder = draft.save(tmp_path)

    table, as_json = run(folder), run(folder, "--json")

    assert table.exit_code == as_json.exit_code == 1
    assert table.stdout.count("input_scale is missing") == len(json.loads(as_json.stdout)["problems"]) == 14


def test_an_unsupported_architecture_does_not_hide_problems_of_the_files(tmp_path):
    draft = Draft("ct-static")
    draft.config["model_type"] = "gemma2"
    (draft.save(tmp_path) / "model.safetensors").write_bytes(b"")

    first, second = report(tmp_path)["problems"]

    assert "gemma2" in first and "truncated" in second


@pytest.mark.parametrize("flag", ["--dtype", "--device", "--backend", "--kv-cache-dtype", "--quantize"])
def test_a_wrong_option_is_named(flag):
    result = run(CHECKPOINTS / "base-bf16", flag, "nonsense")

    assert result.exit_code == 1 and "'nonsense'" in result.stdout


@pytest.mark.parametrize("suffix", [".stray", ".rotary_emb.inv_freq"], ids=["refused", "skipped"])
def test_a_tensors_name_is_shown_as_text(tmp_path, suffix):
    draft = Draft("ct-static")
    draft.tensors[f"{Q}[bold]\x1b[2J\n{suffix}"] = torch.ones(1)

    assert rf"{Q}[bold]\x1b[2J\n{suffix}" in run(draft.save(tmp_path)).stdout
