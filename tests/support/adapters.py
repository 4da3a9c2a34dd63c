"""Adapters that PEFT itself makes and saves, and its logits with them."""

import copy

import torch


def peft_adapter(model, folder, seed=0, size=0.02, **settings):
    """Saves a random adapter for a copy of `model`, and returns that copy."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = get_peft_model(copy.deepcopy(model), config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.copy_((torch.randn(parameter.shape, generator=generator) * size).bfloat16())
    adapted.save_pretrained(folder, save_embedding_layers=False)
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
