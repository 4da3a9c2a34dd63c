"""LoRA adapters against PEFT, and against each other in one batch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import formula_adapter, logits_of, peft_adapter, real_model
from checkpoints import CHECKPOINTS, FULL_LIMIT, expected, relative_error
from exports import HYBRID, ROW, SPARSE, Draft, Q, draft_of, dynamic, random_model
from fp8_server import LLM
from latent_models import LATENT_MODELS
from mock_hub import only_hub
from numerics import ON_GPU, slow_except

IDS = expected("base-bf16")["input_ids"].tolist()
BASE = CHECKPOINTS / "base-bf16"
SMALL = {"max_batch_size": 8, "max_batch_total_tokens": 1024}
EXACT = SMALL | {"device": "cpu", "dtype": "float32"}
SETTINGS = {
    "plain": {},
    "patterns": {"rank_pattern": {"v_proj": 20, r"layers\.1\..*down_proj": 2}, "alpha_pattern": {"up_proj": 1}},
    "rslora": {
        "use_rslora": True,
        "lora_alpha": 48,
        "target_modules": ["k_proj", "o_proj", "gate_proj"],
        "layers_to_transform": [0],
    },
}
A, B = (f"base_model.model.{Q}.lora_{half}.weight" for half in "AB")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each adapter's folder, and PEFT's model with it."""
    root, model = tmp_path_factory.mktemp("adapters"), real_model(Draft())
    pairs = enumerate(SETTINGS.items())
    return {name: (root / name, peft_adapter(model, root / name, seed, **each)) for seed, (name, each) in pairs}


@pytest.fixture(scope="module")
def folders(made):
    return {name: folder for name, (folder, _) in made.items()}


@pytest.fixture(scope="module")
def llm(folders):
    with LLM(BASE, lora_adapters=folders, max_loras=2, max_batch_prefill_tokens=48, **EXACT) as llm:
        yield llm


@pytest.mark.parametrize("name", SETTINGS)
def test_logits_are_pefts_and_the_base_is_untouched(llm, made, name):
    wanted, base = logits_of(made[name][1], IDS), Draft().reference_logits(IDS)

    assert relative_error(llm.logits(IDS, adapter=name), wanted) < 1e-5 < 0.02 < relative_error(base, wanted)
    assert relative_error(llm.logits(IDS), base) < 1e-5


def test_the_formula_that_stands_in_for_peft_gives_its_logits(tmp_path):
    from peft import PeftModel

    model = real_model(Draft())
    by_formula = logits_of(formula_adapter(model, tmp_path / "a"), IDS)

    assert relative_error(by_formula, logits_of(PeftModel.from_pretrained(model, tmp_path / "a"), IDS)) < 1e-5


@pytest.mark.parametrize("make", [peft_adapter, formula_adapter], ids=["peft", "formula"])
@pytest.mark.parametrize("block", slow_except([ROW, (128, 128)], ROW), ids=["row", "block"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_on_an_fp8_base_logits_are_pefts(tmp_path, device, dtype, block, make):
    draft = Draft()
    for module in draft.projections:
        scale_name = "weight_scale" if block == ROW else "weight_scale_inv"
        draft.quantize(module, block, dynamic(block[1]), scale_name=scale_name)
    if block == ROW:
        draft.quantization.update(quant_method="fbgemm_fp8", activation_scale_ub=1e9)
    else:
        draft.quantization.update(quant_method="fp8", activation_scheme="dynamic", weight_block_size=block)
    # A strong adapter makes the model chaotic: 16-bit noise in PEFT's own embeddings then moves its logits by 5%.
    size = 0.02 if dtype == torch.float32 else 0.004
    wanted = logits_of(make(real_model(draft), tmp_path / "a", size=size), IDS)
    options = SMALL | {"dtype": dtype, "device": "cpu" if dtype == torch.float32 else device.type}

    with LLM(draft.save(tmp_path / "model"), lora_adapters={"a": tmp_path / "a"}, **options) as llm:
        assert relative_error(llm.logits(IDS, adapter="a"), wanted) < FULL_LIMIT[dtype]
        assert relative_error(llm.logits(IDS), wanted) > 4 * FULL_LIMIT[dtype]


FAMILIES = {
    "phi3": ({"num_key_value_heads": 2}, "all-linear"),
    "qwen3_next": (
        HYBRID | SPARSE | {"shared_expert_intermediate_size": 48},
        r".*(_attn\.\w*proj\w*|expert\.\w+_proj)",
    ),
    "qwen3_5_text": (HYBRID, "all-linear"),
    "gemma3_text": ({"head_dim": 16}, "all-linear"),
    "deepseek_v3": (LATENT_MODELS["deepseek-v3"][1], ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
}


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen3_5_text"))
def test_other_families_match_peft(tmp_path, family):
    sizes, targets = FAMILIES[family]
    model = random_model(family, **sizes)
    draft_of(model, tmp_path / "model")
    wanted = logits_of(peft_adapter(model, tmp_path / "a", size=0.1, target_modules=targets), IDS)

    with LLM(tmp_path / "model", lora_adapters={"a": tmp_path / "a"}, max_total_tokens=128, **EXACT) as llm:
        assert relative_error(llm.logits(IDS, adapter="a"), wanted) < 1e-4 < relative_error(llm.logits(IDS), wanted)


def assert_each_follows_peft(llm, made, names, tolerance):
    """All have one prompt, so a prefix or a prefill that was shared among them would show."""
    models = {name: model for name, (_, model) in made.items()} | {None: real_model(Draft())}
    per_prompt = [{"adapter": name, "max_new_tokens": 4 + index % 5} for index, name in enumerate(names)]
    replies = llm.generate([IDS[:50]] * len(names), per_prompt=per_prompt, logprobs=0, ignore_eos=True)
    for name, reply in zip(names, replies, strict=True):
        scores = logits_of(models[name], IDS[:50] + reply.token_ids)[49:-1].log_softmax(1)
        wanted = scores[range(len(scores)), reply.token_ids].tolist()
        assert [token.logprob for token in reply.logprobs] == pytest.approx(wanted, abs=tolerance), name


def test_one_batch_mixes_the_base_with_more_adapters_than_there_are_slots(llm, made):
    assert_each_follows_peft(llm, made, ["plain", None, "patterns", "rslora", "plain", None, "rslora"], 1e-4)


def test_drafts_are_verified_with_their_sequences_adapter(made, folders):
    with LLM(BASE, lora_adapters=folders, speculate=2, fixed_drafts=True, **EXACT) as llm:
        assert_each_follows_peft(llm, made, ["plain", None, "patterns", "rslora"], 1e-4)


@ON_GPU
@pytest.mark.parametrize("speculate", [0, 2])
def test_adapters_run_inside_the_graphs(tmp_path, speculate, monkeypatch):
    model, folders = real_model(Draft()), {name: tmp_path / name for name in "abc"}
    made = {
        name: (folders[name], formula_adapter(model, folders[name], seed=rank, rank=rank))
        for name, rank in zip("abc", (4, 20, 2), strict=True)
    }
    with LLM(BASE, lora_adapters=folders, max_loras=2, dtype="float16", speculate=speculate, **SMALL) as llm:
        monkeypatch.setattr("fp8_server.model.decoder.Decoder.forward_with_taps", None)
        assert_each_follows_peft(llm, made, ["a", None, "b", "c", "a"], 0.03)


def test_a_name_that_is_loaded_anew_finds_no_prefix_of_the_old_adapter(llm, made, folders):
    for name in ("plain", "patterns"):
        llm.load_adapter("new", folders[name])
        assert_each_follows_peft(llm, {"new": made[name]}, ["new"], 1e-4)
    llm.unload_adapter("new")

    with pytest.raises(ValueError, match="No such adapter"):
        llm.generate("a", adapter="new")
    assert len(llm._engine._changes.adapters) == len(folders)


def test_an_adapter_comes_from_the_hub_and_then_from_its_cache(llm, folders, tmp_path):
    with only_hub(tmp_path) as hub:
        hub.add("acme/adapter", folders["plain"])
        for is_down in (False, True):
            hub.interfere = lambda path, is_down=is_down: is_down and (503, {})
            llm.load_adapter("hub", "acme/adapter")
            assert torch.equal(llm.logits(IDS, adapter="hub"), llm.logits(IDS, adapter="plain"))
            llm.unload_adapter("hub")


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("settings", "edit", "complaint"),
    [
        ({"use_dora": True}, None, "use_dora is True"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, None, "target_parameters"),
        ({"bias": "all", "lora_bias": True}, None, "(?s)lora_bias.*bias is 'all'"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"a_later_variant": 1}, None, "a_later_variant"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"rank_pattern": {"(": 4}}, None, "regular expression"),
        ({"r": 8}, None, "imply floats of shape"),
        ({"r": 64}, None, "Raise --max-lora-rank"),
        ({}, lambda tensors: {A: tensors[A]}, "lora_B.weight is missing"),
        ({}, lambda tensors: tensors | {B: tensors[B] * torch.inf}, "NaN or infinity"),
        ({}, lambda tensors: tensors | {"base_model.model.lm_head.weight": torch.ones(1)}, "lm_head.weight is not"),
        ({}, renamed(Q, "lm_head"), "lm_head cannot be adapted"),
        ({}, renamed(Q, "model.layers.0.mlp.experts.0.up_proj"), "up_proj cannot be adapted"),
        ({}, renamed("layers.1.", "layers.2."), "this model lacks"),
        ({}, lambda tensors: {}, "adapts nothing"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(llm, folders, tmp_path, settings, edit, complaint):
    folder = shutil.copytree(folders["plain"], tmp_path / "a")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file((edit or dict)({name: tensor.clone() for name, tensor in load_file(weights).items()}), weights)

    with pytest.raises(ValueError, match=complaint):
        llm.load_adapter("bad", folder)


def test_a_pickle_is_never_opened(llm, tmp_path):
    (tmp_path / "adapter_model.bin").touch()

    with pytest.raises(ValueError, match="is a pickle"):
        llm.load_adapter("bad", tmp_path)
