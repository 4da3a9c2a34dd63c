"""`from_pretrained`, against the exporters' logits and transformers' own models."""

import pytest
import torch

from checkpoints import CHECKPOINTS, FULL_LIMIT, NAMES, expected, relative_error
from exports import ROW, Draft, draft_of, fp8_arguments, random_model
from fp8 import Fp8Linear
from fp8_loaders import from_pretrained
from fp8_loaders.errors import CheckpointError

IDS = torch.arange(40, 70)[None]


@pytest.mark.parametrize("name", NAMES)
def test_every_dialect_gives_its_exporters_logits(device, name):
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    wanted = expected(name)
    model = from_pretrained(CHECKPOINTS / name, device=device, dtype=dtype)

    logits = model(wanted["input_ids"][None].to(device)).logits[0]

    # transformers' cache is not rounded, and this one fixture rounds nothing else.
    key = "logits_weight_only" if name == "ct-w8a16-kv-head" else "logits_no_kv"
    assert relative_error(logits, wanted.get(key, wanted["logits"])) < FULL_LIMIT[dtype]
    stored_fp8 = sum(tensor.dtype == torch.float8_e4m3fn for tensor in Draft(name).tensors.values())
    assert sum(isinstance(module, Fp8Linear) for module in model.modules()) == stored_fp8


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}),
        ("gemma3_text", {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}),
        ("phi", {}),  # Partial RoPE, LayerNorm, and biases everywhere.
        ("gpt_neox", {}),  # Its output layer is stored under another name than it has in the model.
    ],
)
def test_architectures_beyond_the_servers_match_transformers_and_generate(tmp_path, model_type, settings):
    original = random_model(model_type, **settings)
    draft = draft_of(original, tmp_path / "original")
    layers = [name for name, m in original.named_modules() if isinstance(m, torch.nn.Linear) and ".layers." in name]
    for module in layers:
        draft.quantize(module, ROW)
        original.get_submodule(module).weight.copy_(draft.real[f"{module}.weight"])
    group = {"targets": ["Linear"], "weights": fp8_arguments("channel")}
    draft.quantization.update(quant_method="compressed-tensors", config_groups={"group_0": group})

    model = from_pretrained(draft.save(tmp_path / "fp8"), device="cpu", dtype="float32")

    assert all(isinstance(model.get_submodule(module), Fp8Linear) for module in layers)
    assert relative_error(model(IDS).logits, original(IDS).logits) < 1e-5  # The same weights; float32 sums.
    assert torch.equal(*(m.generate(IDS, max_new_tokens=4, do_sample=False) for m in (model, original)))


def test_a_checkpoint_saved_without_its_base_models_prefix_loads(tmp_path):
    original = random_model("gpt2")
    draft = draft_of(original, tmp_path / "original")
    draft.tensors = {name.removeprefix("transformer."): tensor for name, tensor in draft.tensors.items()}
    draft.tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()

    model = from_pretrained(draft.save(tmp_path / "bare"), device="cpu", dtype="float32")

    assert relative_error(model(IDS).logits, original(IDS).logits) < 1e-6


def test_the_model_is_ready_for_inference_and_says_that_kv_scales_are_unused(caplog):
    model = from_pretrained(CHECKPOINTS / "ct-static-kv", device="cpu")

    assert (model.dtype, model.training, model.generation_config.eos_token_id) == (torch.bfloat16, False, 258)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert "KV scales are unused" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config"}}, "own code is never run"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "Mixtures of experts"),
        ({"hidden_size": "wide"}, "transformers cannot build this model"),
        ({"num_hidden_layers": 1}, "no layer takes it"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tmp_path, change, cause):
    draft = Draft("ct-static")
    draft.config |= change

    with pytest.raises(CheckpointError, match=cause):
        from_pretrained(draft.save(tmp_path), device="cpu")


def test_saving_codes_without_their_config_is_refused(tmp_path):
    model = from_pretrained(CHECKPOINTS / "ct-static", device="cpu")

    with pytest.raises(ValueError, match="without their quantization config"):
        model.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []
