"""Writes checkpoints that no fixture covers, and computes what they mean. Shares no code with the product."""

import json
import shutil

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from checkpoints import CHECKPOINTS

E4M3, FNUZ, E5M2 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2
WHOLE = 1 << 20  # A block side that covers any matrix here.
TENSOR, ROW = (WHOLE, WHOLE), (1, WHOLE)
ATTENTION = "model.layers.0.self_attn"
# Settings for `random_model`.
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_conv_kernel_dim": 3}
HYBRID |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
SPARSE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
Q, K, V, OUT = (f"{ATTENTION}.{letter}_proj" for letter in "qkvo")


class Draft:
    """An editable copy of a fixture. `real` and `rounders` record what `quantize` meant its layers to compute."""

    def __init__(self, name="base-bf16"):
        self.source = CHECKPOINTS / name
        self.config = json.loads((self.source / "config.json").read_text())
        with safe_open(self.source / "model.safetensors", "pt") as file:
            self.tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
            self.metadata = file.metadata() or {}
        self.real = dict(self.tensors)
        self.rounders = {}

    @property
    def quantization(self):
        return self.config.setdefault("quantization_config", {})

    @property
    def projections(self):
        return sorted(name.removesuffix(".weight") for name in self.real if name.endswith("_proj.weight"))

    def quantize(self, module, block, rounder=None, *, dtype=E4M3, scale_name="weight_scale", power_of_two=False):
        weight = self.tensors[f"{module}.weight"]
        scale = block_scales(weight, block, dtype, power_of_two=power_of_two)
        codes = to_codes(weight, spread(scale, block, weight.shape), dtype)
        self.tensors |= {f"{module}.weight": codes, f"{module}.{scale_name}": scale}
        self.real[f"{module}.weight"] = codes.double() * spread(scale, block, weight.shape).double()
        if rounder:
            self.rounders[module] = rounder

    def save(self, folder, shards=1):
        shutil.copytree(self.source, folder, ignore=shutil.ignore_patterns("model*", "expected*"), dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        names = sorted(self.tensors)
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        weight_map = {}
        # Dealt out in turn, so that weights and their scales land in different files.
        for number, file in enumerate(files if shards > 1 else ["model.safetensors"]):
            part = {name: self.tensors[name].contiguous().clone() for name in names[number::shards]}
            save_file(part, folder / file, self.metadata)
            weight_map |= dict.fromkeys(part, file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    def reference_logits(self, ids, *, weight_only=False):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
        report = model.load_state_dict(self.real, strict=False)
        assert not report.unexpected_keys and set(report.missing_keys) <= {"lm_head.weight"}
        for module, rounder in {} if weight_only else self.rounders.items():
            model.get_submodule(module).register_forward_pre_hook(lambda _, args, rounder=rounder: rounder(args[0]))
        with torch.no_grad():
            return model(torch.as_tensor(ids)[None]).logits[0]


def retrained(name):
    """Every weight and scale has changed, and scales that were equal still are."""
    draft = Draft(name)
    for key, tensor in draft.tensors.items():
        if tensor.dtype == E4M3:
            draft.tensors[key] = tensor.view(torch.uint8).roll(1, -1).view(E4M3)
        elif tensor.is_floating_point() and tensor.itemsize > 1:
            draft.tensors[key] = tensor * 0.75
    return draft


def block_scales(matrix, block, dtype=E4M3, *, power_of_two=False, cap=torch.inf):
    bands = matrix.float().abs().split(block[0])
    largest = torch.tensor([[tile.max() for tile in band.split(block[1], 1)] for band in bands])
    scale = largest.clamp(1e-12, cap) / torch.finfo(dtype).max
    return scale.double().log2().ceil().exp2().float() if power_of_two else scale


def spread(scale, block, shape):
    return scale[torch.arange(shape[0]) // block[0]][:, torch.arange(shape[1]) // block[1]]


def to_codes(values, scale, dtype=E4M3):
    return (values.float() / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def static(scale, dtype=E4M3):
    return lambda x: to_codes(x, scale, dtype).float() * scale


def dynamic(width=WHOLE, dtype=E4M3, **options):
    def rounder(x):
        rows = x.reshape(-1, x.shape[-1])
        scale = spread(block_scales(rows, (1, width), dtype, **options), (1, width), rows.shape)
        return (to_codes(rows, scale, dtype).float() * scale).view(x.shape)

    return rounder


def fp8_arguments(strategy, **more):
    """One side of a compressed-tensors scheme."""
    return {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, "dynamic": False, **more}


def random_model(model_type, model_class=None, **settings):
    """A small transformers model in which every parameter matters: biases and norms are random too."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 260, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 256, "bos_token_id": None, "eos_token_id": 258}
    build = model_class or AutoModelForCausalLM.from_config
    return randomized(build(AutoConfig.for_model(model_type, **sizes | settings)).eval())


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.copy_((1 + noise / 4 if is_gain else noise / 8).bfloat16())
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) / 8)
        elif name.endswith("layer_scalar"):
            buffer.copy_(0.5 + torch.rand(1, generator=generator))
    return model


def draft_of(model, folder):
    """`model` as transformers saves it, with the fixtures' tokenizer."""
    shutil.copytree(CHECKPOINTS / "base-bf16", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    return Draft(folder)
