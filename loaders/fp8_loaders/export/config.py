"""Our schemes in the words of compressed-tensors: the reverse of `dialects.compressed_tensors`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8.numbers.formats import E4M3
from fp8.numbers.scaled_tensor import Granularity
from fp8_loaders.dialects.compressed_tensors import NAME
from fp8_loaders.dialects.description import MXFP8, Scheme
from fp8_loaders.export.staging import ExportError

CANNOT_EXPRESS = "compressed-tensors cannot express that. Serve this checkpoint as it is, or quantize its 16-bit model."


def is_mxfp8(scheme: Scheme) -> bool:
    return scheme.power_of_two and scheme.weights == MXFP8.weights and scheme.activations in (None, MXFP8.activations)


def as_exponent_bytes(module: str, scale: Tensor) -> Tensor:
    exponents = scale.cpu().to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.float(), scale.cpu()):
        raise ExportError(f"{module} is MXFP8, except that its weight scales are not powers of two. {CANNOT_EXPRESS}")
    return exponents.view(torch.uint8)


def require_expressible(module: str, scheme: Scheme, code_dtype: torch.dtype) -> None:
    """Refuse a layer that would compute something else once it is written."""
    obstacles = [
        f"{what} in {str(dtype).removeprefix('torch.float8_')}"
        for what, dtype in (("weights", code_dtype), ("activations", scheme.activation_dtype or E4M3))
        if dtype != E4M3
    ]
    if scheme.activations is not None and not scheme.static:
        if scheme.upper_bound is not None:
            obstacles.append(f"an activation upper bound (activation_scale_ub) of {scheme.upper_bound:g}")
        if scheme.power_of_two and not is_mxfp8(scheme):
            obstacles.append("activation scales that are rounded to powers of two (ue8m0)")
        if isinstance(scheme.activations, tuple) and scheme.activations[0] > 1:
            obstacles.append("activation scales for blocks of several tokens")
    if obstacles:
        raise ExportError(f"{module} has {' and '.join(obstacles)}. {CANNOT_EXPRESS}")


def quantization_config(
    schemes: Mapping[str, Scheme], ignore: Iterable[str], kv_strategy: str | None
) -> dict[str, Any]:
    """For config.json. `schemes` has every FP8 module, and `kv_strategy` is tensor, attn_head or None."""
    modules_of = defaultdict(list)
    for module, scheme in schemes.items():
        modules_of[scheme].append(module)
    # A name wins over a class, so the commonest scheme need not list its modules.
    by_size = sorted(modules_of, key=lambda scheme: -len(modules_of[scheme]))
    groups = [_group(scheme, modules_of[scheme] if index else ["Linear"]) for index, scheme in enumerate(by_size)]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignore),
        "kv_cache_scheme": _arguments({"strategy": kv_strategy}, dynamic=False) if kv_strategy else None,
    }


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    assert scheme.weights is not None
    inputs = scheme.activations and _arguments(_strategy(scheme.activations, "token"), dynamic=not scheme.static)
    weights = _arguments(_strategy(scheme.weights, "channel"), dynamic=False)
    storage = "float-quantized" if inputs else "naive-quantized"
    if is_mxfp8(scheme):
        storage = "mxfp8-quantized"
        for arguments in filter(None, (weights, inputs)):
            arguments["scale_dtype"] = "torch.uint8"
    return {"targets": targets, "format": storage, "weights": weights, "input_activations": inputs}


def _strategy(granularity: Granularity, row_name: str) -> dict[str, Any]:
    if isinstance(granularity, str):
        return {"strategy": row_name if granularity == "row" else "tensor"}
    if granularity[0] == 1:
        return {"strategy": "group", "group_size": granularity[1]}
    return {"strategy": "block", "block_structure": list(granularity)}


def _arguments(strategy: dict[str, Any], dynamic: bool) -> dict[str, Any]:
    return {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic, **strategy}
