"""Models with latent attention, through every part of the product."""

import json
import re
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache

from checkpoints import CHECKPOINTS, expected, relative_error
from exports import ROW, TENSOR, block_scales, draft_of, dynamic, spread, static, to_codes
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server import LLM
from fp8_server.cli.inspect import inspect
from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.families import read_config
from fp8_server.model.planning import plan_model
from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
from fp8_server.quality.layerwise import LayerwiseRun
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from latent_models import LATENT_MODELS, latent_model
from latents import held
from loading import plan_of
from numerics import slow_except

GLM = CHECKPOINTS / "families/glm_moe_dsa"
GLM_CONFIG = json.loads((GLM / "config.json").read_text())
TEXT = expected("families/glm_moe_dsa")["input_ids"].tolist()
IDS = torch.tensor([TEXT[:70]])


def logits(folder, device="cpu", **options):
    dtype = "float32" if str(device) == "cpu" else "float16"
    with LLM(folder, device=device, dtype=dtype, max_batch_size=1, max_batch_total_tokens=256, **options) as llm:
        return llm.logits(IDS[0].tolist())


def assert_close(actual, wanted, in_float32):
    """In float16, a router or an indexer may choose otherwise for a few tokens."""
    if in_float32:
        assert relative_error(actual, wanted) < 1e-4
    else:
        errors = torch.tensor(list(map(relative_error, actual, wanted)))
        assert errors.quantile(0.75) < 0.01


@pytest.mark.parametrize("name", LATENT_MODELS)
def test_a_family_gives_transformers_logits(tmp_path, device, name):
    model = latent_model(name)
    draft_of(model, tmp_path / "model")

    assert_close(logits(tmp_path / "model", device), model(IDS).logits[0], device.type == "cpu")


def test_kimi_k2_is_read_as_deepseek_v3():
    values = latent_model("deepseek-v3").config.to_dict()

    assert read_config(values | {"model_type": "kimi_k2"}) == read_config(values)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scale", [None, torch.tensor(0.002)], ids=["computed", "stored"])
def test_the_fp8_cache_rounds_latents_and_not_the_rotated_keys(tmp_path, device, scale, dtype):
    """Float16's noise flips a few codes, each by a whole step, so transformers goes on with our codes."""

    class RoundingCache(DynamicCache):
        def update(self, latents, rotated, layer, *args, **kwargs):
            own = (dynamic() if scale is None else static(scale))(latents)
            ours = cached[layer][torch.cdist(own[0, 0], cached[layer]).argmin(1)].view(own.shape)
            assert torch.isclose(ours, own, rtol=0.01).float().mean() > (0.999 if dtype == "float32" else 0.95)
            return super().update(ours, rotated, layer, *args, **kwargs)

    model = latent_model("deepseek-v3")
    draft = draft_of(model, tmp_path / "original")
    if scale is not None:  # So small that many values saturate.
        draft.tensors |= {f"model.layers.{n}.self_attn.{kind}_scale": scale for n in (0, 1) for kind in "kv"}
    options = EngineOptions(str(draft.save(tmp_path / "model")), dtype=dtype, kv_cache_dtype="fp8_e4m3fn")
    place = "cpu" if dtype == "float32" else str(device)
    engine = start_engine(replace(options, device=place, max_batch_size=1, max_batch_total_tokens=256))

    with closing(engine):
        actual = engine.logits(IDS[0].tolist())
        stores = [cache.latents for cache in engine._runner.caches.by_module.values()]
        cached = [held(store, slice(None)).nan_to_num().clamp(-1e3, 1e3).float() for store in stores]

    wanted = model(IDS, None, None, RoundingCache()).logits[0]
    assert_close(actual, wanted, dtype == "float32")
    assert relative_error(model(IDS).logits[0], wanted) > 0.02


def test_mistral_small_4_is_served_from_its_wrapper_with_stacked_experts_and_static_scales(tmp_path, device):
    model = latent_model("mistral4")
    draft = draft_of(model, tmp_path / "original")
    stored = {}
    for name, weight in model.state_dict().items():
        stored[name] = weight.clone()
        if "proj" in name:
            matrices = weight.view(-1, *weight.shape[-2:])
            scale = torch.stack([block_scales(matrix, TENSOR) for matrix in matrices]).bfloat16()
            stored[name] = to_codes(matrices, scale.float()).view(weight.shape)
            weight.copy_((stored[name].view(matrices.shape).float() * scale).view(weight.shape))
            stem = name.removesuffix("weight") if weight.ndim == 2 else f"{name}_"
            stored[f"{name}_scale_inv"] = scale if weight.ndim == 3 else scale.view(())
            stored[f"{stem}activation_scale"] = torch.full(weight.shape[:-2], 0.1, dtype=torch.bfloat16)
    draft.tensors = {f"language_model.{name}": tensor for name, tensor in stored.items()}
    draft.tensors["vision_tower.ln_pre.weight"] = torch.ones(4)
    draft.config = {"model_type": "mistral3", "text_config": draft.config, "vision_config": {}}
    draft.quantization.update(quant_method="fp8", activation_scheme="static", weight_block_size=None)
    folder = draft.save(tmp_path / "model")

    assert plan_of(folder).warnings == ()
    assert_close(logits(folder, device, weight_only=True), model(IDS).logits[0], device.type == "cpu")
    assert 0.02 < relative_error(logits(folder, device), model(IDS).logits[0]) < 0.3


@pytest.mark.parametrize("kv_cache_dtype", slow_except(["model", "fp8_e4m3fn"], "model"))
def test_chunks_preemption_cached_prefixes_and_stale_pages_change_nothing(kv_cache_dtype):
    exact = EngineOptions(str(GLM), device="cpu", dtype="float32", weight_only=True, kv_cache_dtype=kv_cache_dtype)
    engine = start_engine(replace(exact, max_batch_size=4, max_batch_total_tokens=224, max_batch_prefill_tokens=37))
    with torch.inference_mode():
        for tensor in [tensor for cache in engine._runner.caches.by_module.values() for tensor in cache.tensors()]:
            tensor.view(torch.uint8).fill_(0xFF)
    prompts = [TEXT[:84], TEXT[:64] + TEXT[:20], TEXT[5:90]]
    outputs = [[] for _ in prompts]
    for n, prompt in enumerate(prompts):
        engine.add(Request(n, prompt, 20, Sampling(temperature=1.0, seed=n), ignore_eos=True, logprobs=0))

    while engine.has_work:
        for token in engine.step().tokens:
            outputs[token.request_id].append(token)

    assert engine._scheduler.preemptions and outputs[1][0].cached_tokens == 64
    plain = start_engine(replace(exact, max_batch_size=1, prefix_caching=False))
    for prompt, tokens in zip(prompts, outputs, strict=True):
        ids = [token.id for token in tokens]
        wanted = plain.logits(prompt + ids)[len(prompt) - 1 : -1].log_softmax(1)[range(20), ids].tolist()
        limit = 1e-3 if kv_cache_dtype == "model" else 0.01  # Another order of sums flips a few codes.
        assert [token.logprobs.chosen for token in tokens] == pytest.approx(wanted, abs=limit)


def test_inspect_counts_the_latents_and_the_indexers_keys(capsys):
    inspect(str(GLM), as_json=True, device="cpu", kv_cache_dtype="fp8_e4m3fn")

    report = json.loads(capsys.readouterr().out)
    assert report["kv_cache"]["bytes_per_token"] == 3 * (128 + 4 + 32 * 2) + 2 * (64 + 4)
    (absorbed,) = [group for group in report["fp8_layers"] if group["activations"] == "not quantized"]
    assert absorbed["modules"] == [f"model.layers.{n}.self_attn.kv_b_proj" for n in range(3)]
    assert "model.layers.3.eh_proj.weight" in report["skipped"]


def weight_in(model, name):
    """transformers holds a layer's experts in two stacks."""
    if not (expert := re.match(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj", name)):
        return model.get_submodule(name.rpartition(".")[0]).weight
    stacks, index = model.get_submodule(expert[1]), int(expert[2])
    return stacks.down_proj[index] if expert[3] == "down" else stacks.gate_up_proj[index].chunk(2)[expert[3] == "up"]


@pytest.mark.parametrize("scheme", slow_except(["static", "dynamic", "block"], "static"))
def test_latent_attention_is_quantized_and_evaluated(tmp_path, scheme):
    name = {"static": "glm-5", "dynamic": "mistral4", "block": "deepseek-v3.2"}[scheme]
    source, out, text = tmp_path / "source", tmp_path / "out", tmp_path / "text.txt"
    draft_of(model := latent_model(name), source)
    text.write_text(json.__doc__)
    sample = TextSample(text, window=70, max_tokens=140)

    quantize_checkpoint(QuantizeOptions(str(source), out, scheme, kv_scales=True, calibration=sample))
    report = evaluate_checkpoint(EvaluateOptions(EngineOptions(str(out)), str(source), sample))

    sqnr = {layer["module"]: layer["sqnr_db"] for layer in report["layers"] if ".self_attn." in layer["module"]}
    expansions = [sqnr.pop(f"model.layers.{n}.self_attn.kv_b_proj") for n in (0, 1)]
    assert len(sqnr) >= 8 and not any("weights_proj" in module for module in sqnr)
    assert all(25 < each < 34 for each in sqnr.values())  # Two e4m3 roundings give about 28.6 dB.
    assert min(expansions) > max(sqnr.values()) + 2  # Its input is never rounded, which halves the noise.
    assert all(0.25 < scale["peak_ratio"] <= 1 for scale in report["scales"] if ".self_attn." in scale["scale"])
    written = load_file(out / "model-00001-of-00001.safetensors")
    for key in [key for key in written if key.endswith("weight_scale")]:
        codes = written[key.removesuffix("_scale")]
        block = (128, 128) if scheme == "block" else ROW if written[key].numel() > 1 else TENSOR
        weight_in(model, key).copy_(
            codes.float() * spread(written[key].view(len(written[key]), -1), block, codes.shape)
        )
    assert relative_error(logits(out, weight_only=True, kv_cache_dtype="model"), model(IDS).logits[0]) < 0.001


def test_a_layer_that_shares_a_selection_is_calibrated_with_it(tmp_path):
    model = latent_model("glm-5")
    draft_of(model, tmp_path / "source")
    wanted = []
    model.get_submodule("model.layers.1.self_attn.o_proj").register_forward_pre_hook(
        lambda _, args: wanted.extend(args)
    )
    model(IDS)
    observer = Mock()

    with torch.inference_mode():
        planned = plan_model(open_checkpoint(tmp_path / "source"))
        run = LayerwiseRun(planned, IDS.tolist(), Execution(torch.device("cpu"), torch.float32))
        run.advance(0, observer)
        run.fork().advance(1, observer)

    inputs = {call.args[0].name: call.args[1] for call in observer.see_product.call_args_list}
    assert relative_error(inputs["output"], wanted[0][0]) < 1e-4


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FFSSF"},
        {"index_topk_freq": 3},
        {"indexer_types": ["full"] * 2 + ["shared"] * 2 + ["full"]},
    ],
)
def test_each_spelling_of_shared_indexers_is_read(spelling):
    values = GLM_CONFIG | {"num_hidden_layers": 5, "indexer_types": None, "mlp_layer_types": None} | spelling

    assert [bool(layer[0].block.indexer) for layer in read_config(values).layers] == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lora_rank": 96}, "Only powers of two"),
        ({"q_lora_rank": 0}, "q_lora_rank"),
        ({"num_key_value_heads": 1}, "It must be 2"),
        ({"indexer_types": ["shared", "full", "full"]}, "the first one full"),
        ({"sliding_window": 128}, "A sliding window is not supported"),
        ({"model_type": "deepseek_v3", "architectures": None}, "Sparse attention is not supported"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(change, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        read_config(GLM_CONFIG | change)
