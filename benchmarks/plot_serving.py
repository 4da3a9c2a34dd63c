"""Draws docs/speed.svg from the serving table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def relative_speeds() -> dict[str, float]:
    """Of each workload, with vLLM's as 1."""
    page = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \(.*\), (.*?) \| ([\d.]+) \| ([\d.]+) \|$", page, re.M)
    return {
        name: (float(ours) / float(theirs)) ** (-1 if unit.startswith("ms") else 1) for name, unit, theirs, ours in rows
    }


def main() -> None:
    speeds, figure = relative_speeds(), Figure((7.5, 3), layout="constrained")
    axes = figure.subplots()
    bars = axes.bar(list(speeds), list(speeds.values()), 0.6, color="#08519c")
    axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="#969696", linestyle="--", zorder=0)
    axes.set_ylabel("Speed, with vLLM as 1")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
