"""Draws what the benchmarks saved: `plot_figures.py FOLDER`.

It writes `figures.csv`, `targets.svg` for the ratios that have a target or an aim, and a
`growth-*.svg` for each thing, such as items, that figures are followed along.
"""

import csv
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

# One figure as tests/bench saves it, with the name of its benchmark added.
Saved = dict[str, Any]
SPREAD = ("median", "min", "max")
MET, MISSED, UNJUDGED = "tab:blue", "tab:red", "tab:grey"
UNITS = {"seconds": "s", "per_second": "/s", "bytes": "B", "percent": "%"}


def load(folder: Path) -> list[Saved]:
    files = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return [{**it, "benchmark": file["benchmark"]} for file in files for it in file["figures"]]


def write_table(figures: list[Saved], out: Path) -> None:
    with out.open("w", newline="") as file:
        table = csv.writer(file)
        ratio_columns = [f"ratio_{column}" for column in SPREAD]
        table.writerow(["benchmark", "label", "size", "unit", *SPREAD, "against", *ratio_columns])
        for figure in figures:
            size = figure["size"] and figure["size"]["count"]
            own = [figure["benchmark"], figure["label"], size, figure["unit"]]
            own += [figure["value"][column] for column in SPREAD]
            ratios = [
                [other["name"], *(other["ratio"][column] for column in SPREAD)]
                for other in figure["against"]
                if other["ratio"]
            ]
            table.writerows(own + ratio for ratio in ratios or [[None] * 4])


def draw_ratio(axes: Axes, row: int, comparison: Saved) -> None:
    """Times and sizes are turned over, so that further right is always better."""
    target, aim = comparison["target"], comparison["aim"]
    power = -1 if (target or aim)["kind"] == "ratio_at_most" else 1
    median, *ends = (comparison["ratio"][column] ** power for column in SPREAD)
    colour = UNJUDGED
    if target:
        colour = MET if median >= target["bound"] ** power else MISSED
        axes.plot(target["bound"] ** power, row, "k|", markersize=12, markeredgewidth=2)
    if aim:
        axes.plot(aim["bound"] ** power, row, "kd", fillstyle="none")
    axes.plot(ends, [row, row], color=colour, linewidth=2)
    axes.plot(median, row, "o", color=colour)


def draw_targets(figures: list[Saved], out: Path) -> None:
    rows = [
        (f"{figure['benchmark']}: {figure['label']} / {other['name']}", other)
        for figure in figures
        for other in figure["against"]
        if other["ratio"] and (other["target"] or other["aim"])
    ]
    if not rows:
        return
    plot = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = plot.subplots()
    axes.axvline(1, color="grey", linewidth=0.5)
    for row, (_, comparison) in enumerate(rows):
        draw_ratio(axes, row, comparison)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=8)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("times as good as the other side: median and range of the rounds")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", linewidth=0.3)
    keys = [
        Line2D([], [], color=MET, marker="o", label="met"),
        Line2D([], [], color=MISSED, marker="o", label="missed"),
        Line2D([], [], color=UNJUDGED, marker="o", label="only an aim"),
        Line2D([], [], color="k", marker="|", linestyle="", markeredgewidth=2, label="target"),
        Line2D([], [], color="k", marker="d", linestyle="", fillstyle="none", label="aim"),
    ]
    plot.legend(handles=keys, loc="outside upper right", ncols=len(keys))
    plot.savefig(out, metadata={"Date": None})


def draw_growth(curves: dict[str, list[Saved]], out: Path) -> None:
    columns = 3
    rows = -(-len(curves) // columns)
    plot = Figure(figsize=(10, 2.4 * rows), layout="constrained")
    for place, (label, points) in enumerate(curves.items(), start=1):
        axes = plot.add_subplot(rows, columns, place)
        sizes = [point["size"]["count"] for point in points]
        medians, least, most = ([point["value"][it] for point in points] for it in SPREAD)
        axes.plot(sizes, medians, marker="o")
        axes.fill_between(sizes, least, most, alpha=0.2)
        axes.set_title(label, fontsize=9)
        axes.set(xscale="log", xlabel=points[0]["size"]["of"])
        if max(medians) > 30 * min(medians) > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(most) or 1)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(EngFormatter(UNITS.get(points[0]["unit"], "")))
    plot.savefig(out, metadata={"Date": None})


def main(folder: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "figures"})
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.svg"):
        stale.unlink()
    figures = load(folder)
    write_table(figures, folder / "figures.csv")
    draw_targets(figures, folder / "targets.svg")
    growing: dict[str, dict[str, list[Saved]]] = defaultdict(lambda: defaultdict(list))
    for figure in figures:
        if figure["size"]:
            growing[figure["size"]["of"]][figure["label"]].append(figure)
    for things, curves in growing.items():
        draw_growth(curves, folder / f"growth-{things}.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
