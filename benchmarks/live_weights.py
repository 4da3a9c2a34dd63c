"""What adapters cost, and how long a swap of the checkpoint and a sleep take. It drives the engine without HTTP.

python benchmarks/synthetic_checkpoint.py /tmp/m && python benchmarks/live_weights.py /tmp/m
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

import torch
from gpu_timing import print_header, print_row, require_gpu
from safetensors.torch import save_file

from fp8_loaders.files.checkpoint import open_checkpoint
from fp8_server.engine import orders
from fp8_server.engine.live.engine import LiveEngine
from fp8_server.engine.messages import Request
from fp8_server.engine.options import EngineOptions
from fp8_server.engine.workers.start import start_live_engine
from fp8_server.model.families import read_config

NEW_TOKENS = 256


def write_adapter(model: str, folder: Path, rank: int) -> None:
    """On all projections."""
    tensors = {}
    for group in read_config(open_checkpoint(model).config).layout().linears.values():
        for slot in (slot for slot in group if slot.module.endswith("_proj") and slot.expert is None):
            for half, shape in (("A", (rank, slot.in_features)), ("B", (slot.out_features, rank))):
                tensors[f"base_model.model.{slot.module}.lora_{half}.weight"] = torch.randn(shape).bfloat16() / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def run(
    engine: LiveEngine, adapters: Sequence[str | None], prompt_tokens: int, new_tokens: int, turns: int
) -> tuple[float, float]:
    """A client for each of `adapters`. Returns tokens per second, and the mean milliseconds between a reply's."""
    ids = count()
    clients: dict[int, tuple[str | None, int]] = {}
    first_at: dict[int, float] = {}
    gaps = []

    def send(adapter: str | None, turn: int) -> None:
        prompt = random.choices(range(engine.info.vocab_size), k=prompt_tokens)
        request = Request(next(ids), prompt, new_tokens, ignore_eos=True, adapter=adapter)
        clients[request.id] = adapter, turn
        engine.add(request)

    began = time.perf_counter()
    for adapter in adapters:
        send(adapter, 1)
    while engine.has_work:
        report = engine.step()
        assert not report.failures
        now = time.perf_counter()
        for token in report.tokens:
            first_at.setdefault(token.request_id, now)
            if token.finish_reason:
                gaps.append((now - first_at[token.request_id]) / (new_tokens - 1))
                adapter, turn = clients[token.request_id]
                if turn < turns:
                    send(adapter, turn + 1)
    return len(gaps) * new_tokens / (time.perf_counter() - began), 1e3 * sum(gaps) / len(gaps)


def until_next_token(engine: LiveEngine, change: Callable[[], None]) -> str:
    began = time.perf_counter()
    change()
    engine.add(Request(0, [1] * 16, 1))
    while engine.has_work:
        engine.step()
    return f"{time.perf_counter() - began:.2f}"


def time_sleep(engine: LiveEngine) -> None:
    began = time.perf_counter()
    engine.carry_out(orders.Sleep())
    print(
        f"Falling asleep: {time.perf_counter() - began:.2f} s. Still held: {torch.cuda.memory_reserved() / 1e9:.2f} GB"
    )
    print(f"Waking, until the next token: {until_next_token(engine, lambda: engine.carry_out(orders.Wake()))} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=8, help="0 measures an engine without slots for any")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--turns", type=int, default=2, help="requests of each client in chat")
    parser.add_argument("--swaps", type=int, default=3)
    parser.add_argument("--sleep", action="store_true", help="also time sleeping and waking")
    args = parser.parse_args()
    require_gpu()
    names = [str(index) for index in range(args.adapters)]
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(args.model, Path(folder), args.rank)
        adapters = tuple(orders.LoadAdapter(name, folder) for name in names)
        options = EngineOptions(args.model, kv_cache_dtype="fp8_e4m3fn", adapters=adapters, weight_updates=True)
        engine = start_live_engine(options)

    print_header(["Engine", "single, ms per token", "chat, tokens/s"])
    cases = {"Idle slots": [None], "Adapters": names} if names else {"No slots": [None]}
    for title, used in cases.items():
        clients = [used[client % len(used)] for client in range(32)]
        run(engine, clients[:9], 1024, 2, 1)  # Compiles what steps outside the graphs need.
        single = run(engine, used[:1], 512, NEW_TOKENS, 1)[1]
        chat = run(engine, clients, 1024, NEW_TOKENS, args.turns)[0]
        print_row([title, f"{single:.2f}", chat])

    print()
    for _ in range(args.swaps):
        seconds = until_next_token(engine, lambda: engine.carry_out(orders.LoadWeights(args.model)))
        print(f"A swap, until the next token: {seconds} s", flush=True)
    if args.sleep:
        time_sleep(engine)


if __name__ == "__main__":
    main()
