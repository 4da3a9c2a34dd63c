"""Held-out loss curves of examples/finetune.py, without FP8 and in each way with it. It takes the example's options."""

import json
import subprocess
import sys
from pathlib import Path

from gpu_timing import print_header, print_row

EXAMPLE = Path(__file__).parents[1] / "examples/finetune.py"
RUNS = (
    ("no FP8", "--recipe=none"),
    ("rowwise", "--recipe=rowwise"),
    ("tensorwise", "--recipe=tensorwise"),
    ("delayed", "--recipe=delayed"),
    ("rowwise, attention, AdamW", "--fp8-attention --fp8-optimizer"),
    ("the same with master weights", "--fp8-attention --fp8-optimizer --master-weights"),
)


def curve(flags: str) -> dict[int, float]:
    run = subprocess.run([sys.executable, EXAMPLE, *sys.argv[1:], *flags.split()], capture_output=True, text=True)
    if run.returncode or not run.stdout.startswith("{"):
        raise SystemExit(run.stdout + run.stderr)
    return {point["step"]: point["held_out_loss"] for point in map(json.loads, run.stdout.splitlines())}


def main() -> None:
    baseline = None
    for title, flags in RUNS:
        losses = curve(flags)
        last = losses[max(losses)]
        if baseline is None:
            baseline = last
            print_header(["Step", *map(str, losses), "Last, against no FP8"])
        print_row([title, *(f"{loss:.3f}" for loss in losses.values()), f"{last / baseline - 1:+.1%}"])


if __name__ == "__main__":
    main()
