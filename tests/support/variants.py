"""Exports of the base model in the schemes that have no fixture, by name."""

import json

import torch

from exports import E4M3, E5M2, FNUZ, ROW, TENSOR, Draft, K, Q, V, dynamic, fp8_arguments, static

VARIANTS = {}


def variant(edit):
    def build():
        draft = Draft()
        edit(draft)
        return draft

    VARIANTS[edit.__name__] = build
    return build


def calibrated(draft, *, dtype=E4M3, weight_name="weight_scale", input_name="input_scale", factors=None):
    """Per-tensor weights, with the input scales that AutoFP8 calibrated."""
    calibration = Draft("autofp8-static-kv").tensors
    for module in draft.projections:
        scale = calibration[f"{module}.input_scale"] * 448 / torch.finfo(dtype).max * (factors or {}).get(module, 1)
        draft.quantize(module, TENSOR, static(scale, dtype), dtype=dtype, scale_name=weight_name)
        draft.tensors[f"{module}.{input_name}"] = scale
    draft.quantization.update(quant_method="fp8", activation_scheme="static")


@variant
def e5m2_weights(draft):
    for module in draft.projections:
        draft.quantize(module, ROW, dynamic(), dtype=E5M2)
    weight = {"dtype": "fp8_e5m2", "qscheme": "per_channel", "ch_axis": 0}
    inputs = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True}
    draft.quantization.update(quant_method="quark", global_quant_config={"weight": weight, "input_tensors": inputs})


@variant
def fnuz(draft):
    calibrated(draft, dtype=FNUZ)


@variant
def mistral(draft):
    calibrated(draft, weight_name="weight_scale_inv", input_name="activation_scale")
    draft.quantization.update(weight_block_size=None, modules_to_not_convert=["lm_head", "model.vision_tower"])


@variant
def unequal_input_scales(draft):
    calibrated(draft, factors={K: 1 / 8, V: 2})


@variant
def ue8m0(draft):
    for module in draft.projections:
        rounder = dynamic(128, power_of_two=True)
        draft.quantize(module, (128, 128), rounder, scale_name="weight_scale_inv", power_of_two=True)
        draft.tensors[f"{module}.weight_scale_inv"] = draft.tensors[f"{module}.weight_scale_inv"].to(
            torch.float8_e8m0fnu
        )
    draft.quantization.update(quant_method="fp8", fmt="e4m3", weight_block_size=[128, 128], scale_fmt="ue8m0")


@variant
def ragged_blocks(draft):
    for module in draft.projections:
        draft.quantize(module, (96, 128), dynamic(128), scale_name="weight_scale_inv")
    draft.quantization.update(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[96, 128])


@variant
def binding_upper_bound(draft):
    for module in draft.projections:
        draft.quantize(module, ROW, dynamic(cap=16.0))
    draft.quantization.update(quant_method="fbgemm_fp8", activation_scale_ub=16.0)


@variant
def dynamic_per_tensor(draft):
    for module in draft.projections:
        draft.quantize(module, TENSOR, dynamic())
    draft.quantization.update(quant_method="fp8", activation_scheme="dynamic", ignored_layers=["lm_head"])


@variant
def mixed_dtypes(draft):
    for module in sorted(set(draft.projections) - {K, V}):
        dtype = FNUZ if module.endswith("up_proj") else E4M3
        draft.quantize(module, ROW, dynamic(dtype=dtype), dtype=dtype)
    draft.quantization.update(quant_method="fbgemm_fp8", modules_to_not_convert=[K, V])


@variant
def several_groups(draft):
    for module in draft.projections:
        if module == Q:
            draft.quantize(module, TENSOR)
        elif ".mlp." in module:
            draft.quantize(module, (128, 128), dynamic(128))
        else:
            draft.quantize(module, ROW, dynamic())
    # Listed with the widest first: a name wins over an expression, and that over a class, whatever their order.
    groups = {
        "rest": (["Linear"], fp8_arguments("channel"), fp8_arguments("token", dynamic=True)),
        "mlp": (
            [r"re:.*\.mlp\."],
            fp8_arguments("block", block_structure=[128, 128]),
            fp8_arguments("group", group_size=128, dynamic=True),
        ),
        "one": ([Q], fp8_arguments("tensor"), None),
    }
    keys = ("targets", "weights", "input_activations")
    draft.quantization.update(
        quant_method="compressed-tensors",
        config_groups={name: dict(zip(keys, group, strict=True)) for name, group in groups.items()},
    )


@variant
def fp8_output_layer(draft):
    draft.config["tie_word_embeddings"] = False
    draft.tensors["lm_head.weight"] = draft.tensors["model.embed_tokens.weight"]
    for module in [*draft.projections, "lm_head"]:
        draft.quantize(module, ROW)
    group = {"targets": ["Linear"], "weights": fp8_arguments("channel")}
    draft.quantization.update(quant_method="compressed-tensors", config_groups={"group_0": group})


@variant
def modelopt_rows(draft):
    for module in draft.projections:
        draft.quantize(module, ROW, dynamic())
        draft.tensors[f"{module}.weight_scale"] = draft.tensors[f"{module}.weight_scale"].flatten()
    draft.quantization.update(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")


@variant
def modelopt_blocks(draft):
    for module in draft.projections:
        draft.quantize(module, (128, 128))
        draft.tensors[f"{module}.weight_scale"] = draft.tensors[f"{module}.weight_scale"][:, None, :, None]
    draft.quantization.update(quant_method="modelopt", quant_algo="fp8_pb_wo")


@variant
def torchao_blocks(draft):
    inputs = {
        "float8_dtype": {"_type": "torch.dtype", "_data": "float8_e4m3fn"},
        "granularity": {"_type": "PerBlock", "_data": {"block_size": [1, 128]}},
    }
    for module in draft.projections:
        weight_only = module == Q
        draft.quantize(module, (128, 128), None if weight_only else dynamic(128), scale_name="_weight_scale")
        draft.tensors[f"{module}._weight_qdata"] = draft.tensors.pop(f"{module}.weight")
        data = {"block_size": [128, 128], "act_quant_kwargs": None if weight_only else {"_data": inputs}}
        draft.metadata[f"{module}.weight"] = json.dumps({"_type": "Float8Tensor", "_data": data})
    draft.quantization.update(quant_method="torchao", quant_type={"default": {"_type": "FqnToConfig"}})
