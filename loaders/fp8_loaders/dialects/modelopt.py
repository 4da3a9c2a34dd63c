"""NVIDIA ModelOpt, described in config.json or only in hf_quant_config.json."""

from fp8_loaders.dialects.description import EVERY_MODULE, USE_FP8, Dialect, Scheme, exactly
from fp8_loaders.settings import Settings

_ALGORITHMS = {
    "FP8": Scheme("tensor", "tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "row"),
    "FP8_PB_WO": Scheme((128, 128), None),
}


def describe(config: Settings) -> Dialect:
    config = config.section("quantization") or config
    if config.text("kv_cache_quant_algo", "FP8").upper() != "FP8":
        raise config.refuse("kv_cache_quant_algo", "Only FP8 KV scales are supported. Export with those, or none.")
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = config.section("quantized_layers").sections()
        schemes = tuple((exactly(module), _scheme(layer)) for module, layer in layers.items())
    else:
        schemes = ((EVERY_MODULE, _scheme(config)),) if config.has("quant_algo") else ()
    return Dialect(
        "ModelOpt",
        schemes,
        config.texts("ignore") + config.texts("exclude_modules"),
        declares_kv_scales=config.has("kv_cache_quant_algo") or config.has("kv_cache_scheme"),
        weight_scales=("weight_scale", "weight_scale_inv"),
    )


def _scheme(settings: Settings) -> Scheme:
    if scheme := _ALGORITHMS.get(settings.text("quant_algo").upper()):
        return scheme
    raise settings.refuse("quant_algo", f"Only {', '.join(_ALGORITHMS)} are supported. {USE_FP8}")
