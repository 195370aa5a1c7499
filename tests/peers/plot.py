"""Draws recall against speed: `plot.py TITLE CURVES OUT`, where CURVES is a JSON list of results."""

import json
import sys

from matplotlib import rcParams
from matplotlib.figure import Figure


def main(title: str, curves: str, out: str) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": title})
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for result in json.loads(curves):
        recalls, speeds = zip(*result["curve"], strict=True)
        width = 2.5 if result["name"].startswith("Foreshore") else 1
        axes.plot(recalls, speeds, marker=".", linewidth=width, label=result["name"])
    axes.axvline(0.98, color="grey", linewidth=0.5)
    axes.set(
        title=title, xlabel="recall@10", ylabel="queries a second", yscale="log", xlim=(0.9, 1)
    )
    figure.legend(loc="outside right upper")
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
