"""Training's parts in a transformers model, and the example from its text file to the server."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, MistralConfig, Qwen2Config

from fp8.training import AdamW, convert, register_attention, served_weights
from fp8_loaders import from_pretrained
from fp8_server import LLM
from numerics import same_bytes

ROOT = Path(__file__).parents[3]
IDS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 15 + [0] * 9, [0] * 11 + [1] * 13])
PACKED = torch.tensor([[*range(7), *range(17)], [*range(20), *range(4)]])
GAPPED = torch.tensor([[1] * 5 + [0] * 3 + [1] * 16] * 2)


def decoder(attention, device="cpu", family=LlamaConfig, vocab_size=64, **settings):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": vocab_size,
        "head_dim": 32,
    }
    config = family(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, **settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"attention_mask": PADDED},
        {"attention_mask": PADDED, "position_ids": (PADDED.cumsum(1) - 1).masked_fill(PADDED == 0, 1)},
        {"position_ids": PACKED},
        {"position_ids": PACKED, "cu_seq_lens_q": torch.tensor([0, 7, 24, 44, 48])},
        {"attention_mask": torch.block_diag(*torch.ones(2, 12, 12)).tril().bool()[None, None]},
    ],
    ids=["plain", "padded", "padded-positions", "packed", "packed-offsets", "given"],
)
def test_a_model_attends_as_it_does_with_sdpa(device, sqnr, inputs):
    real = PADDED.bool() if inputs.get("attention_mask") is PADDED else torch.ones_like(IDS).bool()

    def run(attention):
        model = decoder(attention, device)
        logits = model(IDS.to(device), use_cache=False, **{key: x.to(device) for key, x in inputs.items()}).logits
        logits[real].square().sum().backward()
        return logits[real], model.model.layers[0].self_attn.k_proj.weight.grad

    (logits, grad), wanted = run(register_attention()), run("sdpa")

    assert 23 <= sqnr(logits, wanted[0]) < 60  # Any closer, and it did not run in FP8.
    assert sqnr(grad, wanted[1]) >= 20


def test_a_large_bias_of_the_keys_costs_no_precision(device, sqnr):
    def run(attention):
        model = decoder(attention, device, Qwen2Config, rope_theta=1e6)
        model.model.layers[0].self_attn.k_proj.bias.data[15::16] = 100  # Where RoPE turns slowest.
        return model(IDS.to(device)).logits

    assert sqnr(run(register_attention()), run("sdpa")) >= 23


def test_a_single_query_sees_the_whole_cache(sqnr):
    model = decoder(register_attention())
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    result = model.generate(IDS, attention_mask=torch.ones_like(IDS), **options)

    assert sqnr(result.logits[1], decoder("sdpa")(result.sequences).logits[:, -2]) >= 23


@pytest.mark.parametrize(
    ("settings", "inputs", "message"),
    [
        ({"family": MistralConfig, "sliding_window": 8}, {}, "such as a window"),
        ({}, {"attention_mask": GAPPED}, "a gap"),
        ({}, {"attention_mask": torch.zeros(2, 1, 24, 24)}, "float32 mask"),
        ({}, {"attention_mask": torch.ones(2, 1, 24, 24).bool()}, "causal masks"),
        ({}, {"attention_mask": torch.ones(2, 1, 24, 24).tril(-1).bool()}, "causal masks"),
        ({}, {"position_ids": PACKED}, "use_cache=False"),
        ({}, {"position_ids": PACKED, "attention_mask": torch.ones_like(IDS), "use_cache": False}, "no attention_mask"),
        ({}, {"cu_seq_lens_q": torch.tensor([0, 7, 24, 48]), "use_cache": False}, "start again at 0"),
        ({"attention_dropout": 0.1}, {}, "asks for dropout"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, inputs, message):
    with pytest.raises(ValueError, match=message):
        decoder(register_attention(), **settings).train()(IDS, **inputs)


def save(model, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(ROOT / "tests/checkpoints/base-bf16").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("recipe", "fp8_weights"), [("rowwise", True), ("delayed", True), ("delayed", False)])
def test_what_a_model_saves_is_served(tmp_path, sqnr, recipe, fp8_weights):
    model = convert(decoder("sdpa", vocab_size=260), recipe, skip=["o_proj"])
    if fp8_weights:
        AdamW(nn.Sequential(model))

    with LLM(save(model, tmp_path), device="cpu", dtype="float32") as llm:
        served = llm.logits(IDS[0].tolist())

    # Only rowwise rounds its inputs as the server does. Codes taken for weights would give about 0 dB.
    assert sqnr(served, model.eval()(IDS[:1]).logits[0]) >= (40 if recipe == "rowwise" else 20)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_transformers_reads_saved_fp8_weights_with_their_scales(tmp_path, sqnr, recipe):
    pytest.importorskip("compressed_tensors")
    model = convert(decoder("sdpa"), recipe)
    AdamW(model)
    model.save_pretrained(tmp_path)

    assert sqnr(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model.eval()(IDS).logits) >= 20


def run_example(folder, *flags, **settings):
    example = runpy.run_path(str(ROOT / "examples/finetune.py"))
    base = save(decoder("sdpa", vocab_size=260, **settings), folder / "base")
    (folder / "text").write_text("one two three four five. " * 60, encoding="utf-16")
    sizes = ["--steps=20", "--batch=2", "--tokens=32", "--held-out=2", "--lr=1e-2"]
    places = [str(folder / "text"), f"--model={base}", f"--out={folder / 'out'}"]
    example["finetune"](example["parse_options"]([*places, *sizes, *flags]))


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--lr=1e30", "--steps=3"], {}, "Lower --lr"),
        ([], {"hidden_act": "gelu"}, "Only SiLU is served"),
        ([], {"max_position_embeddings": 16}, "Lower --tokens"),
    ],
)
def test_the_example_writes_nothing_that_could_not_be_served(tmp_path, flags, settings, message):
    with pytest.raises(ValueError, match=message):
        run_example(tmp_path, *flags, **settings)

    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--fp8-optimizer"], ["--recipe=delayed"]])
def test_the_example_learns_and_exports_the_codes_it_trained(tmp_path, capsys, monkeypatch, flags):
    trained = {}
    monkeypatch.setattr("fp8.training.served_weights", lambda model: trained.update(served_weights(model)) or trained)

    run_example(tmp_path, *flags)

    first, last = (json.loads(line)["held_out_loss"] for line in capsys.readouterr().out.splitlines())
    assert last < first / 2
    stored = from_pretrained(tmp_path / "out", device="cpu").state_dict()
    assert trained and all(same_bytes(stored[f"{name}.weight"], weight.data) for name, weight in trained.items())
    with LLM(tmp_path / "out", device="cpu") as llm:
        assert llm.generate(["one two three"], max_new_tokens=5)[0].text.startswith(" four")
