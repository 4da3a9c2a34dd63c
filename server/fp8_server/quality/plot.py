"""An evaluation's report as a picture. matplotlib is an extra, so it is imported only to draw."""

import io
import os
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fp8_loaders.errors import printable
from fp8_server.quality.report import STAGE_NAMES

_SUFFIXES = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    """Called before the evaluation, which can take long."""
    if find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it with `pip install matplotlib`.")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is {path}. Name a file that ends in {', '.join(_SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written. Name a file in a folder that exists and that you may write to.")


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = 1 + bool(report["layers"]) + bool(report["scales"])
    figure = Figure(figsize=(8, 3.2 * panels), layout="constrained")
    figure.suptitle(printable(f"{report['model']} against {report['reference']}"), parse_math=False, fontsize=10)
    axes = iter(figure.subplots(panels, squeeze=False)[:, 0])
    _draw_stages(next(axes), report["stages"])
    if report["layers"]:
        panel = next(axes)
        _draw_by_layer(panel, report["layers"], "module", "sqnr_db")
        panel.set(title="Each FP8 layer's own noise (higher is better)", ylabel="SQNR, dB")
    if report["scales"]:
        panel = next(axes)
        _draw_by_layer(panel, report["scales"], "scale", "peak_ratio")
        panel.axhline(1, color="black", linewidth=1)
        panel.set(title="Static scales (values above the line are clipped)", ylabel="Largest value / range")
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=120)
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}. Name another file.") from error


def _draw_stages(panel: Any, stages: list[dict[str, Any]]) -> None:
    added = [stage["added_kl"] for stage in stages]
    starts = [stage["mean_kl"] - stage["added_kl"] for stage in stages]
    bars = panel.barh([STAGE_NAMES[stage["rounds"]] for stage in stages], added, left=starts, height=0.6)
    panel.bar_label(bars, [f"{value:+.5f}" for value in added], padding=4)
    panel.use_sticky_edges = False
    panel.margins(x=0.25)
    panel.set_xlim(left=0)
    panel.invert_yaxis()
    panel.set(title=f"Mean KL from the reference: {stages[-1]['mean_kl']:.5f}", xlabel="nats")


def _draw_by_layer(panel: Any, entries: list[dict[str, Any]], name_key: str, value_key: str) -> None:
    points = defaultdict(list)
    for entry in entries:
        kind = entry[name_key].removesuffix(".input_scale").split(".", 4)[-1]
        points[kind].append((entry["layer"], entry[value_key]))
    for kind in sorted(points):
        panel.plot(*zip(*sorted(points[kind]), strict=True), marker=".", linewidth=0.8, label=kind)
    panel.set_xlabel("Decoder layer")
    panel.xaxis.get_major_locator().set_params(integer=True)
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
