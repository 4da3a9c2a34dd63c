"""torchao, which describes each quantized tensor in the safetensors metadata."""

from collections.abc import Mapping
from typing import Any

from fp8.numbers.formats import FP8_DTYPES
from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.dialects.description import USE_FP8, Dialect, Scheme
from fp8_loaders.files.settings import Settings, parse_json


def describe(config: Settings, metadata: Mapping[str, Any]) -> Dialect:
    if isinstance(config.get("quant_type"), str):
        raise config.refuse("quant_type", "That export predates torchao's safetensors format. Export it again.")
    recipe = config.section("quant_type").section("default")
    if not recipe.text("_type").startswith(("Float8", "FqnToConfig", "ModuleFqnToConfig")):
        raise recipe.refuse("_type", f"Only Float8 recipes are supported. {USE_FP8}")
    schemes = []
    for name, entry in metadata.items():
        if name.endswith(".weight") and isinstance(entry, str):
            where = f"The safetensors metadata of {name}"
            tensor = Settings(parse_json(entry, where), f"{where}: ")
            if tensor.text("_type") != "Tensor":
                schemes.append((name.removesuffix(".weight"), _scheme(tensor)))
    ignore = config.texts("modules_to_not_convert")
    return Dialect("torchao", tuple(schemes), ignore, codes="_weight_qdata", weight_scales=("_weight_scale",))


def _scheme(tensor: Settings) -> Scheme:
    if tensor.text("_type") != "Float8Tensor":
        raise tensor.refuse("_type", f"Only Float8Tensor is supported. {USE_FP8}")
    weights = tensor.section("_data").block_shape("block_size")
    inputs = tensor.section("_data").section("act_quant_kwargs").section("_data")
    if not inputs:
        return Scheme(weights, None)
    if inputs.has("hp_value_lb"):
        raise inputs.refuse("hp_value_lb", "A lower bound is not supported. Export without activation_value_lb.")
    formats = {str(dtype).removeprefix("torch."): dtype for dtype in FP8_DTYPES}
    dtype = inputs.section("float8_dtype")
    if dtype.text("_data") not in formats:
        raise dtype.refuse("_data", f"Only {', '.join(formats)} are supported. {USE_FP8}")
    return Scheme(
        weights,
        _granularity(inputs.section("granularity")),
        upper_bound=inputs.number("hp_value_ub") if inputs.has("hp_value_ub") else None,
        activation_dtype=formats[dtype.text("_data")],
    )


def _granularity(granularity: Settings) -> Granularity:
    match granularity.text("_type"):
        case "PerTensor":
            return "tensor"
        case "PerRow" if granularity.section("_data").get("dim", -1) == -1:
            return "row"
        case "PerBlock":
            return granularity.section("_data").block_shape("block_size")
    raise granularity.refuse("_type", "Activations must be scaled per tensor, token or block. Export with PerRow().")
