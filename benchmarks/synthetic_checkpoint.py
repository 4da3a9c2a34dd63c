"""Write a checkpoint of random weights, for timing only. In FP8, Llama-3.1-8B takes 9.1 GB and Qwen3-30B-A3B 31 GB."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from large_models import MODELS
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch import Tensor

from fp8 import fp8_quantize
from fp8_loaders.plan.layout import LinearSlot
from fp8_server.model.families import read_config

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 0,
}
QWEN3_30B_A3B = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_LARGE = ("Qwen3.5-27B", "Qwen3.5-35B-A3B", "Gemma-4-31B", "Nemotron-3-Nano-30B")
_SHARED = {key: LLAMA_8B[key] for key in ("dtype", "max_position_embeddings", "eos_token_id")}
SHAPES = {"llama-8b": LLAMA_8B, "qwen3-30b-a3b": QWEN3_30B_A3B}
SHAPES |= {name.lower(): MODELS[name] | _SHARED for name in _LARGE}
_FP8 = {"type": "float", "num_bits": 8}
# Scheme -> the weights' granularity, and the compressed-tensors arguments of weights and inputs.
_SCHEMES = {
    "dynamic": ("row", {"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    "static": ("tensor", {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    "block": (
        (128, 128),
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
}
_SHARD_BYTES = 2 << 30


def write_checkpoint(folder: Path, config: dict[str, Any], scheme: str) -> None:
    """`scheme` is dynamic, static, block, or bf16 for no quantization."""
    folder.mkdir(parents=True)
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if scheme != "bf16":
        _, weights, inputs = _SCHEMES[scheme]
        slots = [slot for group in read_config(config).layout().linears.values() for slot in group]
        group = {"targets": ["Linear"], "weights": _FP8 | weights, "input_activations": _FP8 | inputs}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *(slot.module for slot in slots if slot.small)],
        }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, config, scheme)
    tokenizer = Tokenizer(WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, unk_token="w1"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_weights(folder: Path, config: dict[str, Any], scheme: str) -> None:
    torch.manual_seed(0)
    layout = read_config(config).layout()
    shard = {
        name: _random(shape).cpu() if len(shape) > 1 else torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in layout.tensors.items()
    }
    slots = [slot for group in layout.linears.values() for slot in group]
    weight_map: dict[str, str] = {}
    shard_bytes = 0
    for slot in slots:
        tensors = {f"{slot.module}.{name}": tensor.cpu() for name, tensor in _linear(slot, scheme).items()}
        shard |= tensors
        shard_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if slot is slots[-1] or shard_bytes > _SHARD_BYTES:
            file = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            shard, shard_bytes = {}, 0
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _linear(slot: LinearSlot, scheme: str) -> dict[str, Tensor]:
    tensors = {"weight": _random((slot.out_features, slot.in_features))}
    if slot.bias:
        tensors["bias"] = _random((slot.out_features,))
    if scheme != "bf16" and slot.module != "lm_head" and not (slot.router or slot.small):
        tensors["weight"], tensors["weight_scale"] = fp8_quantize(tensors["weight"], granularity=_SCHEMES[scheme][0])
        if scheme == "static":
            tensors["input_scale"] = torch.tensor([0.05])
    return tensors


def _random(shape: tuple[int, ...]) -> Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="must not exist yet")
    parser.add_argument("--scheme", choices=[*_SCHEMES, "bf16"], default="dynamic")
    parser.add_argument("--shapes", choices=SHAPES, default="llama-8b")
    parser.add_argument("--layers", type=int, help="by default, as many as the model has")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists. Name a new folder.")
    config = SHAPES[arguments.shapes]
    layers = arguments.layers or config["num_hidden_layers"]
    config = config | {"num_hidden_layers": layers}
    if "hybrid_override_pattern" in config:
        config["hybrid_override_pattern"] = config["hybrid_override_pattern"][:layers]
    write_checkpoint(arguments.folder, config, arguments.scheme)


if __name__ == "__main__":
    main()
