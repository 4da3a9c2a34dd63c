"""Time and peak memory of loading a checkpoint from the page cache, beside safetensors.load_file.

A random model of the same widths and a tenth of the layers and vocabulary is loaded too: in FP8, to show how the
figures grow, and in 16 bits with `--quantize fp8`. Each load is the first of a new process. Times include planning
and the fingerprint; host memory counts from after the imports and the creation of the GPU's context.
"""

import argparse
import multiprocessing
import platform
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from synthetic_checkpoint import write_checkpoint

from fp8_loaders.errors import CheckpointError
from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_loaders.files.headers import read_headers
from fp8_loaders.fingerprint import fingerprint
from fp8_loaders.load import load_weights
from fp8_loaders.placement import resolve_device
from fp8_loaders.plan.load_plan import LoadPlan, plan_load
from fp8_server.model.families import read_config


def plan(folder: Path, quantize: str | None = None) -> LoadPlan:
    checkpoint = open_checkpoint(folder)
    return plan_load(checkpoint, read_config(checkpoint.config).layout(), quantize=quantize)


def weight_files(folder: Path) -> list[Path]:
    tensors = read_headers(open_checkpoint(folder).files).tensors
    return sorted({folder / tensor.file for tensor in tensors.values()})


def ours(folder: Path, device: torch.device, quantize: str | None = None) -> object:
    planned = plan(folder, quantize)
    weights = load_weights(planned, device, torch.bfloat16)
    return weights, fingerprint(planned, weights)


def ours_quantizing(folder: Path, device: torch.device) -> object:
    return ours(folder, device, "fp8")


def with_safetensors(folder: Path, device: torch.device) -> object:
    shards = [load_file(file, device=str(device)) for file in weight_files(folder)]
    # On a CPU, load_file only maps the file, and reads nothing until a tensor is used.
    return shards if device.type == "cuda" else [tensor.clone() for shard in shards for tensor in shard.values()]


def measure(label: str, load: Callable[[Path, torch.device], object], folder: Path, device_name: str) -> str:
    device, process, done = resolve_device(device_name), psutil.Process(), threading.Event()
    on_gpu = device.type == "cuda"
    torch.zeros(1, device=device).item()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    weights = load(folder, device)
    if on_gpu:
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - began
    done.set()
    host = max(*resident, process.memory_info().rss) - resident[0]
    on_device = "- | -"
    if on_gpu:
        final, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        on_device = f"{final / 1e9:.2f} | {(peak - final) / 1e6:.0f}"
    del weights
    read = sum(file.stat().st_size for file in weight_files(folder)) / 1e9
    return f"| {label} | {read:.2f} | {seconds:.3f} | {read / seconds:.1f} | {on_device} | {host / 1e6:.0f} |"


def describe(folder: Path, device_name: str) -> str:
    device, planned = resolve_device(device_name), plan(folder, "fp8")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    first = [group for key, group in planned.linears.items() if key.startswith("model.layers.0.")]
    layer = sum(product.nbytes(torch.bfloat16) for group in first for product in group)
    return f"{name}, {psutil.cpu_count()} cores, torch {torch.__version__}. One FP8 layer is {layer / 1e6:.0f} MB.\n"


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    # Forked, to spare the imports. That works only while this process has not touched the GPU.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def run(folder: Path, device: str, scratch: Path) -> None:
    print(in_new_process(describe, folder, device))
    config = open_checkpoint(folder).config
    tenth = config | {key: max(1, round(config[key] / 10)) for key in ("num_hidden_layers", "vocab_size")}
    for scheme in ("dynamic", "bf16"):
        in_new_process(write_checkpoint, scratch / scheme, tenth, scheme)
    print("| Load | Read, GB | Seconds | GB/s | On the GPU, GB | GPU peak above that, MB | Host peak, MB |")
    print("|---|---|---|---|---|---|---|")
    for case in (
        ("fp8-server, whose first run fills the page cache", ours, folder),
        ("fp8-server", ours, folder),
        ("safetensors.load_file", with_safetensors, folder),
        ("fp8-server, a tenth of the size", ours, scratch / "dynamic"),
        ("fp8-server, that tenth in 16 bits with `--quantize fp8`", ours_quantizing, scratch / "bf16"),
    ):
        print(in_new_process(measure, *case, device), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkpoint; synthetic_checkpoint.py writes one")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(arguments.folder, arguments.device, Path(scratch))
    except CheckpointError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
