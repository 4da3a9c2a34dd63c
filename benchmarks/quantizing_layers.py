"""The time that calibrated `quantize` takes for each layer of Llama-3.1-8B's shapes, with random weights and text."""

import argparse
import random
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from synthetic_checkpoint import SHAPES, write_checkpoint

from fp8_loaders.progress import Item
from fp8_server.quality.quantizing import QuantizeOptions, quantize_checkpoint
from fp8_server.quality.windows import TextSample

CONFIG = SHAPES["llama-8b"] | {"vocab_size": 1024}  # The embeddings and the output layer are only copied.


def timed(items: Sequence[Item], label: str) -> Iterable[Item]:
    seconds = []
    for item in items:
        began = time.perf_counter()
        yield item
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    print(f"  {label}: {' + '.join(f'{each:.2f}' for each in seconds)} s", flush=True)


def random_text(path: Path, window: int, tokens: int) -> TextSample:
    draws = random.Random(path.name)
    # Each line is a window, since passages of plain text are cut by their characters.
    lines = (" ".join(f"w{draws.randrange(100)}" for _ in range(window)) for _ in range(tokens // window))
    path.write_text("".join(f'{{"text": "{line}"}}\n' for line in lines))
    return TextSample(path, window, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--budget", action="store_true", help="also meet a --max-kl of half the KL")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoint(folder / "source", CONFIG | {"num_hidden_layers": arguments.layers}, "bf16")
        plain = QuantizeOptions(str(folder / "source"), folder / "out", overwrite=True)
        calibrated = replace(plain, calibration=random_text(folder / "calibration.jsonl", 2048, 32768))

        def run(name: str, options: QuantizeOptions) -> float:
            print(name)
            began = time.perf_counter()
            written = quantize_checkpoint(options, timed)
            peak = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0
            seconds = time.perf_counter() - began
            print(f"  In all: {seconds:.1f} s, {written.calibration_tokens} tokens, at most {peak:.1f} GB on the GPU")
            return written.choice.mean_kl if written.choice else 0.0

        run("dynamic", calibrated)
        run("static with KV scales", replace(calibrated, scheme="static", kv_scales=True))
        if arguments.budget:
            budget = replace(plain, text=random_text(folder / "text.jsonl", 512, 8192))
            whole = run("a limit that is met", replace(budget, max_kl=100))
            print(f"KL {whole:.4f}, then {run('half of that KL', replace(budget, max_kl=whole / 2)):.4f}")


if __name__ == "__main__":
    main()
