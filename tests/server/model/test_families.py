"""Every family in the one decoder, against transformers' own forward pass."""

import pytest
import torch
from transformers import DynamicCache

from checkpoints import relative_error
from exports import GROUPED, HYBRID, ROW, SPARSE, draft_of, fp8_arguments, random_model, static
from fp8_server import LLM

IDS = torch.randint(0, 256, (48,), generator=torch.Generator().manual_seed(0))
SHORT = {"original_max_position_embeddings": 32}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.3,
}
FAMILIES = {
    "glm4-moe": ("glm4_moe", GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-wide-shared": ("glm4_moe", GROUPED | {"n_shared_experts": 2, "norm_topk_prob": False}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 32}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **SHORT}}),
    "llama-llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SHORT,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": 9}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SPARSE | {"shared_expert_intermediate_size": 32}),
    "qwen3-next": ("qwen3_next", HYBRID | SPARSE | {"shared_expert_intermediate_size": 48, "mlp_only_layers": [1]}),
    "phi3": ("phi3", {"sliding_window": 20}),
}


def build(name):
    model_type, settings = FAMILIES[name]
    return random_model(model_type, **{"num_key_value_heads": 2, "max_position_embeddings": 128} | settings)


def served_logits(folder, device):
    # On a GPU float16, whose rounding is an eighth of bfloat16's.
    dtype = "float32" if device.type == "cpu" else "float16"
    with LLM(folder, device=device, dtype=dtype, max_batch_total_tokens=256, max_batch_size=1) as llm:
        return llm.logits(IDS.tolist())


def limit(device):
    """About twenty roundings of float16, or float32's with room to spare."""
    return 1e-4 if device.type == "cpu" else 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_transformers_logits(tmp_path, device, name):
    model = build(name)
    draft_of(model, tmp_path / "model")

    assert relative_error(served_logits(tmp_path / "model", device), model(IDS[None]).logits[0]) < limit(device)


@pytest.mark.parametrize("name", ["llama-biases", "qwen2", "phi3"])
def test_a_family_with_fp8_weights_gives_transformers_logits(tmp_path, device, name):
    draft = draft_of(build(name), tmp_path / "original")
    for module in draft.projections:
        draft.quantize(module, ROW)
    group = {"targets": ["Linear"], "weights": fp8_arguments("channel")}
    draft.quantization.update(quant_method="compressed-tensors", config_groups={"group_0": group})

    actual = served_logits(draft.save(tmp_path / "fp8"), device)

    assert relative_error(actual, draft.reference_logits(IDS)) < limit(device)


@pytest.mark.parametrize("name", ["llama-tied", "mistral", "qwen2", "qwen3", "phi3"])
def test_every_family_applies_stored_kv_scales(tmp_path, device, name):
    # So small that most values saturate, which no other scale would reproduce.
    key_scale, value_scale = torch.tensor(0.001), torch.tensor(0.0005)

    class RoundingCache(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(static(key_scale)(keys), static(value_scale)(values), *args, **kwargs)

    model = build(name)
    draft = draft_of(model, tmp_path / "original")
    for attention in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        draft.tensors |= {f"{attention}.k_scale": key_scale, f"{attention}.v_scale": value_scale}
    wanted = model(IDS[None], None, None, RoundingCache()).logits[0]  # The keyword differs between versions.

    assert relative_error(served_logits(draft.save(tmp_path / "scaled"), device), wanted) < 0.01  # A few codes flip.
    assert relative_error(model(IDS[None]).logits[0], wanted) > 0.1


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_pages_that_slid_out_of_a_window_are_reused_and_never_missed(tmp_path, device, name):
    model = build(name)
    draft_of(model, tmp_path / "model")
    ids = torch.cat((IDS, IDS.flip(0), IDS))[:120]
    dtype = "float32" if device.type == "cpu" else "float16"

    with LLM(tmp_path / "model", device=device, dtype=dtype, max_batch_prefill_tokens=7, max_batch_size=1) as llm:
        assert relative_error(llm.logits(ids.tolist()), model(ids[None]).logits[0]) < limit(device)
