"""Loads a checkpoint into transformers' own model, through the same plan and reader as the server."""

import logging
import os
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from fp8 import Fp8Linear, ScaledTensor
from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import Checkpoint, open_checkpoint
from fp8_loaders.files.settings import Settings
from fp8_loaders.load import load_weights
from fp8_loaders.placement import choose_dtype, resolve_device
from fp8_loaders.plan.layout import LinearSlot, ModelLayout
from fp8_loaders.plan.load_plan import plan_load, read_contents
from fp8_loaders.weights import LinearWeights

logger = logging.getLogger(__name__)

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Other subclasses of nn.Linear compute something of their own, and cannot be replaced.
_PLAIN_LINEARS = ("Linear", "FalconLinear")


def from_pretrained(
    id_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
) -> PreTrainedModel:
    """A dense causal language model in evaluation mode, whose FP8 layers are `Fp8Linear`."""
    device = resolve_device(device)
    checkpoint = open_checkpoint(id_or_folder, revision=revision)
    dtype = choose_dtype(dtype, checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"))
    model = _empty_model(checkpoint, dtype)
    stored_names = _stored_names(model, read_contents(checkpoint)[0].tensors)
    plan = plan_load(checkpoint, _layout(model, stored_names))
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if plan.kv_scales:
        logger.warning("The checkpoint's KV scales are unused, as transformers keeps its cache in %s.", dtype)

    _compute_buffers(model, device)
    weights = load_weights(plan, device, dtype)
    for name, (linear,) in weights.linears.items():
        _install_linear(model, name, linear)
    for name, stored_name in stored_names.items():
        if stored_name in weights.tensors:
            _install(model, name, weights.tensors[stored_name])
    for copy, original in model.all_tied_weights_keys.items():
        _install(model, copy, model.get_parameter(original))
    if generation := checkpoint.optional_json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(dict(generation.values))
    if any(product.scheme for product in plan.products()):
        model.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
    return model.eval()


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ValueError(
        "save_pretrained would write FP8 codes without their quantization config, which loads as nonsense. "
        "Keep the original checkpoint, or convert it with `fp8-server quantize`."
    )


def _empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    settings = Settings(checkpoint.config, "config.json: ")
    model_type = settings.text("model_type")
    if model_type == "mistral" and settings.has("layer_types"):
        model_type = "ministral"  # As AutoConfig reads it.
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise settings.refuse(
            "model_type",
            "transformers has no causal language model of that type, and a checkpoint's own code is never run. "
            "If the model is new, upgrade transformers.",
        )
    for key in _EXPERT_COUNTS:
        if settings.get(key) not in (None, 0, 1):
            raise settings.refuse(key, "Mixtures of experts are not supported. Choose a dense model.")
    # Without these keys, transformers sets up no quantization of its own.
    values = {k: v for k, v in checkpoint.config.items() if k not in ("quantization_config", "compression_config")}
    try:
        config = CONFIG_MAPPING[model_type].from_dict(values | {"model_type": model_type})
        config.name_or_path = checkpoint.name
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # Each architecture rejects bad values in its own way.
        reason = " ".join(str(error).split())
        raise CheckpointError(f"config.json: transformers cannot build this model ({reason}). Correct it.") from error


def _stored_names(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, str]:
    """For each tensor of the model, its name in the checkpoint: transformers has renamed modules over time."""
    state = model.state_dict()
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    names = {name: name for name in state}
    for name in (name.replace("._weight_qdata", ".weight") for name in stored):
        renamed, _ = rename_source_key(name, renamings, [], model.base_model_prefix, state)
        if renamed in names:
            names[renamed] = name
    return names


def _layout(model: PreTrainedModel, stored_names: dict[str, str]) -> ModelLayout:
    tied = model.all_tied_weights_keys
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}
    linears = {}
    attentions = {}
    for name, module in model.named_modules():
        weight = f"{name}.weight"
        if type(module).__name__ in _PLAIN_LINEARS and weight in shapes and weight not in tied.values():
            stored = stored_names[weight].removesuffix(".weight")
            rows, cols = shapes.pop(weight)
            linears[name] = (LinearSlot(stored, rows, cols, bias=shapes.pop(f"{name}.bias", None) is not None),)
            parent = stored.rpartition(".")[0]
            if parent.endswith(("attn", "attention")):
                config = model.config.get_text_config()
                attentions[parent] = getattr(config, "num_key_value_heads", getattr(config, "num_attention_heads", 1))
    unused = dict.fromkeys(model._keys_to_ignore_on_load_unexpected or (), "transformers ignores it")
    unused[r"\.(attn|attention)\.(masked_)?bias$"] = "causal masks are computed"
    return ModelLayout(
        linears,
        {stored_names[name]: shape for name, shape in shapes.items()},
        attentions,
        tied={stored_names[copy]: stored_names[original] for copy, original in tied.items()},
        unused=unused,
    )


def _compute_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Fill what no checkpoint stores, such as RoPE frequencies. Parameters are still empty, so they cost nothing."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _install(model, name, torch.zeros_like(buffer, device=device))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def _install_linear(model: nn.Module, name: str, linear: LinearWeights) -> None:
    if isinstance(linear.weight, ScaledTensor):
        layer = Fp8Linear(
            linear.weight,
            linear.bias,
            activations=linear.activations,
            input_scale=linear.input_scale,
            scale_upper_bound=linear.scale_upper_bound,
            power_of_two=linear.power_of_two,
            activation_dtype=linear.activation_dtype,
        )
        model.set_submodule(name, layer)
        return
    _install(model, f"{name}.weight", linear.weight)
    if linear.bias is not None:
        _install(model, f"{name}.bias", linear.bias)


def _install(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(getattr(module, attribute), nn.Parameter) and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(module, attribute, tensor)
