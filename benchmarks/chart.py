"""The comparison's chart."""

import json

import matplotlib.pyplot as plot

from benchmarks.workloads import STANDARD

COLOURS = {"budwood": "#2f7d4f", "OpenVINO": "#8a94a6", "llama.cpp": "#c2c8d2"}


def draw(results, target):
    plot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "budwood", "font.size": 9})
    figure, grid = plot.subplots(2, len(STANDARD), figsize=(10, 3.2), sharey=True, layout="constrained")
    for size, row in zip(("360M", "1.7B"), grid, strict=True):
        engines = json.loads((results / f"{size}-nf4.json").read_text())
        for name, axes in zip(STANDARD, row, strict=True):
            own = "budwood, no speculation" if name == "solo" else "budwood"  # sampled text can loop
            rates = [
                max(
                    e["workloads"][name]["rate"]
                    for key, e in engines.items()
                    if (key == own if engine == "budwood" else key.startswith(engine)) and name in e["workloads"]
                )
                for engine in COLOURS
            ]
            axes.bar_label(axes.barh(list(COLOURS), rates, color=list(COLOURS.values())), fmt="%.0f", padding=2)
            axes.set(title=f"{name}, {size}", xlim=(0, 1.3 * max(rates)), xticks=[], ylim=(2.6, -0.6))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        "Tokens a second at 4 bits, with rank-16 adapters, on 2 cores. solo is without budwood's speculation.",
        fontsize=9,
    )
    figure.savefig(target, metadata={"Date": None})
