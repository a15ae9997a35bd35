"""Draws the charts, from the figures that `compare` and `frontier` saved."""

import json

import matplotlib.pyplot as plot

from benchmarks import frontier
from benchmarks.compare import RESULTS
from benchmarks.workloads import best_rate

COLOURS = {"budwood": "#2f7d4f", "OpenVINO": "#8a94a6", "llama.cpp": "#c2c8d2"}
SIZES = ("1.7B", "3B")
WORKLOADS = ("chat", "prompt", "crowd", "fleet", "grounded", "long")


def _best(engines, engine, workload):
    rates = (best_rate(results, workload) for name, results in engines.items() if name.startswith(engine))
    return max(filter(None, rates), default=None)


def draw_speed():
    figure, grid = plot.subplots(len(SIZES), len(WORKLOADS), figsize=(10, 3.2), sharey=True, layout="constrained")
    for size, row in zip(SIZES, grid, strict=True):
        engines = json.loads((RESULTS / f"{size}-nf4.json").read_text())
        for name, axes in zip(WORKLOADS, row, strict=True):
            rates = [_best(engines, engine, name) for engine in COLOURS]
            widths = [rate or 0 for rate in rates]
            bars = axes.barh(list(COLOURS), widths, color=list(COLOURS.values()))
            axes.bar_label(bars, ["not run" if rate is None else f"{rate:.1f}" for rate in rates], padding=2)
            axes.set(title=f"{name}, {size}", xlim=(0, 1.4 * max(widths) or 1), xticks=[], ylim=(2.6, -0.6))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Tokens a second at 4 bits, with rank-16 adapters, on 2 cores", fontsize=9)
    return figure


def draw_frontier():
    figure, axes = plot.subplots(figsize=(6, 3.4), layout="constrained")
    for name, figures in json.loads(frontier.RESULTS.read_text()).items():
        place = figures["rate"], figures["kl"]
        axes.plot(*place, "o", color=COLOURS[name.split()[0]], markeredgecolor="#444", markersize=8)
        offset, anchor = (8, "left") if name.startswith("budwood") else (-8, "right")  # away from each other
        axes.annotate(name, place, xytext=(offset, -3), textcoords="offset points", horizontalalignment=anchor)
    axes.set(xlabel="Tokens a second on chat", ylabel="KL from the unquantised model")
    axes.set(xlim=(0, 1.25 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "budwood", "font.size": 9})
    for file, draw in (("speed.svg", draw_speed), ("frontier.svg", draw_frontier)):
        draw().savefig(RESULTS / file, metadata={"Date": None})
        print(RESULTS / file)
