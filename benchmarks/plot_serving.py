"""Draws docs/speed.svg from the serving table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
# A label, its place among the table's figures, and its colour.
SERIES = (
    ("fp8-server, bfloat16", 5, "#c6dbef"),
    ("vLLM, its best FP8 set-up", 0, "#969696"),
    ("fp8-server, FP8 dynamic", 1, "#08519c"),
)
BAR_WIDTH = 0.27


def relative_speeds() -> dict[str, list[float]]:
    speeds = {}
    for name, unit, cells in re.findall(
        r"^\| `(\w+)` \(.*\), (.*?) \|(.*)\|$", (DOCS / "performance.md").read_text(), re.M
    ):
        figures = [float(cell) for cell in cells.split("|")]
        speeds[name] = [figures[0] / figure if unit.startswith("ms") else figure / figures[0] for figure in figures]
    return speeds


def main() -> None:
    speeds, figure = relative_speeds(), Figure((7.5, 3), layout="constrained")
    axes = figure.subplots()
    for index, (label, column, colour) in enumerate(SERIES):
        places = [place + (index - 1) * BAR_WIDTH for place in range(len(speeds))]
        bars = axes.bar(places, [row[column] for row in speeds.values()], BAR_WIDTH, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(speeds)), speeds)
    axes.set_ylabel("Speed, with vLLM as 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
