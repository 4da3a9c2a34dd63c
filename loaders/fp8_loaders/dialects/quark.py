"""AMD Quark: a global scheme, overridden by layer type and by glob."""

import re
from fnmatch import translate

import torch

from fp8.numbers.formats import E4M3, E5M2
from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.dialects.description import EVERY_MODULE, USE_FP8, Dialect, Scheme
from fp8_loaders.files.settings import Settings

_FORMATS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2}


def describe(config: Settings) -> Dialect:
    export = config.section("export")
    if export.text("weight_format", "real_quantized") != "real_quantized":
        raise export.refuse("weight_format", "Export with real_quantized weights.")
    layers = config.section("layer_quant_config").sections()
    by_type = config.section("layer_type_quant_config")
    layers.setdefault("*", by_type.section("Linear") or config.section("global_quant_config"))
    for glob, layer in layers.items():
        # The outputs of these projections are attention's inputs, whose scales the KV cache takes.
        outputs = layer.section("output_tensors")
        if outputs and not (re.search("[qkv]_proj$", glob) and _format(outputs) == E4M3):
            raise layer.refuse("output_tensors", "Only e4m3 KV scales are supported. Export without other outputs.")
    schemes = tuple(
        (EVERY_MODULE if glob == "*" else re.compile(translate(glob)), _scheme(layer))
        for glob, layer in layers.items()
        if layer.has("weight")
    )
    return Dialect(
        "Quark",
        schemes,
        config.texts("exclude"),
        declares_kv_scales=bool(export.texts("kv_cache_group")),
        weight_scales=("weight_scale", "weight_scale_inv"),
    )


def _scheme(layer: Settings) -> Scheme:
    weight, inputs = layer.section("weight"), layer.section("input_tensors")
    _format(weight)
    if layer.has("bias"):
        raise layer.refuse("bias", "Quantized biases are not supported. Export without them.")
    if not inputs:
        return Scheme(_granularity(weight, row_axes=(0, -2)), None)
    dtype = _format(inputs)
    static = not inputs.flag("is_dynamic")
    # Activations are [batch, token, feature] or [token, feature]; Quark's per-token schemes name either token axis.
    activations = _granularity(inputs, row_axes=(0, 1, -2))
    if static and activations != "tensor":
        raise inputs.refuse("qscheme", "Static input scales must be per tensor. Export with dynamic activations.")
    return Scheme(_granularity(weight, row_axes=(0, -2)), activations, static, activation_dtype=dtype)


def _format(spec: Settings) -> torch.dtype:
    if spec.text("dtype") not in _FORMATS:
        raise spec.refuse("dtype", f"Only {' and '.join(_FORMATS)} are supported. {USE_FP8}")
    if spec.get("scale_format") == "e8m0":
        raise spec.refuse("scale_format", "Quark's MXFP8 is not supported. Export it with llmcompressor or ModelOpt.")
    return _FORMATS[spec.text("dtype")]


def _granularity(spec: Settings, row_axes: tuple[int, ...]) -> Granularity:
    match spec.text("qscheme"):
        case "per_tensor":
            return "tensor"
        case "per_channel" if spec.get("ch_axis", 0) in row_axes:
            return "row"
        case "per_group" if spec.get("ch_axis", -1) in (1, -1):
            return 1, spec.count("group_size")
        case "per_block":
            return spec.block_shape("block_size")
        case "per_channel" | "per_group":
            raise spec.refuse("ch_axis", "Scales along that axis are not supported. Export with scales per row.")
    raise spec.refuse("qscheme", f"Only per_tensor, per_channel, per_group and per_block are supported. {USE_FP8}")
