"""Where the GPU's time goes in real engine steps, in microseconds per step.

Kernels overlap, so each is charged from the end of the one before it to its own end.
"""

import argparse
import gc
import random
from collections import Counter
from typing import NamedTuple

import torch
from gpu_timing import print_header, print_row, require_gpu
from torch.profiler import ProfilerActivity, profile

from fp8_server.engine.messages import Request, Sampling
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.workers.start import start_engine


class Case(NamedTuple):
    requests: int
    prompt_tokens: int
    decode_steps: int = 0  # With none, it is the prefill that is profiled.
    temperature: float = 0.0

    def __str__(self) -> str:
        kind = "decode" if self.decode_steps else "prefill"
        return f"{kind}, {self.requests} x {self.prompt_tokens}{', sampled' if self.temperature else ''}"


CASES = (
    Case(1, 640, 8),
    Case(32, 1152, 8),
    Case(256, 250, 8, temperature=0.7),
    Case(256, 1152, 4),
    Case(32, 8320, 4),
    Case(8, 1024),
    Case(1, 8192),
)
# A kernel counts under the first group that has a piece of its name.
GROUPS = {
    "FP8 products": ("_matmul_kernel", "_experts", "e4m3", "nvjet_qq", "nvjet_sm90_qq"),
    "Attention": ("_attend_part", "_stream", "_merge", "_prefill", "_flash", "_dequantize", "_align"),
    "Small kernels": ("_add_norm", "_rope_append", "_activate", "_copy_kernel", "_route", "_list_tiles"),
    "Output layer": ("nvjet", "gemm", "gemv", "_split_input", "_bound", "_rescore"),
    "Sampling, copies and waiting": ("",),
}


def measure(engine: Engine, case: Case) -> Counter[str]:
    steps, sampling = case.decode_steps, Sampling(temperature=case.temperature)
    for number in range(case.requests):
        prompt = random.choices(range(engine.info.vocab_size), k=case.prompt_tokens)
        engine.add(Request(number, prompt, 100 if steps else 1, sampling, ignore_eos=True))
    gc.freeze()  # As in a server. A full collection would count as waiting.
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
    for case in CASES:
        spent = measure(engine, case)
        print_row([str(case), *(float(spent[group]) for group in GROUPS), float(spent.total())])


if __name__ == "__main__":
    main()
