"""Adapters in PEFT's format, and transformers' models with them."""

import copy
import json

import torch
from safetensors.torch import save_file


def peft_adapter(model, folder, seed=0, size=0.02, **settings):
    """Saves a random adapter for a copy of `model`, and returns that copy."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = copy.deepcopy(model)
    # In families that it knows, some versions of PEFT take a shared expert's `up_proj` to mean the routed experts'.
    model.config.model_type = "unnamed"
    adapted = get_peft_model(model, config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.copy_((torch.randn(parameter.shape, generator=generator) * size).bfloat16())
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


class _Updated(torch.nn.Module):
    def __init__(self, base, update):
        super().__init__()
        self.base, self.update = base, update

    def forward(self, x):
        return self.base(x) + x @ self.update.T


def formula_adapter(model, folder, seed=0, size=0.02, rank=4):
    """As `peft_adapter`, from LoRA's formula, for machines without PEFT."""
    adapted, tensors, alpha = copy.deepcopy(model), {}, 6
    generator = torch.Generator().manual_seed(seed)
    modules = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name in modules:
        base = adapted.get_submodule(name)
        shapes = (rank, base.in_features), (base.out_features, rank)
        a, b = ((torch.randn(shape, generator=generator) * size).bfloat16().float() for shape in shapes)
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        adapted.set_submodule(name, _Updated(base, alpha / rank * b @ a))
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return adapted


def logits_of(model, token_ids):
    with torch.no_grad():
        return model(torch.as_tensor(token_ids)[None]).logits[0]


def real_model(draft):
    """transformers' model with the draft's real weights. Its quantized layers round their own inputs alone."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = {key: value for key, value in draft.config.items() if key != "quantization_config"}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
    model.load_state_dict(draft.real, strict=False)
    for module, rounder in draft.rounders.items():
        model.get_submodule(module).register_forward_pre_hook(lambda _, args, rounder=rounder: rounder(args[0]))
    return model
