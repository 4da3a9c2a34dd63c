"""Stored scales mean what their exporter meant, or the checkpoint is refused."""

import pytest
import torch

from checkpoints import CHECKPOINTS, relative_error
from exports import ATTENTION, E4M3, OUT, Draft, K, Q, V
from fp8_loaders.errors import CheckpointError
from loading import multiply, plan_of, refusal, weights_of
from variants import VARIANTS

OUTPUT = "model.layers.0.output"


def with_identity(name, **tensors):
    """A fixture whose first output projection has the identity as its codes."""
    draft = Draft(name)
    draft.tensors[f"{OUT}.weight"] = torch.eye(256).to(E4M3)
    draft.tensors |= {f"{OUT}.{key}": value for key, value in tensors.items()}
    return draft


def as_used(folder, *values):
    """What that projection makes of one token that starts with `values`."""
    x = torch.zeros(1, 256)
    x[0, : len(values)] = torch.tensor(values)
    return multiply(weights_of(folder).linears[OUTPUT], x)[0, : len(values)].tolist()


@pytest.mark.parametrize("name", VARIANTS)
def test_every_product_of_a_variant_computes_what_was_exported(tmp_path, name):
    draft = VARIANTS[name]()
    folder = draft.save(tmp_path)
    x = 8 * torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
    plan, loaded = plan_of(folder), weights_of(folder)

    assert plan.warnings == ()
    for group, products in plan.linears.items():
        modules = [part.module for product in products for part in product.parts]
        outputs = multiply(loaded.linears[group], x).split([len(draft.real[f"{m}.weight"]) for m in modules], -1)
        for module, output in zip(modules, outputs, strict=True):
            wanted = draft.rounders.get(module, torch.clone)(x).double() @ draft.real[f"{module}.weight"].double().T
            assert relative_error(output, wanted) < 1e-5, module  # float32 sums; a wrong rounding costs 1e-2.


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scale_multiplies_whatever_its_name_rank_and_dtype(tmp_path, name, shape, dtype):
    draft = Draft("autofp8-static-kv")
    del draft.tensors[f"{OUT}.weight_scale"]
    draft.tensors[f"{OUT}.weight"] = torch.full((256, 256), 2.0).to(E4M3)
    draft.tensors[f"{OUT}.{name}"] = torch.full(shape, 0.25, dtype=dtype)

    (linear,) = weights_of(draft.save(tmp_path)).linears[OUTPUT]

    assert linear.weight.dequantize().unique().tolist() == [0.5]


@pytest.mark.parametrize("shape", [(256,), (256, 1)])
def test_row_scales_of_a_square_weight_follow_rows_and_keep_32_bits_in_a_float16_model(tmp_path, shape):
    draft, scale = Draft("ct-w8a16-kv-head"), torch.linspace(1e-9, 1e-7, 256)
    draft.tensors[f"{OUT}.weight_scale"] = scale.view(shape)

    (linear,) = weights_of(draft.save(tmp_path), dtype=torch.float16).linears[OUTPUT]

    assert torch.equal(linear.weight.dequantize(), draft.tensors[f"{OUT}.weight"].float() * scale[:, None])


def test_a_stored_input_scale_decides_the_rounding(tmp_path):
    draft = with_identity("ct-static", weight_scale=torch.ones(1), input_scale=torch.tensor([0.5]))

    assert as_used(draft.save(tmp_path), 1.1, 1000.0) == [1.125, 224.0]


def test_fbgemms_upper_bound_saturates_an_outlier(tmp_path):
    draft = with_identity("hf-fbgemm", weight_scale=torch.ones(256, 1))

    assert as_used(draft.save(tmp_path), 5000.0) == [pytest.approx(1200)]


def test_ue8m0_rounds_activation_scales_up_but_never_a_stored_weight_scale(tmp_path):
    draft = with_identity("hf-finegrained", weight_scale_inv=torch.full((2, 2), 0.75))
    draft.quantization["scale_fmt"] = "ue8m0"

    assert as_used(draft.save(tmp_path), 300.0) == [288 * 0.75]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_exponent_bytes_are_powers_of_two_and_255_is_refused(tmp_path, dtype):
    exponents = torch.tensor([[127, 115], [128, 1]], dtype=torch.uint8)
    draft = with_identity("hf-finegrained", weight_scale_inv=exponents.view(dtype))
    draft.quantization["scale_fmt"] = "ue8m0"

    (linear,) = weights_of(draft.save(tmp_path)).linears[OUTPUT]
    assert linear.weight.scale.tolist() == [[1, 2**-12], [2, 2**-126]]

    exponents[0, 0] = 255
    assert f"{OUT}.weight_scale_inv holds nan" in refusal(draft.save(tmp_path))


def test_a_weight_scale_of_zero_gives_zeros(tmp_path):
    draft = with_identity("hf-fbgemm", weight_scale=torch.arange(256.0)[:, None])

    assert as_used(draft.save(tmp_path), 7.0, 7.0) == [0, 7]


@pytest.mark.parametrize(
    ("fixture", "name", "value", "cause"),
    [
        ("ct-static", "weight_scale", None, "is missing"),
        ("ct-static", "input_scale", None, "is missing"),
        ("ct-static", "weight", None, "is missing"),
        ("torchao-dynamic", "_weight_scale", None, "is missing"),
        ("ct-static", "weight_scale", torch.tensor([-0.5]), "holds -0.5"),
        ("ct-static", "weight_scale", torch.tensor([torch.nan]), "holds nan"),
        ("ct-static", "weight_scale", torch.tensor([1e300], dtype=torch.float64), "holds inf"),
        ("ct-static", "input_scale", torch.tensor([torch.inf]), "holds inf"),
        ("ct-static", "input_scale", torch.zeros(1), "is 0"),
        ("ct-static", "input_scale", torch.ones(256), "has shape [256]"),
        ("ct-static", "weight_scale", torch.ones(256, 1), "has shape [256, 1]"),
        ("ct-static", "weight_scale", torch.ones(0), "has shape [0]"),
        ("hf-fbgemm", "weight_scale", torch.ones(1, 256), "has shape [1, 256]"),
        ("hf-fbgemm", "weight_scale", torch.ones(1), "has shape [1]"),
        ("ct-block", "weight_scale", torch.ones(4, 4), "has shape [4, 4]"),
        ("ct-block", "weight_scale", torch.ones(4), "has shape [4]"),
        ("ct-block", "weight_scale", torch.ones(2, 2, dtype=torch.uint8), "is stored as U8"),
        ("ct-block", "input_scale", torch.ones(1), "is stored, but the config does not"),
        ("ct-static", "weight_scale_2", torch.ones(1), "is stored in model.safetensors, but no layer takes it"),
        ("ct-static", "weight_zero_point", torch.ones(1), "is stored in model.safetensors, but no layer takes it"),
        ("ct-static", "bias", torch.ones(256), "is stored in model.safetensors, but no layer takes it"),
        ("base-bf16", "weight_scale", torch.ones(1), "scales a weight that is stored as BF16"),
        ("ct-static", "weight", torch.ones(256, 256, dtype=torch.int8), "is stored as int8"),
        ("ct-static", "weight", torch.ones(128, 512).to(E4M3), "has shape [128, 512]"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_cause(tmp_path, fixture, name, value, cause):
    draft = Draft(fixture)
    draft.tensors.pop(f"{Q}.{name}", None)
    if value is not None:
        draft.tensors[f"{Q}.{name}"] = value

    assert f"{Q}.{name} {cause}" in refusal(draft.save(tmp_path))


def test_two_scales_for_one_weight_are_refused(tmp_path):
    draft = Draft("hf-finegrained")
    draft.tensors[f"{Q}.weight_scale"] = torch.ones(2, 2)

    assert "two scales for one role" in refusal(draft.save(tmp_path))


def test_all_problems_are_reported_at_once(tmp_path):
    draft = Draft("ct-static-kv")
    del draft.tensors[f"{Q}.weight_scale"], draft.tensors[f"{Q}.input_scale"], draft.tensors["model.norm.weight"]
    draft.tensors |= {f"{ATTENTION}.k_scale": torch.tensor([-1.0]), "stray\x1b[2J\n": torch.ones(1)}

    with pytest.raises(CheckpointError) as caught:
        plan_of(draft.save(tmp_path))

    named = {problem.split()[0] for problem in caught.value.problems}
    assert named == {
        f"{Q}.weight_scale",
        f"{Q}.input_scale",
        "model.norm.weight",
        f"{ATTENTION}.k_scale",
        r"stray\x1b[2J\n",
    }


def test_tensors_that_are_left_out_on_purpose_are_listed_with_their_rule(tmp_path):
    draft = Draft("ct-static")
    draft.config["num_nextn_predict_layers"] = 1
    extras = {
        "model.layers.2.mlp.up_proj.weight_scale": torch.ones(1),
        f"{ATTENTION}.rotary_emb.inv_freq": torch.ones(32),
        f"{ATTENTION}.q_scale": torch.ones(1),
        f"{Q}.weight_zero_point": torch.zeros(1).to(E4M3),
        "lm_head.weight": draft.tensors["model.embed_tokens.weight"],
    }
    draft.tensors |= extras

    skipped = plan_of(draft.save(tmp_path)).skipped
    assert skipped.keys() == extras.keys() and len(set(skipped.values())) == len(extras)

    draft.tensors["model.layers.20.mlp.up_proj.weight_scale"] = torch.ones(1)
    assert "model.layers.20." in refusal(draft.save(tmp_path))


def test_an_output_layer_that_differs_from_the_embeddings_it_is_tied_to_is_refused(tmp_path):
    draft = Draft()
    draft.tensors["lm_head.weight"] = draft.tensors["model.embed_tokens.weight"] * 2

    assert "Set tie_word_embeddings to false" in refusal(draft.save(tmp_path))


def test_tied_embeddings_may_be_stored_under_the_output_layers_name(tmp_path):
    draft = Draft()
    embeddings = draft.tensors["lm_head.weight"] = draft.tensors.pop("model.embed_tokens.weight")

    assert torch.equal(weights_of(draft.save(tmp_path)).tensors["model.embed_tokens.weight"], embeddings.float())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("k_scale", "v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("qkv_proj.k_scale", "qkv_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
    ],
)
def test_kv_scales_are_found_under_every_spelling(tmp_path, key, value):
    draft = Draft("ct-static")
    draft.tensors |= {f"{ATTENTION}.{key}": torch.tensor(0.05), f"{ATTENTION}.{value}": torch.tensor([0.2])}

    ((module, scales),) = weights_of(draft.save(tmp_path)).kv_scales.items()

    assert module == ATTENTION
    assert torch.equal(torch.stack([scales.key, scales.value]), torch.tensor([[0.05, 0.05], [0.2, 0.2]]))


def test_one_old_kv_scale_serves_keys_and_values():
    stored = Draft("autofp8-static-kv").tensors[f"{ATTENTION}.kv_scale"].item()

    scales = weights_of(CHECKPOINTS / "autofp8-static-kv").kv_scales[ATTENTION]

    assert scales.key.tolist() == scales.value.tolist() == [stored, stored]


def test_each_head_keeps_its_own_kv_scale():
    stored = Draft("ct-w8a16-kv-head").tensors[f"{ATTENTION}.k_scale"].flatten().tolist()

    assert weights_of(CHECKPOINTS / "ct-w8a16-kv-head").kv_scales[ATTENTION].key.tolist() == stored
    assert stored[0] != stored[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{ATTENTION}.k_scale": torch.ones(4, 1, 1)}, "one for each of 2 KV heads"),
        ({f"{ATTENTION}.v_scale": torch.tensor([torch.nan])}, "holds nan"),
        ({f"{ATTENTION}.v_scale": None}, "has no value scale"),
        ({f"{K}.k_scale": torch.tensor([7.0])}, "different scales for one role"),
    ],
)
def test_bad_kv_scales_are_refused(tmp_path, change, cause):
    draft = Draft("ct-static-kv")
    draft.tensors = {name: tensor for name, tensor in (draft.tensors | change).items() if tensor is not None}

    assert cause in refusal(draft.save(tmp_path))


def test_a_kv_scale_of_zero_is_set_aside_with_a_warning(tmp_path):
    draft = Draft("modelopt-static-kv")
    draft.tensors[f"{V}.v_scale"] = torch.tensor(0.0)

    plan = plan_of(draft.save(tmp_path))

    assert list(plan.kv_scales) == ["model.layers.1.self_attn"]
    assert plan.skipped.keys() == {f"{K}.k_scale", f"{V}.v_scale"}
    assert f"{ATTENTION} hold a 0" in plan.warnings[0]
