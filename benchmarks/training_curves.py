"""Held-out loss curves of examples/finetune.py, without FP8 and in each way with it. It takes its options too."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_timing import print_header, print_row

EXAMPLE = Path(__file__).parents[1] / "examples/finetune.py"
RUNS = {
    "no FP8": "--recipe=none",
    "rowwise": "--recipe=rowwise",
    "tensorwise": "--recipe=tensorwise",
    "delayed": "--recipe=delayed",
    "rowwise, attention, AdamW": "--fp8-attention --fp8-optimizer",
    "the same, master weights": "--fp8-attention --fp8-optimizer --master-weights",
}


def curve(arguments: list[str]) -> dict[int, float]:
    run = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    if run.returncode:
        raise SystemExit(run.stdout + run.stderr)
    return {point["step"]: point["held_out_loss"] for point in map(json.loads, run.stdout.splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time: a small model leaves a GPU mostly idle")
    options, shared = parser.parse_known_args()
    baseline = None
    with ThreadPoolExecutor(options.jobs) as pool:
        curves = pool.map(curve, ([*shared, *flags.split()] for flags in RUNS.values()))
        for title, losses in zip(RUNS, curves, strict=True):
            last = losses[max(losses)]
            if baseline is None:
                baseline = last
                print_header(["Step", *map(str, losses), "Last, against no FP8"])
            print_row([title, *(f"{loss:.3f}" for loss in losses.values()), f"{last / baseline - 1:+.1%}"])


if __name__ == "__main__":
    main()
