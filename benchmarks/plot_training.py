"""Draws docs/training.svg from the table of held-out losses in docs/training.md."""

from itertools import takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#000000", "#08519c", "#6baed6", "#31a354", "#d94801", "#fdae6b")


def read_table() -> dict[str, list[float]]:
    """Each row's figures by its title. The first row is the steps."""
    text = (DOCS / "training.md").read_text()
    header, _, *rows = takewhile(bool, text[text.index("| Step |") :].splitlines())
    cells = (line.strip("| ").split(" | ") for line in (header, *rows))
    return {title: [float(figure) for figure in figures] for title, *figures, _ in cells}


def main() -> None:
    curves, figure = read_table(), Figure((7.5, 3.4), layout="constrained")
    steps, baseline = curves.pop("Step"), curves["no FP8"]
    losses, gaps = figure.subplots(1, 2)
    for (title, curve), colour in zip(curves.items(), COLOURS, strict=True):
        losses.plot(steps, curve, label=title, color=colour, linewidth=1.2)
        percents = [100 * (loss / plain - 1) for loss, plain in zip(curve, baseline, strict=True)]
        gaps.plot(steps, percents, color=colour, linewidth=1.2)
    for axes, label in ((losses, "Held-out loss"), (gaps, "Above no FP8, %")):
        axes.set(xlabel="Step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(DOCS / "training.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
