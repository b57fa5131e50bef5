"""Draws the sweeps of attention.py: speed against length, beside the peers."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from plot import COLOURS, save

LINES = {"Godwit": COLOURS["godwit"], "cuDNN": "#1d4ed8", "FlashAttention-2": "#047857", "CUTLASS": "#6b7280"}
TITLES = {"sweep-64": "32 heads of 64", "sweep-128-causal": "16 heads of 128, causal"}


def draw(results: dict[str, Any]) -> Figure:
    groups = [group for group in TITLES if group in results["groups"]]
    if not groups:
        raise SystemExit(f"plot_attention.py: the results hold neither {' nor '.join(TITLES)}")
    figure = Figure(figsize=(5 * len(groups), 4), layout="constrained")
    for axes, group in zip(figure.subplots(1, len(groups), squeeze=False, sharey=True)[0], groups, strict=True):
        cells = {int(cell["shape"].split("x")[2]): cell for cell in results["groups"][group]}
        for name, colour in LINES.items():
            if speeds := {n: c["operations"] / c["us"][name] / 1e6 for n, c in cells.items() if name in c["us"]}:
                axes.semilogx(list(speeds), list(speeds.values()), color=colour, label=name)
        axes.set_xticks(list(cells), map(str, cells), fontsize=8)
        axes.set_xticks([], minor=True)
        axes.set(title=TITLES[group], xlabel="length", ylabel="TFLOP/s")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.suptitle(f"16,384 tokens in bf16 on {results['device']}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of attention.py")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    save(draw(json.loads(options.results.read_text())), options.picture)
