"""Where the GPU's time goes in real engine steps, in microseconds per step.

Kernels overlap, so each is charged from the end of the one before it to its own end.
"""

import argparse
import random
from collections import Counter

import torch
from gpu_timing import print_header, print_row, require_gpu
from torch.profiler import ProfilerActivity, profile

from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.workers.start import start_engine

# Requests, prompt tokens, and decode steps to profile. With none, it is the prefill that is profiled.
CASES = ((1, 640, 8), (32, 1152, 8), (256, 1152, 4), (32, 8320, 4), (1, 8192, 0))
# A kernel counts under the first group that has a piece of its name.
GROUPS = {
    "FP8 products": ("_matmul_kernel", "_experts", "e4m3", "nvjet_qq", "nvjet_sm90_qq"),
    "Attention": ("_attend_part", "_stream", "_merge", "_prefill", "_flash", "_dequantize", "_align"),
    "Norms, RoPE and SwiGLU": ("_add_norm", "_rope_append", "_activate", "_copy_kernel"),
    "Output layer": ("nvjet", "gemm", "gemv", "_split_input", "_bound", "_rescore"),
    "Sampling, copies and waiting": ("",),
}


def measure(engine: Engine, requests: int, prompt_tokens: int, steps: int) -> Counter[str]:
    for number in range(requests):
        prompt = random.choices(range(engine.info.vocab_size), k=prompt_tokens)
        engine.add(Request(number, prompt, 100 if steps else 1, ignore_eos=True))
    while steps and engine.step().method != "decode":
        pass
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.synchronize()
        for _ in range(steps or 1):
            engine.step()
        torch.cuda.synchronize()
    engine.reset()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda kernel: kernel.time_range.end)
    spent: Counter[str] = Counter()
    last_end = kernels[0].time_range.start
    for kernel in kernels:
        group = next(group for group, pieces in GROUPS.items() if any(piece in kernel.name for piece in pieces))
        spent[group] += (kernel.time_range.end - last_end) / (steps or 1)
        last_end = kernel.time_range.end
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id, with a context of at least 8420 tokens")
    args = parser.parse_args()
    require_gpu()
    engine = start_engine(EngineOptions(args.model, kv_cache_dtype="fp8_e4m3fn"))
    print_header(["Step", *GROUPS, "All"])
    for requests, prompt_tokens, steps in CASES:
        spent = measure(engine, requests, prompt_tokens, steps)
        case = f"{'decode' if steps else 'prefill'}, {requests} x {prompt_tokens}"
        print_row([case, *(float(spent[group]) for group in GROUPS), float(spent.total())])


if __name__ == "__main__":
    main()
