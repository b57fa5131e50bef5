"""Prints the results of bert.py as Markdown."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

NAMES = {"godwit": "Godwit", "tuned": "tuned PyTorch", "transformers": "transformers"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---:"] * len(header), *rows])


def shape(cell: dict[str, Any]) -> str:
    return f"{cell['batch']}x{cell['length']}"


def _latencies(cells: list[dict[str, Any]]) -> str:
    peers = [name for name in NAMES if name != "godwit" and name in cells[0]["ms"]]
    ratios = {peer: [cell["ms"][peer] / cell["ms"]["godwit"] for cell in cells] for peer in peers}
    header = ["Batch x length", "Godwit, ms"]
    for peer in peers:
        header += [f"{NAMES[peer]}, ms", "ratio"]
    rows = [[shape(cell), f"{cell['ms']['godwit']:.3f}"] for cell in cells]
    summaries = [["geometric mean", f"{geometric_mean(cell['ms']['godwit'] for cell in cells):.3f}"], ["lowest", ""]]
    for peer in peers:
        for row, cell, ratio in zip(rows, cells, ratios[peer], strict=True):
            row += [f"{cell['ms'][peer]:.3f}", f"{ratio:.2f}x"]
        summaries[0] += [
            f"{geometric_mean(cell['ms'][peer] for cell in cells):.3f}",
            f"{geometric_mean(ratios[peer]):.2f}x",
        ]
        summaries[1] += ["", f"{min(ratios[peer]):.2f}x"]
    return table(header, rows + summaries[: 2 if peers else 1])


def _errors(cells: list[dict[str, Any]]) -> str:
    if not cells[0]["errors"]:
        return "The outputs were not compared with a peer's.\n"
    largest = (f"{NAMES[name]} {max(cell['errors'][name] for cell in cells):.1e}" for name in cells[0]["errors"])
    backends = ", ".join(sorted({cell["attention"] for cell in cells}))
    return (
        f"Largest relative error against transformers in fp32: {', '.join(largest)}.\n"
        f"The tuned peer's attention: {backends}.\n"
    )


def _unaligned(cells: list[dict[str, Any]]) -> str:
    """Godwit's time at each length that is one short of another, over its time at that one."""
    ms = {(cell["batch"], cell["length"]): cell["ms"]["godwit"] for cell in cells}
    ratios = {(b, n): time / ms[b, n + 1] for (b, n), time in ms.items() if (b, n + 1) in ms}
    if not ratios:
        return ""
    batches, lengths = (sorted(set(axis)) for axis in zip(*ratios, strict=True))
    rows = ([str(b), *(f"{ratios[b, n]:.3f}" if (b, n) in ratios else "" for n in lengths)] for b in batches)
    return table(["Batch", *(f"{n} over {n + 1}" for n in lengths)], rows)


def _padding(checks: list[dict[str, Any]]) -> str:
    rows = [
        [" over ".join(check["ms"]), f"{uneven:.3f}", f"{even:.3f}", f"{uneven / even:.3f}"]
        for check in checks
        for uneven, even in [check["ms"].values()]
    ]
    return table(["Padding", "ms", "ms", "ratio"], rows) if rows else ""


def markdown(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [f"{results['model']} on {results['device']}; {versions}. A ratio is the peer's time over Godwit's.\n"]
    for dtype in dict.fromkeys(cell["dtype"] for cell in results["cells"]):
        cells = [cell for cell in results["cells"] if cell["dtype"] == dtype]
        checks = [check for check in results["padding"] if check["dtype"] == dtype]
        parts += [f"### {dtype}\n", _latencies(cells), _errors(cells), _unaligned(cells), _padding(checks)]
    parts += [f"**Wrong output:** {failure}\n" for failure in results["failures"]]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of bert.py")
    print(markdown(json.loads(parser.parse_args().results.read_text())), end="")
