"""`fp8-server quantize`."""

import json
import os
import resource
import shutil
import signal
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import signalled
from checkpoints import CHECKPOINTS, FULL_LIMIT, NAMES, expected, relative_error
from exports import ATTENTION, OUT, Draft, K, Q, draft_of, random_model
from fp8.numbers.compensation import Compensation
from fp8_loaders.export import stream
from fp8_server import LLM
from fp8_server.quality import layerwise
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from loading import plan_of, raw
from mock_hub import only_hub
from quality import BASE, PROSE, activations, command, quantization_of, quantized, stored, text_file
from variants import VARIANTS

IDS = expected("base-bf16")["input_ids"]
INEXPRESSIBLE = {
    "hf-fbgemm": "upper bound .* of 1200",
    "binding_upper_bound": "upper bound .* of 16",
    "mixed_dtypes": "upper bound",
    "fnuz": "weights in e4m3fnuz",
    "e5m2_weights": "weights in e5m2",
    "ue8m0": "powers of two",
}


def served_logits(folder):
    with LLM(folder, device="cpu", dtype="float32", max_batch_total_tokens=64, max_batch_size=1) as llm:
        return llm.logits(IDS)


@torch.no_grad()
def library_logits(folder):
    pytest.importorskip("compressed_tensors")
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model(IDS[None]).logits[0]


def source_of(name, folder):
    return CHECKPOINTS / name if name in NAMES else VARIANTS[name]().save(folder / "source", shards=2)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    calibrated = ["--kv-scales", "--calibration", text_file(folder, PROSE[:1024])]
    flags = {"dynamic": ["--ignore", OUT], "static": calibrated, "block": []}
    return {scheme: quantized(BASE, folder / scheme, "--scheme", scheme, *more) for scheme, more in flags.items()}


@pytest.mark.parametrize("scheme", ["dynamic", "static", "block"])
def test_transformers_loads_each_scheme_and_computes_what_we_serve(made, scheme):
    ours = served_logits(made[scheme])

    # The fixtures' limit for a right load. The rounding itself moves their logits by up to 0.015.
    assert relative_error(library_logits(made[scheme]), ours) < FULL_LIMIT[torch.float32]
    assert 0.002 < relative_error(ours, expected("base-bf16")["logits"]) < 0.02
    assert not plan_of(made[scheme]).warnings
    assert AutoTokenizer.from_pretrained(made[scheme]).chat_template == (BASE / "chat_template.jinja").read_text()


def test_the_written_layout_stays_as_it_was_released(made):
    """Users keep what we wrote, and the tests above show that this layout loads. Extend it, but never edit it."""
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    channel, tensor = fp8 | {"strategy": "channel"}, fp8 | {"strategy": "tensor"}
    block = fp8 | {"strategy": "block", "block_structure": [128, 128]}
    layouts = {
        "dynamic": (channel, fp8 | {"strategy": "token", "dynamic": True}, None, {f"{K}.weight_scale": (128, 1)}),
        "block": (
            block,
            fp8 | {"strategy": "group", "group_size": 128, "dynamic": True},
            None,
            {f"{K}.weight_scale": (1, 2)},
        ),
        "static": (
            channel,
            tensor,
            tensor,
            {f"{K}.input_scale": (1,), f"{ATTENTION}.k_scale": (1,), f"{ATTENTION}.v_scale": (1,)},
        ),
    }
    for scheme, (weights, inputs, kv, shapes) in layouts.items():
        group = {"targets": ["Linear"], "format": "float-quantized", "weights": weights, "input_activations": inputs}
        assert quantization_of(made[scheme]) == {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", "model.embed_tokens", *([OUT] if scheme == "dynamic" else [])],
            "kv_cache_scheme": kv,
        }
        tensors = stored(made[scheme])
        assert tensors[f"{K}.weight"].dtype == torch.float8_e4m3fn
        assert all(
            (tensors[name].dtype, tensors[name].shape) == (torch.float32, shape) for name, shape in shapes.items()
        )


def test_the_folder_has_all_that_a_server_needs_and_others_may_read_it(made):
    files = {path.name: path for path in made["dynamic"].iterdir()}
    copied = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"}

    assert files.keys() - copied == {"config.json", "model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    assert all(files[name].read_bytes() == (BASE / name).read_bytes() for name in copied)
    assert len({path.stat().st_mode for path in files.values()}) == 1


def test_the_default_scheme_is_dynamic(made, tmp_path):
    out = quantized(BASE, tmp_path / "out", "--ignore", OUT)

    assert all(file.read_bytes() == (out / file.name).read_bytes() for file in made["dynamic"].iterdir())


def test_weights_are_closer_than_with_absmax_scales(made):
    original, ours, theirs = stored(BASE), stored(made["dynamic"]), stored(CHECKPOINTS / "torchao-dynamic")

    for module in set(Draft().projections) - {OUT}:
        searched = ours[f"{module}.weight"].float() * ours[f"{module}.weight_scale"]
        plain = theirs[f"{module}._weight_qdata"].float() * theirs[f"{module}._weight_scale"]
        wanted = original[f"{module}.weight"]
        assert relative_error(searched, wanted) < 0.95 * relative_error(plain, wanted)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {"head_dim": 32}), ("qwen2", {}), ("phi3", {"sliding_window": 9})],
)
def test_scales_cover_about_twice_what_transformers_sees(tmp_path, device, family, settings):
    model = random_model(family, num_key_value_heads=2, dtype="float16", **settings)
    source = draft_of(model, tmp_path / "source").source
    texts = [PROSE[:70], PROSE[300:333]]
    calibration = text_file(tmp_path, "\n".join(json.dumps({"text": text}) for text in texts))

    flags = ["--scheme", "static", "--kv-scales", "--calibration", calibration, "--device", device]
    tensors = stored(quantized(source, tmp_path / "out", *flags))

    seen = [activations(source, list(text.encode())) for text in texts]
    assert seen[0].keys() == {name for name in tensors if name.endswith(("input_scale", ".k_scale", ".v_scale"))}
    noise = 1e-5 if device.type == "cpu" else 0.01  # A GPU calibrates in float16.
    for name in seen[0]:
        peak = max(each[name].abs().max() for each in seen)
        least, most = (2**0.5, 2**1.5) if name.endswith("input_scale") else (2, 2)  # The former are searched for.
        # Rounded up to bfloat16.
        assert least * (1 - noise) <= tensors[name] * 448 / peak <= most * (1 + 2**-7 + noise), name
    assert not plan_of(tmp_path / "out").warnings


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["down_proj", "lm_head"], {"0.mlp.down_proj", "1.mlp.down_proj"}),
        (["layers.1.mlp"], {"1.mlp.gate_proj", "1.mlp.up_proj", "1.mlp.down_proj"}),
        (["*.0.*.o_proj", r"re:.*1\.mlp\.d"], {"0.self_attn.o_proj", "1.mlp.down_proj"}),
    ],
)
def test_ignored_layers_keep_their_bytes(tmp_path, patterns, kept):
    flags = [flag for pattern in patterns for flag in ("--ignore", pattern)]

    tensors = stored(quantized(BASE, tmp_path / "out", "--scheme", "dynamic", *flags))

    same = {name for name, tensor in stored(BASE).items() if torch.equal(raw(tensor), raw(tensors[name]))}
    assert {name for name in same if "_proj" in name} == {f"model.layers.{name}.weight" for name in kept}
    assert not plan_of(tmp_path / "out").warnings


def test_what_other_loaders_may_refuse_is_pointed_out(tmp_path):
    source = draft_of(random_model("llama"), tmp_path / "source").source

    log = command("quantize", source, tmp_path / "out", "--scheme", "block", "--ignore", K).stderr

    assert "Only some parts of model.layers.0.qkv are FP8" in log and "Blocks do not divide" in log
    assert served_logits(tmp_path / "out").isfinite().all()


@pytest.mark.parametrize("name", sorted({*NAMES, *VARIANTS} - {"base-bf16", *INEXPRESSIBLE}))
def test_conversion_keeps_every_code_and_scale(tmp_path, name):
    source = source_of(name, tmp_path)

    out = quantized(source, tmp_path / "out")

    assert plan_of(out).dialect == "compressed-tensors" and not plan_of(out).warnings
    assert torch.equal(served_logits(out), served_logits(source))
    written = stored(out)
    for key, tensor in stored(source).items():
        if tensor.dtype == torch.float8_e4m3fn:
            assert torch.equal(raw(written[key.replace("_weight_qdata", "weight")]), raw(tensor))


@pytest.mark.parametrize("name", ["modelopt-static-kv", "hf-finegrained", "ct-w8a16-kv-head", "several_groups"])
def test_transformers_loads_conversions(tmp_path, name):
    source = source_of(name, tmp_path)

    out = quantized(source, tmp_path / "out")

    assert relative_error(library_logits(out), served_logits(source)) < FULL_LIMIT[torch.float32]


@pytest.mark.parametrize(("name", "cause"), INEXPRESSIBLE.items())
def test_what_the_format_cannot_express_is_refused_by_name(tmp_path, name, cause):
    with pytest.raises(ValueError, match=f"{cause}.*cannot express"):
        quantized(source_of(name, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_kv_scales_of_only_some_layers_are_refused_or_calibrated_anew(tmp_path):
    draft = Draft("ct-static-kv")
    wanted = draft.tensors.pop(f"{ATTENTION}.k_scale")
    del draft.tensors[f"{ATTENTION}.v_scale"]
    source = draft.save(tmp_path / "source")
    with pytest.raises(ValueError, match=f"not {ATTENTION}"):
        quantized(source, tmp_path / "out")

    tensors = stored(quantized(source, tmp_path / "out", "--kv-scales", "--calibration", text_file(tmp_path)))

    assert 1 < tensors[f"{ATTENTION}.k_scale"] / wanted < 4  # llmcompressor saw other text, and left no room.
    assert all(torch.equal(tensors[name].float(), t.float()) for name, t in draft.tensors.items() if "_proj" in name)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("base-bf16", ["--scheme", "static"], "static needs text"),
        ("base-bf16", ["--scheme", "block", "--kv-scales"], "--kv-scales needs text"),
        ("ct-static", ["--calibration", __file__], "can only give it KV scales"),
        ("base-bf16", ["--scheme", "static", "--calibration", BASE / "absent"], "absent cannot be read"),
        ("base-bf16", ["--scheme", "dynamic", "--ignore", "gate\x1b"], r"gate\\x1b matches no linear layer"),
        ("base-bf16", ["--scheme", "dynamic", "--ignore", "re:("], "not a regular expression"),
        ("base-bf16", ["--scheme", "dynamic", "--ignore", "*"], "nothing to quantize"),
        ("base-bf16", ["--scheme", "dynamic", "--device", "tpu"], "Use auto, cpu"),
        ("ct-static", ["--scheme", "dynamic"], "FP8 already"),
        ("ct-static", ["--ignore", "down_proj"], "FP8 already"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tmp_path, model, flags, cause):
    with pytest.raises(ValueError, match=cause):
        quantized(CHECKPOINTS / model, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, scheme):
    draft = Draft()
    draft.tensors[f"{Q}.weight"][3, 5] = torch.nan
    flags = ["--calibration", text_file(tmp_path)] if scheme == "static" else []

    with pytest.raises(ValueError, match="NaN or infinity") as caught:
        quantized(draft.save(tmp_path / "source"), tmp_path / "out", "--scheme", scheme, *flags)

    assert "model.layers." in str(caught.value) and not (tmp_path / "out").exists()


def test_a_model_is_never_written_over_itself(tmp_path):
    source = Draft().save(tmp_path / "source")

    with pytest.raises(ValueError, match="would be lost"):
        quantized(source, source, "--scheme", "dynamic", "--overwrite")


def test_a_disk_that_is_or_becomes_full_leaves_nothing(tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # Writing a shard then fails part of the way in.
    try:
        with pytest.raises(ValueError, match=r"cannot be written: .*free space"):
            quantized(BASE, tmp_path / "out", "--scheme", "dynamic")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=900_000))
    with pytest.raises(ValueError, match=r"has 900\.0 kB free"):
        quantized(BASE, tmp_path / "out", "--scheme", "dynamic")

    assert not list(tmp_path.iterdir())


def test_sigterm_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "quantize_searching", lambda *_: os.kill(os.getpid(), signal.SIGTERM))

    assert command("quantize", BASE, tmp_path / "out", "--scheme", "dynamic").exit_code == 143
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("moment", [signalled.wrapped, signalled.dropped])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_holds_whatever_the_interrupted_code_does_with_errors(tmp_path, monkeypatch, moment, number):
    search, pending = stream.quantize_searching, [number]

    def interrupted_once(*arguments):
        if pending:
            moment(pending.pop())
        return search(*arguments)

    monkeypatch.setattr(stream, "quantize_searching", interrupted_once)

    assert command("quantize", BASE, tmp_path / "out", "--scheme", "dynamic").exit_code == 128 + number
    assert not list(tmp_path.iterdir())


def test_only_a_layer_and_a_shard_are_held_at_a_time(tmp_path, monkeypatch):
    source = draft_of(random_model("llama", num_hidden_layers=8), tmp_path / "source").source
    alive, peaks = weakref.WeakSet(), []

    def watch(module, name, tensors_of):
        original = getattr(module, name)

        def watched(*arguments):
            result = original(*arguments)
            alive.update(tensor.untyped_storage() for tensor in tensors_of(result))
            peaks.append(sum(storage.nbytes() for storage in alive))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(stream, "read_tensor", lambda tensor: [tensor])
    watch(Compensation, "quantize", lambda weight: [weight.data])
    watch(layerwise, "load_weights", lambda weights: [each.weight for (each,) in weights.linears.values()])
    sample = TextSample(text_file(tmp_path), 64, 64)
    out = tmp_path / "out"

    quantize_checkpoint(
        QuantizeOptions(str(source), out, "static", calibration=sample, device="cpu", shard_bytes=30_000)
    )

    one_layer = sum(tensor.nbytes for name, tensor in stored(source).items() if ".layers.0." in name)
    assert 0.9 * one_layer < max(peaks) <= one_layer + 30_000
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    assert len(shards) > 8 and index["weight_map"] == {name: file for file in shards for name in shards[file]}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored(out).values())
    assert index["weight_map"][f"{Q}.weight"] == index["weight_map"][f"{Q}.weight_scale"]
    assert served_logits(out).isfinite().all()


def test_a_hub_model_brings_its_licence_but_no_code(tmp_path):
    draft = Draft()
    draft.config["auto_map"] = {"AutoModel": "modeling.Model"}
    source = draft.save(tmp_path / "source", shards=2)
    for name in ("LICENSE", "merges.txt", "modeling.py"):
        (source / name).write_text(name)
    with only_hub(tmp_path) as hub:
        hub.add("acme/tiny", source, revision="v2")
        result = command("quantize", "acme/tiny", tmp_path / "out", "--scheme", "dynamic", "--revision", "v2")

    files = {path.name: path for path in (tmp_path / "out").iterdir()}
    assert {"LICENSE", "merges.txt", "tokenizer.json"} <= files.keys() and "modeling.py" not in files
    assert not any(path.is_symlink() for path in files.values()) and "auto_map" not in files["config.json"].read_text()
    assert "14 FP8 layers" in result.stdout and "14/14" in result.stderr
