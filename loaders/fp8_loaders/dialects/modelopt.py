"""NVIDIA ModelOpt, described in config.json or only in hf_quant_config.json."""

import re
from dataclasses import replace

from fp8_loaders.dialects.description import EVERY_MODULE, MX_GROUP, MXFP8, USE_FP8, Dialect, Scheme
from fp8_loaders.files.settings import Settings

_ALGORITHMS = {
    "FP8": Scheme("tensor", "tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "row"),
    "FP8_PB_WO": Scheme((128, 128), None),
    "MXFP8": MXFP8,
}
_KV_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")


def describe(config: Settings, sidecar: Settings) -> Dialect:
    """Where there are both, config.json decides, but older exports declare their KV cache in the sidecar alone."""
    config = config.section("quantization") or config
    fp8_cache = _declares_fp8_cache(config) or _declares_fp8_cache(sidecar.section("quantization") or sidecar)
    schemes: tuple[tuple[re.Pattern[str] | str, Scheme], ...]
    if config.get("quant_algo") == "MIXED_PRECISION":
        layers = config.section("quantized_layers").sections()
        schemes = tuple((module, _scheme(layer)) for module, layer in layers.items())
    else:
        schemes = ((EVERY_MODULE, _scheme(config)),) if config.has("quant_algo") else ()
    return Dialect(
        "ModelOpt",
        schemes,
        config.texts("ignore") + config.texts("exclude_modules"),
        declares_kv_scales=fp8_cache,
        implied_kv_scale=1.0 if fp8_cache else None,  # `kv_fp8_cast` stores no scales.
        weight_scales=("weight_scale", "weight_scale_inv"),
    )


def _declares_fp8_cache(config: Settings) -> bool:
    for key in _KV_KEYS:
        match config.get(key):
            case None | "FP8" | "fp8" | {"type": "float", "num_bits": 8}:
                continue
        raise config.refuse(key, "Only FP8 KV scales are supported. Export with those, or none.")
    return any(map(config.has, _KV_KEYS))


def _scheme(settings: Settings) -> Scheme:
    scheme = _ALGORITHMS.get(settings.text("quant_algo").upper())
    if scheme is None:
        raise settings.refuse("quant_algo", f"Only {', '.join(_ALGORITHMS)} are supported. {USE_FP8}")
    grouped = settings.section("config_groups").section("group_0").section("weights")
    sized = next((each for each in (settings, grouped) if each.has("group_size")), None)
    if scheme == MXFP8:
        if sized and sized.count("group_size") != MX_GROUP:
            raise sized.refuse("group_size", f"In MXFP8 it must be {MX_GROUP}.")
    elif sized and isinstance(scheme.weights, tuple):
        return replace(scheme, weights=(sized.count("group_size"), sized.count("group_size")))
    return scheme
