"""What the kernel benchmarks share."""

import argparse
from collections.abc import Callable, Iterable

import torch
import triton


def limits_parser(description: str) -> argparse.ArgumentParser:
    """Arguments for the hardware's limits. The defaults are those of the H100 SXM's data sheet."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--bandwidth", type=float, default=3.35, help="of the GPU's memory, in TB/s")
    parser.add_argument("--tflops", type=float, default=989, help="dense, in 16 bits; FP8 is taken as twice that")
    return parser


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    return torch.device("cuda", torch.cuda.current_device())


def microseconds(work: Callable[[], object], replays: int = 10) -> float:
    """The mean time of `work` in a CUDA graph, which leaves Python's time out."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / replays


def print_header(titles: list[str]) -> None:
    print_row(titles)
    print_row("---" for _ in titles)


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(f"{cell:.0f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
