"""Each exporter's config and tensor names, mapped onto one description. No dialect loads anything itself."""

from collections.abc import Mapping
from typing import Any

from fp8_loaders.dialects import compressed_tensors, modelopt, quark, torchao, transformers_fp8
from fp8_loaders.dialects.description import USE_FP8, Dialect
from fp8_loaders.files.checkpoint import Checkpoint
from fp8_loaders.files.settings import Settings


def read_dialect(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> Dialect:
    """The checkpoint's dialect. `metadata` is that of its safetensors headers."""
    model = Settings(checkpoint.config, "config.json: ")
    if model.text("expert_dtype", "fp8") != "fp8":
        raise model.refuse("expert_dtype", f"Only FP8 is supported. {USE_FP8}")
    # Early compressed-tensors releases wrote the second key.
    config = model.section("quantization_config") or model.section("compression_config")
    if not config:
        sidecar = checkpoint.optional_json("hf_quant_config.json")
        return modelopt.describe(sidecar, sidecar) if sidecar else Dialect("unquantized")
    match config.text("quant_method", "modelopt" if config.has("quant_algo") else None).lower():
        case "compressed-tensors" | "compressed_tensors":
            return compressed_tensors.describe(config)
        case "fp8":
            return transformers_fp8.describe_fp8(config)
        case "fbgemm_fp8":
            return transformers_fp8.describe_fbgemm(config)
        case "modelopt":
            return modelopt.describe(config, checkpoint.optional_json("hf_quant_config.json"))
        case "quark":
            return quark.describe(config)
        case "torchao":
            return torchao.describe(config, metadata)
    raise config.refuse("quant_method", f"That scheme is not supported. {USE_FP8}")
