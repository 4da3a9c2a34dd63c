"""Every dialect through the serving path, against its exporter. tests/checkpoints/README.md explains the limits."""

import pytest
import torch

from checkpoints import CHECKPOINTS, FULL_LIMIT, NAMES, WEIGHT_ONLY_LIMIT, expected, relative_error
from exports import ROW, Draft, dynamic
from fp8_server import LLM
from variants import VARIANTS

IDS = expected("base-bf16")["input_ids"].tolist()


@pytest.fixture
def dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@pytest.fixture
def logits(device, dtype):
    def run(folder, **options):
        with LLM(folder, device=device, dtype=dtype, max_batch_total_tokens=512, max_batch_size=1, **options) as llm:
            return llm.logits(IDS)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_weights_alone_give_the_logits_of_code_times_scale(logits, dtype, name):
    actual = logits(CHECKPOINTS / name, weight_only=True, kv_cache_dtype="model")

    assert relative_error(actual, expected(name)["logits_weight_only"]) < WEIGHT_ONLY_LIMIT[dtype]


@pytest.mark.parametrize("name", NAMES)
def test_the_whole_scheme_gives_the_exporters_logits(logits, dtype, name):
    # AutoFP8 stores a KV scale that its own forward pass does not apply.
    actual = logits(CHECKPOINTS / name, kv_cache_dtype="model" if name == "autofp8-static-kv" else "auto")

    # Quark rounds keys before RoPE, and a cache holds them after it.
    limit = FULL_LIMIT[torch.bfloat16 if name == "quark-static-kv" else dtype]
    assert relative_error(actual, expected(name)["logits"]) < limit


@pytest.mark.parametrize("name", ["ct-static-kv", "modelopt-static-kv", "quark-static-kv"])
def test_a_cache_in_the_models_dtype_leaves_stored_kv_scales_unused(logits, dtype, name):
    actual = logits(CHECKPOINTS / name, kv_cache_dtype="model")

    assert relative_error(actual, expected(name)["logits_no_kv"]) < FULL_LIMIT[dtype]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_scheme_without_a_fixture_gives_its_references_logits(tmp_path, logits, dtype, name):
    draft = VARIANTS[name]()
    folder = draft.save(tmp_path)

    weights_alone = relative_error(logits(folder, weight_only=True), draft.reference_logits(IDS, weight_only=True))
    assert weights_alone < WEIGHT_ONLY_LIMIT[dtype]
    assert relative_error(logits(folder), draft.reference_logits(IDS)) < FULL_LIMIT[dtype]


@pytest.mark.parametrize("name", ["binding_upper_bound", "unequal_input_scales"])
def test_the_clipping_variants_would_catch_a_server_that_did_not_clip(name):
    draft = VARIANTS[name]()
    clipped = draft.reference_logits(IDS)
    draft.rounders = dict.fromkeys(draft.rounders, dynamic())

    assert relative_error(draft.reference_logits(IDS), clipped) > 2 * max(FULL_LIMIT.values())


def test_quantizing_while_loading_gives_the_logits_of_a_dynamic_export(logits, dtype):
    draft = Draft()
    for module in draft.projections:
        draft.quantize(module, ROW, dynamic())

    weights_alone = logits(CHECKPOINTS / "base-bf16", quantize="fp8", weight_only=True)
    whole = logits(CHECKPOINTS / "base-bf16", quantize="fp8")

    assert relative_error(weights_alone, draft.reference_logits(IDS, weight_only=True)) < WEIGHT_ONLY_LIMIT[dtype]
    assert relative_error(whole, draft.reference_logits(IDS)) < FULL_LIMIT[dtype]
