"""Draws the results of bert.py: latency against length, a panel for each precision and batch."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from report import NAMES

COLOURS = {"godwit": "#c2410c", "tuned": "#1d4ed8", "transformers": "#6b7280"}


def draw_panel(axes: Any, cells: list[dict[str, Any]]) -> None:
    lengths = [cell["length"] for cell in cells]
    for name, label in NAMES.items():
        if name in cells[0]["ms"]:
            axes.loglog(lengths, [cell["ms"][name] for cell in cells], "o-", ms=3, color=COLOURS[name], label=label)
    ticks = [length for length in lengths if length + 1 not in lengths]
    axes.set_xticks(ticks, map(str, ticks), fontsize=8)
    axes.set_xticks([], minor=True)
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )
    axes.set(title=f"{cells[0]['dtype']}, batch {cells[0]['batch']}", xlabel="length", ylabel="milliseconds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def draw(results: dict[str, Any]) -> Figure:
    dtypes, batches = (list(dict.fromkeys(cell[key] for cell in results["cells"])) for key in ("dtype", "batch"))
    figure = Figure(figsize=(5 * len(batches), 0.8 + 3.2 * len(dtypes)), layout="constrained")
    grid = figure.subplots(len(dtypes), len(batches), squeeze=False)
    for row, dtype in zip(grid, dtypes, strict=True):
        for axes, batch in zip(row, batches, strict=True):
            if cells := [cell for cell in results["cells"] if (cell["dtype"], cell["batch"]) == (dtype, batch)]:
                draw_panel(axes, cells)
    figure.suptitle(f"{results['model']} on {results['device']}")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def save(figure: Figure, picture: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "godwit"})  # small, and the same every time
    figure.savefig(picture, dpi=120, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of bert.py")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    save(draw(json.loads(options.results.read_text())), options.picture)
