"""config.json is read as transformers reads it, and what the decoder lacks is refused by name."""

import re
from contextlib import suppress

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from fp8_loaders.errors import CheckpointError, Problems
from fp8_server.model.blocks.rope import Rope, Scaling
from fp8_server.model.families import FAMILIES, WRAPPERS, read_config
from fp8_server.model.families.reading.config import ModelConfig
from fp8_server.model.placement import resolve_device, resolve_dtype

SMALL = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 2048,
    "intermediate_size": 64,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "phi3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sliding_window": None},
        {"use_sliding_window": True},
        {"sliding_window": 7, "num_key_value_heads": 4, "rope_theta": 1e6, "torch_dtype": "float16"},
    ],
)
def test_a_sparse_config_means_what_transformers_writes_out_in_full(model_type, settings):
    sparse = SMALL | {"model_type": model_type} | settings

    assert read_config(sparse) == read_config(AutoConfig.for_model(**sparse).to_dict())


def test_transformers_4_and_5_spellings_read_the_same():
    old = {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "float16"}
    new = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}, "dtype": "float16"}

    config = read_config(SMALL | old)

    assert config == read_config(SMALL | new)
    assert (config.layers[0][0].block.rope, config.dtype) == (Rope(64, 5e5, Scaling.LINEAR, 2.0), "float16")


def test_yarn_added_to_a_config_lengthens_its_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

    assert read_config(SMALL | {"max_position_embeddings": 40960, "rope_scaling": yarn}).context_length == 131072


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": "deepseek_v2"}, "deepseek_v2"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor is 0.75"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "long_factor": [1.0]}}, "long_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling.low_freq_factor is missing"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "Dual chunk"),
        ({"kv_lora_rank": 512}, "kv_lora_rank is 512. Latent attention"),
        ({"rotary_dim": 32}, "rotary_dim is 32"),
        ({"num_local_experts": 8}, "A mixture of experts"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [1, 2]}}, "rope_scaling.mrope_section"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 30}, "layer_types"),
        ({"head_dim": 63}, "is 63"),
        ({"head_dim": 514}, "is 514"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"vocab_size": "100"}, "vocab_size is '100'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(change, named):
    with pytest.raises(CheckpointError, match=re.escape(named)):
        read_config(SMALL | change)


def test_a_key_that_nobody_knows_is_a_warning_and_one_that_is_switched_off_is_nothing():
    unknown = {"frobnicate": 3, "rope_scaling": {"type": "linear", "factor": 2, "wobble": 1}}

    first, second = read_config(SMALL | unknown).warnings

    assert "config.json: frobnicate is not a key" in first
    assert "config.json: rope_scaling.wobble is not a key" in second
    assert read_config(SMALL | {"kv_lora_rank": None, "rope_interleaved": False, "use_cache": True}).warnings == ()


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gemma2", "no block for soft-capped attention scores."),
        ("gpt_oss", "no block for attention sinks, nor for a clamped SwiGLU."),
        ("hunyuan_v1_moe", "no block for query and key norms after RoPE."),
        ("dots3_note", "no block for latent attention within a window."),
        ("jamba", "no block for Mamba-1."),
        ("llama4", "no block for attention within fixed chunks, nor for routing weights on the experts' inputs."),
        ("step3p7", "no block for a clamped SwiGLU."),
        ("llava", "Its text model, llama, is served, but not inside this wrapper."),
        ("olmo2", "no description of this family"),
    ],
)
def test_an_unknown_family_is_refused_with_what_is_missing(model_type, cause):
    with pytest.raises(CheckpointError, match=f"model_type is '{model_type}'.*{re.escape(cause)}"):
        read_config(AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize("model_type", [name for name in (*FAMILIES, *WRAPPERS) if name in CONFIG_MAPPING])
def test_all_keys_that_transformers_writes_are_accounted_for(model_type):
    # Some defaults cannot run: GLM's would rotate 21 features of each head.
    settings = {"head_dim": 128} if model_type.startswith(("glm4_moe", "glm4v_moe")) else {}
    settings = {"text_config": settings} if settings and model_type in WRAPPERS else settings

    assert read_config(AutoConfig.for_model(model_type, **settings).to_dict()).warnings == ()


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name in CONFIG_MAPPING])
def test_a_key_that_one_family_computes_with_is_never_just_a_warning_in_another(model_type):
    values = AutoConfig.for_model(model_type).to_dict()
    config = ModelConfig(values, "", Problems())
    FAMILIES[model_type].describe(config.with_defaults(FAMILIES[model_type].defaults))

    for key in config.read:
        with suppress(CheckpointError):
            assert read_config({key: values.get(key) or 1} | SMALL).warnings == ()


def test_several_unsupported_features_are_named_together():
    with pytest.raises(CheckpointError, match=r"(?s)gelu.*longrope.*63"):
        read_config(SMALL | {"hidden_act": "gelu", "rope_scaling": {"type": "longrope"}, "head_dim": 63})


@pytest.mark.parametrize(
    ("stored", "wanted"), [("float16", torch.float16), ("float32", torch.bfloat16), (None, torch.bfloat16)]
)
def test_the_automatic_dtype_has_16_bits(stored, wanted):
    assert resolve_dtype("auto", read_config(SMALL | {"dtype": stored})) == wanted


def test_a_dtype_or_device_that_cannot_run_is_explained():
    config = read_config(SMALL)
    assert resolve_dtype("float32", config, resolve_device("cpu")) == torch.float32
    with pytest.raises(ValueError, match="On a GPU, use bfloat16"):
        resolve_dtype("float32", config, torch.device("cuda"))
    with pytest.raises(ValueError, match="'int8'"):
        resolve_dtype("int8", config)
    with pytest.raises(ValueError, match="'gpu'"):
        resolve_device("gpu")
    with pytest.raises(ValueError, match=r"cuda:99, but torch .* sees \d+ GPUs"):
        resolve_device("cuda:99")
