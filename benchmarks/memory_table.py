"""The memory that large models need on each rank, from their load plans. It needs no GPU, and downloads nothing.

Each model is planned from a sparse file that has its headers and no content.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from synthetic_checkpoint import LLAMA_8B, QWEN3_30B_A3B

from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.families import read_config
from fp8_server.model.planning import plan_model, shard_model
from fp8_server.model.summary import summarize


def grown(config: dict[str, Any], layers: int, hidden: int, heads: int, **more: int) -> dict[str, Any]:
    return config | {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads} | more


MODELS = {
    "Llama-3.1-8B": (LLAMA_8B, [1]),
    "Qwen3-30B-A3B": (QWEN3_30B_A3B, [1]),
    "Llama-3.1-70B": (grown(LLAMA_8B, 80, 8192, 64, intermediate_size=28672), [1, 2, 4]),
    "Qwen3-235B-A22B": (grown(QWEN3_30B_A3B, 94, 4096, 64, moe_intermediate_size=1536), [4, 8]),
    "Llama-3.1-405B": (grown(LLAMA_8B, 126, 16384, 128, intermediate_size=53248), [8, 16]),
}


def write_hollow_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """With 128x128 block scales."""
    layout = read_config(config).layout()
    tensors = {name: ("BF16", shape) for name, shape in layout.tensors.items()}
    for slot in (slot for group in layout.linears.values() for slot in group):
        shape, quantized = (slot.out_features, slot.in_features), not slot.router and slot.module != "lm_head"
        tensors[f"{slot.module}.weight"] = ("F8_E4M3" if quantized else "BF16", shape)
        if quantized:
            tensors[f"{slot.module}.weight_scale_inv"] = ("F32", tuple(-(-size // 128) for size in shape))
    header, end = {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: item[1][0]):
        size = math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def main() -> None:
    print("| Model | Ranks | Weights on the first rank, GB | On each other, GB | FP8 cache on each, kB a token |")
    print("|---|---|---|---|---|")
    for name, (stored_config, rank_counts) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_hollow_checkpoint(Path(folder), stored_config)
            model = plan_model(open_checkpoint(folder))
        for ranks in rank_counts:
            execution = Execution(torch.device("cpu"), torch.bfloat16)
            first = summarize(shard_model(model, Shard(0, ranks)), execution, "fp8_e4m3fn")
            other = f"{shard_model(model, Shard(1, ranks)).plan.nbytes(torch.bfloat16) / 1e9:.1f}" if ranks > 1 else "-"
            cache = first["kv_cache"]["bytes_per_token"] / 1e3
            print(f"| {name} | {ranks} | {first['weight_bytes'] / 1e9:.1f} | {other} | {cache:.0f} |", flush=True)


if __name__ == "__main__":
    main()
