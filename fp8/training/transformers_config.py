"""Tells a transformers model that its weights are FP8, so that no loader takes the codes that it saves for weights."""

import sys
from typing import Any

from torch import nn

from fp8.training.linear import TrainingLinear


def set_quantization_config(model: nn.Module) -> None:
    """Give each outermost transformers model in `model` the `quantization_config` of its FP8 weights."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers is None:  # Then no model is of that kind, and the import would take seconds.
        return
    if not isinstance(model, transformers.PreTrainedModel):
        for child in model.children():
            set_quantization_config(child)
        return
    targets: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, TrainingLinear) and layer.weight_scale is not None:
            targets.setdefault("channel" if layer.recipe.per_axis else "tensor", []).append(name)
    if targets:
        model.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": "float-quantized",
            "config_groups": {f"group_{index}": _group(*group) for index, group in enumerate(targets.items())},
        }


def _group(strategy: str, modules: list[str]) -> dict[str, Any]:
    codes = {"type": "float", "num_bits": 8, "symmetric": True}
    return {
        "targets": modules,
        "weights": codes | {"strategy": strategy, "dynamic": False},
        "input_activations": codes | {"strategy": "token", "dynamic": True},
    }
