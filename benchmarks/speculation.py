"""What speculation costs, in the engine's own process: a round against a plain step, and useless drafts under load.

With random weights a drafter is never right, so a round yields one token and its time is that of a step.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from gpu_timing import print_header, print_row, require_gpu
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.run.engine import Engine
from fp8_server.engine.workers.start import start_engine

LOADS = {"chat": (32, 96), "batch": (256, 256)}  # Clients and requests, of 1024 + 256 tokens.
CASES = ("none", "pinned", "paced")
DRAFT_VOCAB_SIZE = 32000


def write_eagle3(target: Path, folder: Path, device: torch.device) -> None:
    """A head of random weights, in the shapes of those published for Llama."""
    config = json.loads((target / "config.json").read_text())
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    tokens = min(DRAFT_VOCAB_SIZE, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "draft_vocab_size": tokens}))
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{name}_proj": (rows, 2 * hidden) for name, rows in (("q", hidden), ("k", keys), ("v", keys))}
    layer |= {"self_attn.o_proj": (hidden, hidden), "mlp.down_proj": (hidden, inner)}
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden))
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (hidden, 3 * hidden), "lm_head": (tokens, hidden)}
    weights = {
        f"{name}.weight": (torch.randn(shape, device=device) / 50).bfloat16().cpu() for name, shape in shapes.items()
    }
    for name in ("midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm", "norm"):
        weights[f"{name}.weight"] = torch.ones(hidden, dtype=torch.bfloat16)
    save_file(weights | {"d2t": torch.zeros(tokens, dtype=torch.int64)}, folder / "model.safetensors")


def add(engine: Engine, number: int, prompt_tokens: int, new_tokens: int) -> None:
    prompt = random.choices(range(engine.info.vocab_size), k=prompt_tokens)
    engine.add(Request(number, prompt, new_tokens, ignore_eos=True))


def step_milliseconds(engine: Engine, with_profile: bool, steps: int = 60) -> float:
    add(engine, 0, 512, 512)
    while not engine.step().tokens:
        pass
    for _ in range(10):
        engine.step()
    began = time.perf_counter()
    for _ in range(steps):
        engine.step()
    seconds = time.perf_counter() - began
    assert engine.has_work, "The reply ended while it was being timed."
    if with_profile:
        print_profile(engine)
    engine.reset()
    return 1000 * seconds / steps


def print_profile(engine: Engine, steps: int = 8) -> None:
    """Kernels overlap, so each is charged from the end of the one before it to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.synchronize()
        for _ in range(steps):
            engine.step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda kernel: kernel.time_range.end)
    spent: Counter[str] = Counter()
    launches = Counter(kernel.name[:70] for kernel in kernels)
    last_end = kernels[0].time_range.start
    for kernel in kernels:
        spent[kernel.name[:70]] += kernel.time_range.end - last_end
        last_end = kernel.time_range.end
    for name, microseconds in spent.most_common(18):
        print(f"{microseconds / steps:8.1f} us {launches[name] / steps:6.1f} x {name}")


def tokens_per_second(engine: Engine, clients: int, requests: int) -> float:
    began = time.perf_counter()
    added = ended = 0
    while ended < requests:
        while added < min(ended + clients, requests):
            add(engine, added, 1024, 256)
            added += 1
        ended += sum(token.finish_reason is not None for token in engine.step().tokens)
    seconds = time.perf_counter() - began
    engine.reset()
    return requests * 256 / seconds


def sized_for(options: EngineOptions, loads: list[str]) -> EngineOptions:
    """One stream needs few graphs and kernels, so its engine starts sooner."""
    if not loads:
        return replace(options, max_batch_size=1, max_batch_prefill_tokens=60, max_batch_total_tokens=1024)
    clients = max(LOADS[name][0] for name in loads)
    return replace(options, max_batch_size=clients, max_total_tokens=2048, max_batch_total_tokens=(clients + 1) * 1280)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("--drafter", default="eagle3", help="as for serve; eagle3 makes a random head")
    parser.add_argument("--speculate", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="paced lets the engine choose")
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=list(LOADS))
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one stream's steps")
    args = parser.parse_args()
    device = require_gpu()
    print_header(["Drafts", "Measure", "Result", "Drafts verified so far", "Accepted"])
    with tempfile.TemporaryDirectory() as folder:
        if args.drafter == "eagle3":
            write_eagle3(args.model, Path(folder), device)
        for case in args.cases:
            options = EngineOptions(str(args.model), kv_cache_dtype="fp8_e4m3fn")
            if case != "none":
                drafter = folder if args.drafter == "eagle3" else args.drafter
                options = replace(options, speculate=args.speculate, drafter=drafter, fixed_drafts=case == "pinned")
            measure(case, options, [] if options.fixed_drafts else args.loads, args.profile and case != "paced")
            gc.collect()
            torch.cuda.empty_cache()


def measure(case: str, options: EngineOptions, loads: list[str], with_profile: bool) -> None:
    def report(name: str, result: object) -> None:
        print_row([case, name, result, *map(sum, engine.step().drafts)])

    random.seed(0)
    engine = start_engine(sized_for(options, loads))
    report("one stream, ms a step", f"{step_milliseconds(engine, with_profile):.3f}")
    for name in loads:
        report(f"{name}, tokens/s", tokens_per_second(engine, *LOADS[name]))
    engine.close()


if __name__ == "__main__":
    main()
