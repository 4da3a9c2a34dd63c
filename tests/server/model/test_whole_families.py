"""Families in their releases' own classes, through every part of the product, against transformers."""

import json
from functools import cache
from unittest.mock import Mock

import pytest
import torch

from checkpoints import relative_error
from exports import Draft, draft_of
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server import LLM
from fp8_server.cli.inspect import inspect
from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_engine
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.families import read_config
from fp8_server.model.planning import plan_model
from fp8_server.quality.evaluation import EvaluateOptions, evaluate_checkpoint
from fp8_server.quality.layerwise import LayerwiseRun
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample
from loading import plan_of
from numerics import ON_GPU, slow_except
from small_models import FULL, MODELS, SLIDING, small_model

IDS = torch.randint(0, 256, (90,), generator=torch.Generator().manual_seed(0)).tolist()
TEXT = json.__doc__[:120]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        model = small_model(name)
        return model, draft_of(model, tmp_path_factory.mktemp(name) / "model").source

    return save


def precise(device):
    """On a GPU float16, whose rounding is an eighth of bfloat16's."""
    return {"device": str(device), "dtype": "float32" if device.type == "cpu" else "float16", "max_batch_size": 2}


def served_logits(folder, device, **options):
    with LLM(folder, **precise(device), max_batch_total_tokens=512, **options) as llm:
        return llm.logits(IDS)


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_transformers_logits(saved, device, name):
    model, folder = saved(name)

    assert relative_error(served_logits(folder, device), logits_of(model, IDS)) < (
        1e-4 if device.type == "cpu" else 0.01
    )
    assert plan_of(folder).warnings == ()


@ON_GPU
@pytest.mark.parametrize("name", MODELS)
def test_in_fp8_with_an_fp8_cache_a_gpu_loses_about_as_much_as_a_cpu(saved, device, name):
    model, folder = saved(name)
    wanted = logits_of(model, IDS)

    def typical_error(where):
        """The median over tokens, since rounding makes a router choose another expert for a few."""
        logits = served_logits(folder, where, quantize="fp8", kv_cache_dtype="fp8_e4m3fn").cpu()
        return ((logits - wanted).norm(dim=1) / wanted.norm(dim=1)).median()

    assert 2 / 3 < typical_error(device) / typical_error(torch.device("cpu")) < 1.5


@pytest.mark.parametrize("name", slow_except(MODELS, "gemma4-sharing", "laguna", "nemotron-3"))
def test_chunks_cached_prefixes_and_decoding_give_transformers_logprobs(saved, device, name):
    model, folder = saved(name)
    options = EngineOptions(str(folder), **precise(device), max_batch_prefill_tokens=23, max_batch_total_tokens=512)
    engine = start_engine(options)
    cached = []

    for prompt in (IDS[:80], IDS):
        engine.add(Request(len(prompt), prompt, 20, ignore_eos=True, logprobs=0))
        tokens = []
        while engine.has_work:
            tokens += engine.step().tokens
        ids = [token.id for token in tokens]
        wanted = logits_of(model, prompt + ids)[len(prompt) - 1 : -1].log_softmax(1)[range(20), ids]
        errors = (torch.tensor([token.logprobs.chosen for token in tokens]) - wanted).abs()
        # In 16 bits a router may choose another expert for a token.
        assert errors.max() < 1e-3 if device.type == "cpu" else errors.median() < 0.02
        cached.append(tokens[0].cached_tokens)

    assert cached == [0, 64]


@pytest.mark.parametrize("name", slow_except(MODELS, "gemma4-sharing", "muse-glimmer"))
def test_a_run_of_one_layer_at_a_time_ends_where_transformers_does(saved, name):
    model, folder = saved(name)
    planned = plan_model(open_checkpoint(str(folder)), optimized=False)
    final_norm = next(each for path, each in model.named_modules() if path.endswith(("model.norm", ".norm_f")))
    wanted = []
    with final_norm.register_forward_pre_hook(lambda _, inputs: wanted.append(inputs[0][0])):
        logits_of(model, IDS)
        logits_of(model, IDS[:30:-1])

    run = LayerwiseRun(planned, [IDS, IDS[:30:-1]], Execution(torch.device("cpu"), torch.float32))
    for index in range(len(planned.architecture.layers)):
        run.advance(index, Mock())

    assert relative_error(torch.cat(run.residuals), torch.cat(wanted)) < 1e-4


@pytest.mark.parametrize("name", slow_except(MODELS, "gemma4-sharing", "gemma4-experts"))
def test_a_family_is_calibrated_quantized_inspected_and_evaluated(saved, tmp_path, capsys, name):
    _, source = saved(name)
    out, text = tmp_path / "out", tmp_path / "text.txt"
    text.write_text(TEXT)
    sample = TextSample(text, window=128, max_tokens=128)

    quantize_checkpoint(QuantizeOptions(str(source), out, "static", True, sample, device="cpu"))
    report = evaluate_checkpoint(EvaluateOptions(EngineOptions(str(out)), str(source), sample))
    inspect(str(out), as_json=True, device="cpu")

    assert [stage["rounds"] for stage in report["stages"]] == ["weights", "activations", "kv_cache"]
    assert all(25 < layer["sqnr_db"] < 36 for layer in report["layers"])  # Two e4m3 roundings give about 28.6 dB.
    assert 0 < report["mean_kl"] < 0.1
    summary = json.loads(capsys.readouterr().out)
    assert summary["warnings"] == report["warnings"] == []
    assert all(layer["from_checkpoint"] for layer in summary["kv_cache"]["layers"])


def test_layers_that_share_keys_and_values_have_no_cache_and_skip_their_stored_projections(saved, tmp_path, device):
    _, folder = saved("gemma4-sharing")
    draft = Draft(folder)
    for part in ("k_proj", "v_proj", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
        draft.tensors[name.format(3)] = draft.tensors[name.format(0)]
    draft.save(tmp_path)

    assert list(read_config(draft.config).kv_states()) == [f"model.layers.{n}.self_attn" for n in range(3)]
    assert torch.equal(served_logits(tmp_path, device), served_logits(folder, device))


def config_of(name):
    return small_model(name).config.to_dict()


def test_a_config_with_the_text_models_keys_at_its_top_reads_alike():
    nested = config_of("qwen2.5-vl")
    text = {key: value for key, value in nested["text_config"].items() if key not in ("model_type", "rope_parameters")}
    text |= {"rope_theta": 1e3, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "sliding_window": 99}

    for older in (nested | text | {"text_config": None}, nested | text | {"text_config": text}):
        assert read_config(older) == read_config(nested)
        assert read_config(older).warnings == ()


def test_gemma_3s_first_spelling_reads_alike():
    newer = config_of("gemma3")["text_config"]
    older = {"rope_theta": 1e3, "rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_local_base_freq": 50}
    older |= {"sliding_window_pattern": 2, "layer_types": None, "rope_parameters": None}

    assert read_config(newer | older) == read_config(newer)


def test_gemma_4s_first_spelling_reads_alike():
    newer = config_of("gemma4")["text_config"]
    older = {key: value for key, value in newer.items() if key != "per_layer_config"}

    assert read_config(older | {"global_head_dim": 32, "num_global_key_value_heads": 1}) == read_config(newer)


def test_minimaxs_first_spelling_reads_alike():
    newer = config_of("minimax-m2")
    older = {"rotary_dim": 16, "rope_theta": newer["rope_parameters"]["rope_theta"], "rope_parameters": None}

    assert read_config(newer | older | {"partial_rotary_factor": None}) == read_config(newer)


def test_nemotrons_first_spellings_read_alike():
    newer = config_of("nemotron-3-omni")
    text = newer["text_config"] | {"layers_block_type": None, "hybrid_override_pattern": "ME*ME"}
    text |= {"head_dim": None, "attention_head_dim": 32, "time_step_limit": [0.0, 1e30]}
    name = "NemotronH_Nano_VL_V2"
    older = newer | {"model_type": name, "architectures": [name], "text_config": None, "llm_config": text}

    assert read_config(older) == read_config(newer)
    assert read_config(older).warnings == ()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3-text", {"attn_logit_softcapping": 50.0}),
        ("gemma3-text", {"use_bidirectional_attention": True}),
        ("gemma3-text", {"hidden_activation": "gelu"}),
        ("gemma3-text", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 1}),
        ("gemma4", {"layer_types": [FULL, SLIDING]}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}),
        ("gemma4", {"rope_parameters": {"rope_theta": 1e4}}),
        ("gemma4-sharing", {"vocab_size_per_layer_input": 100}),
        ("laguna", {"moe_router_logit_softcapping": 30.0}),
        ("laguna", {"moe_apply_router_weight_on_input": True}),
        ("laguna", {"gating": False}),
        ("laguna", {"gating_types": ["per_head", "per_element"]}),
        ("laguna", {"num_attention_heads_per_layer": [4]}),
        ("minimax-m2", {"attn_type_list": [0, 1]}),
        ("minimax-m2", {"qk_norm_type": "per_head"}),
        ("minimax-m2", {"shared_intermediate_size": 64}),
        ("muse-glimmer", {"layer_rope_theta": [7.0, 0]}),
        ("nemotron-nas", {"block_configs": [{"attention": {"no_op": True}, "ffn": {"no_op": True}}] * 4}),
        (
            "nemotron-nas",
            {"block_configs": [{"attention": {"n_heads_in_group": 2, "window_length": 8}, "ffn": {"no_op": True}}] * 4},
        ),
        ("nemotron-3", {"layers_block_type": ["mamba", "attention", "conv"]}),
        ("nemotron-3", {"mlp_hidden_act": "silu"}),
        ("nemotron-3", {"n_groups": 5}),
        ("nemotron-3", {"n_shared_experts": 2}),
        ("nemotron-3", {"sliding_window": 9}),
        ("nemotron-3", {"time_step_limit": [0.001, 0.1]}),
    ],
)
def test_what_a_family_cannot_compute_is_refused_by_name(saved, name, change):
    config = saved(name)[0].config.get_text_config().to_dict()

    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_config(config | change)
