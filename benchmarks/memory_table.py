"""The memory that large models need on each rank, from their load plans. It needs no GPU, and downloads nothing.

Each model gets a row for the fewest GPUs on which its weights leave room for a cache, or else for the most that
it can be split among.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from large_models import MODELS, write_hollow_checkpoint

from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server.model.blocks.projection import Execution
from fp8_server.model.blocks.weights import Shard
from fp8_server.model.families import read_config
from fp8_server.model.planning import PlannedModel, plan_model, require_rank_count, shard_model
from fp8_server.model.summary import summarize

GB = 10**9
SHARE_FOR_WEIGHTS = 0.85


def divides(model: PlannedModel, ranks: int) -> bool:
    try:
        require_rank_count(model.architecture, ranks)
    except ValueError:
        return False
    return True


def describe(model: PlannedModel, gpu_bytes: float) -> list[str]:
    total, room = model.plan.nbytes(torch.bfloat16), gpu_bytes * SHARE_FOR_WEIGHTS
    counts = [ranks for ranks in (1, 2, 4, 8, 16, 32, 64) if divides(model, ranks)]
    for ranks in [ranks for ranks in counts if total / ranks < room] or counts[-1:]:
        first = shard_model(model, Shard(0, ranks))
        if first.plan.nbytes(torch.bfloat16) < room:
            break
    summary = summarize(first, Execution(torch.device("cpu"), torch.bfloat16), "fp8_e4m3fn")
    state = summary["recurrent_state"]
    return [
        f"{total / GB:.0f}",
        str(ranks),
        f"{summary['weight_bytes'] / GB:.1f}",
        f"{summary['kv_cache']['bytes_per_token'] / 1e3:.0f}",
        f"{state['bytes_per_sequence'] / 1e6:.0f}" if state else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="by default all")
    parser.add_argument("--gpu-memory", type=float, default=85, help="in GB; an H100 has 85, and an H200 150")
    args = parser.parse_args()
    print("| Model | Weights, GB | GPUs | On the first, GB | FP8 cache, kB a token | Recurrent state, MB a sequence |")
    print("|---|---|---|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            write_hollow_checkpoint(Path(folder), MODELS[name], read_config(MODELS[name]).layout())
            model = plan_model(open_checkpoint(folder))
        print("|", " | ".join([name, *describe(model, args.gpu_memory * GB)]), "|", flush=True)


if __name__ == "__main__":
    main()
