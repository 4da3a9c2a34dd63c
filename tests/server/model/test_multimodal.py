"""Multimodal checkpoints are served for their text."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Mistral3Config

from checkpoints import CHECKPOINTS, expected, relative_error
from exports import draft_of
from fp8_loaders.files import reader
from fp8_loaders.files.folder import Folder
from fp8_server import LLM
from fp8_server.engine.options import EngineOptions
from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from loading import plan_of

MINISTRAL = CHECKPOINTS / "families/ministral3"
IDS = expected("base-bf16")["input_ids"]


@pytest.fixture(scope="module")
def mistral_small(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {"model_type": "mistral", "vocab_size": 260, "num_key_value_heads": 2, "head_dim": 16}
    vision = sizes | {"model_type": "pixtral", "image_size": 16, "patch_size": 4}
    config = Mistral3Config(vision_config=vision, text_config=text, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    folder = tmp_path_factory.mktemp("mistral-small") / "model"
    draft_of(model, folder)
    return model, folder


def test_the_vision_tower_is_skipped_by_name_and_never_read(monkeypatch):
    reads = []
    read_small, read_large = Folder.read, reader._read
    monkeypatch.setattr(Folder, "read", lambda *args: reads.append(args[2:]) or read_small(*args))
    monkeypatch.setattr(reader, "_read", lambda *args: reads.append((args[1], len(args[2]))) or read_large(*args))

    LLM(MINISTRAL, device="cpu", max_batch_size=1).close()

    plan = plan_of(MINISTRAL)
    assert plan.warnings == ()
    assert {name.partition(".")[0] for name in plan.skipped} == {"vision_tower", "multi_modal_projector"}
    assert set(plan.skipped.values()) == {"the model is served for its text only"}
    assert len(reads) > 30
    for tensor in plan.other_parts:
        assert not any(start < tensor.offset + tensor.nbytes and tensor.offset < start + size for start, size in reads)


@pytest.mark.parametrize("tie", [False, None])
def test_mistral_small_gives_transformers_logits_even_if_its_config_is_silent_on_tying(mistral_small, tmp_path, tie):
    model, _ = mistral_small
    draft = draft_of(model, tmp_path / "saved")
    draft.config["tie_word_embeddings"] = draft.config["text_config"]["tie_word_embeddings"] = tie

    with LLM(draft.save(tmp_path / "model"), device="cpu", dtype="float32", max_batch_size=1) as llm:
        assert relative_error(llm.logits(IDS.tolist()), model(IDS[None]).logits[0]) < 1e-4


def test_quantizing_keeps_the_vision_tower_for_other_servers(mistral_small, tmp_path):
    _, source = mistral_small
    (tmp_path / "text.txt").write_text(json.__doc__)
    sample = TextSample(tmp_path / "text.txt", window=64, max_tokens=128)

    quantize_checkpoint(QuantizeOptions(str(source), tmp_path / "out", "static", True, sample))
    report = evaluate_checkpoint(EvaluateOptions(EngineOptions(str(tmp_path / "out")), str(source), sample))

    before = load_file(source / "model.safetensors")
    after = load_file(tmp_path / "out/model-00001-of-00001.safetensors")
    vision = [name for name in before if "language_model" not in name]
    assert len(vision) > 20 and all(torch.equal(before[name], after[name]) for name in vision)
    assert len(report["layers"]) == 14 and 0 < report["mean_kl"] < 0.05
    assert report["warnings"] == []
