"""compressed-tensors, as llmcompressor writes it: groups of target layers, each with its own scheme."""

import re
from dataclasses import replace

from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.dialects.description import EVERY_MODULE, MX_GROUP, MXFP8, USE_FP8, Dialect, Scheme, regex
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.settings import Settings

NAME = "compressed-tensors"
_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")
_MERGED = ("weight_input", "weight_output")


def describe(config: Settings) -> Dialect:
    for rotation in config.section("transform_config").section("config_groups").sections().values():
        _require_merged(rotation)
    if (sparsity := config.section("sparsity_config")).text("format", "dense") != "dense":
        raise sparsity.refuse("format", "Sparse storage is not supported. Export with dense weights.")
    if kv_cache := config.section("kv_cache_scheme"):
        _require_fp8(kv_cache)
        if _has_exponent_scales(kv_cache):
            raise kv_cache.refuse("scale_dtype", "A cache in MXFP8 is not supported. Export with float KV scales.")
    by_target: dict[str, Scheme] = {}
    for group in config.section("config_groups").sections().values():
        targets = group.texts("targets")
        # A group without weights that targets attention only describes its q, k and v scales.
        if not group.has("weights") and all(re.search("attention|attn", target.lower()) for target in targets):
            _require_fp8(group.section("input_activations"))
            continue
        by_target |= dict.fromkeys(targets, _scheme(group))
    _require_plain_storage(config)
    # The library's order: names, then expressions, then classes.
    order = sorted(by_target, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    schemes = tuple((_pattern(target), by_target[target]) for target in order)
    dynamic = bool(kv_cache.get("dynamic"))
    return Dialect(NAME, schemes, config.texts("ignore"), bool(kv_cache) and not dynamic, dynamic_kv_scales=dynamic)


def _require_merged(rotation: Settings) -> None:
    """A rotation of weights is part of their stored values, and leaves nothing to compute."""
    uses = rotation.get("apply")
    if not isinstance(uses, list) or not all(isinstance(use, dict) and use.get("location") in _MERGED for use in uses):
        raise rotation.refuse("apply", "Rotations of activations are not supported. Export with those of weights only.")


def _pattern(target: str) -> re.Pattern[str] | str:
    if target == "Linear":
        return EVERY_MODULE
    return regex(target) if target.startswith("re:") else target


def _scheme(group: Settings) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights:
        raise group.refuse("weights", f"Quantizing activations alone is not supported. {USE_FP8}")
    _require_fp8(weights)
    _require_plain_storage(group)
    if group.get("output_activations"):
        raise group.refuse("output_activations", "Quantized outputs are not supported. Export without them.")
    if inputs:
        _require_fp8(inputs)
    if _has_exponent_scales(weights) or _has_exponent_scales(inputs):
        return _mxfp8(weights, inputs)
    if not inputs:
        return Scheme(_granularity(weights), None)
    activations = _granularity(inputs)
    static = not inputs.flag("dynamic")
    if static and activations != "tensor":
        raise inputs.refuse("strategy", "Static input scales must be per tensor. Export with dynamic activations.")
    return Scheme(_granularity(weights), activations, static)


def _mxfp8(weights: Settings, inputs: Settings) -> Scheme:
    for arguments in filter(None, (weights, inputs)):
        if not _has_exponent_scales(arguments):
            raise arguments.refuse("scale_dtype", "In MXFP8 it must be uint8 for weights and activations alike.")
        if _granularity(arguments) != MXFP8.weights:
            raise arguments.refuse("group_size", f"In MXFP8 it must be {MX_GROUP}, with the strategy group.")
    if inputs and not inputs.flag("dynamic"):
        raise inputs.refuse("dynamic", "MXFP8 computes its input scales. Export with dynamic activations.")
    return MXFP8 if inputs else replace(MXFP8, activations=None)


def _has_exponent_scales(arguments: Settings) -> bool:
    return re.search("uint8|e8m0", str(arguments.get("scale_dtype"))) is not None


def _granularity(arguments: Settings) -> Granularity:
    implied = "tensor"
    if arguments.has("group_size"):
        implied = "channel" if arguments.get("group_size") == -1 else "group"
    match arguments.text("strategy", implied).lower():
        case "tensor":
            return "tensor"
        case "channel" | "token":
            return "row"
        case "group":
            return 1, arguments.count("group_size")
        case "block":
            return arguments.block_shape("block_structure")
    raise arguments.refuse("strategy", f"Only tensor, channel, token, group and block are supported. {USE_FP8}")


def _require_fp8(arguments: Settings) -> None:
    kind = f"{arguments.text('type', 'int').lower()}{arguments.count('num_bits', 8)}"
    if kind != "float8":
        raise CheckpointError(f"{arguments.where.rstrip('.')} is {kind}, which is not supported. {USE_FP8}")
    if not arguments.flag("symmetric", True):
        raise arguments.refuse("symmetric", "Zero points are not supported. Export with a symmetric scheme.")


def _require_plain_storage(settings: Settings) -> None:
    if settings.text("format", "dense") not in _FORMATS:
        raise settings.refuse("format", f"That storage format is not supported. {USE_FP8}")
