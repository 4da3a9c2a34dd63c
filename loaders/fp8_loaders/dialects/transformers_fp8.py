"""`quant_method: fp8`, which three exporters share, and `fbgemm_fp8`."""

from fp8_loaders.dialects.description import EVERY_MODULE, USE_FP8, Dialect, Scheme
from fp8_loaders.files.settings import Settings


def describe_fp8(config: Settings) -> Dialect:
    """AutoFP8 and Mistral have a scale per tensor; DeepSeek and Qwen have one per block."""
    activation_scheme = config.text("activation_scheme", "dynamic").lower()
    if activation_scheme not in ("static", "dynamic"):
        raise config.refuse("activation_scheme", "It must be static or dynamic.")
    if config.text("scale_fmt", "float") not in ("float", "ue8m0"):
        raise config.refuse("scale_fmt", "It must be float or ue8m0.")
    if config.text("expert_dtype", "fp8") != "fp8":
        raise config.refuse("expert_dtype", f"Only FP8 is supported. {USE_FP8}")
    block = config.block_shape("weight_block_size") if config.has("weight_block_size") else None
    static = activation_scheme == "static"
    power_of_two = config.get("scale_fmt") == "ue8m0"
    scheme = Scheme(block, (1, block[1]) if block and not static else "tensor", static, power_of_two=power_of_two)
    return Dialect(
        "fp8 (block)" if block else "fp8 (per tensor)",
        ((EVERY_MODULE, scheme),),
        config.texts("ignored_layers") + config.texts("modules_to_not_convert"),
        declares_kv_scales=config.get("kv_cache_scheme") == "static",
        # `_inv` multiplies like the others, and does not imply blocks.
        weight_scales=("weight_scale", "weight_scale_inv", "scale"),
        input_scales=("input_scale", "activation_scale", "act_scale"),
    )


def describe_fbgemm(config: Settings) -> Dialect:
    scheme = Scheme("row", "row", upper_bound=config.number("activation_scale_ub", 1200.0))  # transformers' default.
    return Dialect("fbgemm_fp8", ((EVERY_MODULE, scheme),), config.texts("modules_to_not_convert"))
