"""BERT's latency: Godwit beside plain transformers and tuned PyTorch, and what padding would have cost.

Godwit and transformers are timed on the host's clock, from ids on the host until the last layer is done. The tuned
peer gets an easier measure: GPU time alone, without the embeddings. Every output is checked before it is timed.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import groupby, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import report
from engine import Engine, godwit
from timing import Burst, medians
from workload import Cell, add_model_options, chosen_model, random_ids

if TYPE_CHECKING:
    from peers import Peers, Tuned

LENGTHS = [length - less for length in (8, 16, 32, 64, 128, 256, 384, 512) for less in (1, 0)]
# In each, the first batch would take far longer than the second if it were padded.
PADDING_CHECKS = [
    {"8x257": [257] * 8, "8x256": [256] * 8},
    {"64 ragged": [8 + 37 * index % 505 for index in range(64)], "64x242": [242] * 64},
]
FP32_TOLERANCE = 2e-5  # sums in another order give about 1e-6, and one TF32 product about 3e-4
STARTED = time.monotonic()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtypes", nargs="+", choices=["fp16", "bf16", "fp32"], help="default: fp16 and fp32")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--no-peers", action="store_true", help="Godwit alone; needs no PyTorch")
    parser.add_argument("--no-padding", action="store_true", help="leave out the padding checks")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--pause", type=float, default=0.005, help="seconds before each contestant's turn")
    parser.add_argument("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) - 1, 1), help="compilers at once")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="folder for bert.json and bert.md")
    options = parser.parse_args()
    if min(options.rounds, options.jobs, *options.batches, *options.lengths) < 1:
        parser.error("rounds, jobs, batches and lengths must be 1 or more")
    options.dtypes = options.dtypes or (["fp32"] if options.device == "cpu" else ["fp16", "fp32"])
    return options


def log(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def fill_cache(cell: Cell, config: dict[str, Any], device: str) -> None:
    import peers

    peers.fill_cache(cell, config, device)


class Contest:
    def __init__(self, options: argparse.Namespace, model: str) -> None:
        self.options = options
        self.engines = {dtype: Engine(model, options.device, dtype) for dtype in options.dtypes}
        self.model = self.engines[options.dtypes[0]].model
        self.peers: Peers | None = None
        self.tuned: dict[Cell, Tuned] = {}
        self.results: dict[str, Any] = {
            "model": "bert-base-cased with random weights" if options.random_weights else model,
            "device": next(device.description for device in godwit.devices() if device.name == self.model.device),
            "versions": {"Godwit": godwit.__version__},
            "rounds": options.rounds,
            "pause_seconds": options.pause,
            "cells": [],
            "padding": [],
            "failures": [],
        }

    def ids(self, cell: Cell) -> list[list[int]]:
        return random_ids([cell.length] * cell.batch, self.model.vocabulary_size)

    def with_peers(self, groups: list[list[Cell]]) -> Iterator[list[Cell]]:
        """Yields each group once its peers are built and the compiling processes have left the machine quiet."""
        config = json.loads(Path(self.model.folder, "config.json").read_text())
        if (config["model_type"], config["hidden_act"]) != ("bert", "gelu"):
            sys.exit("the tuned peer is BERT with GELU: use --no-peers for other models")
        waiting = list(groups)
        with ProcessPoolExecutor(self.options.jobs, multiprocessing.get_context("spawn")) as pool:
            jobs = {cell: pool.submit(fill_cache, cell, config, self.model.device) for g in groups for cell in g}
            from peers import Peers

            self.peers = Peers(self.model.folder, self.model.device, self.options.dtypes)
            self.results["versions"] |= self.peers.versions()
            built = []
            while waiting and not all(job.done() for job in jobs.values()):
                built.append(self.build_tuned(waiting.pop(0), jobs))
        yield from built
        yield from (self.build_tuned(group, jobs) for group in waiting)

    def build_tuned(self, group: list[Cell], jobs: dict[Cell, Future[None]]) -> list[Cell]:
        assert self.peers
        for cell in group:
            if error := jobs[cell].exception():
                log(f"compiling {cell} ahead failed, so it is compiled here: {error!r}")
            self.tuned[cell] = self.peers.tuned(self.ids(cell), cell.dtype)
            log(f"built the tuned peer for {cell.dtype} {cell.batch}x{cell.length}")
        return group

    def check(self, name: str, dtype: str, ids: list[list[int]], tuned: "Tuned | None" = None) -> dict[str, float]:
        """Relative errors against transformers in fp32. In 16 bits, twice transformers' own error is allowed."""
        states = np.concatenate(self.engines[dtype].model.hidden_states(ids))
        if not self.peers:
            if not np.isfinite(states).all():
                self.results["failures"].append(f"{dtype} {name}: Godwit's output is not finite")
            return {}
        from peers import relative_error

        reference = self.peers.states(ids)
        errors = {"godwit": relative_error(states, reference)} | ({"tuned": tuned.error} if tuned else {})
        limit = FP32_TOLERANCE
        if dtype != "fp32":
            errors["transformers"] = relative_error(self.peers.states(ids, dtype), reference)
            limit = 2 * errors["transformers"]
        self.results["failures"] += [
            f"{dtype} {name}: the error of {report.NAMES[who]} is {error:.1e}, and the limit {limit:.1e}"
            for who, error in errors.items()
            if not error <= limit
        ]
        return errors

    def time_cells(self, cells: list[Cell]) -> None:
        contestants: dict[tuple[Cell, str], Burst] = {}
        records: dict[Cell, dict[str, Any]] = {}
        for cell in cells:
            ids, tuned = self.ids(cell), self.tuned.get(cell)
            errors = self.check(f"{cell.batch}x{cell.length}", cell.dtype, ids, tuned)
            records[cell] = {**cell._asdict(), "ms": {}, "errors": errors}
            contestants[cell, "godwit"] = self.engines[cell.dtype].burst(ids)
            if self.peers and tuned:
                records[cell]["attention"] = tuned.attention
                contestants[cell, "tuned"] = tuned.burst
                contestants[cell, "transformers"] = self.peers.plain(ids, cell.dtype)
        for (cell, name), ms in medians(contestants, self.options.rounds, self.options.pause).items():
            records[cell]["ms"][name] = ms
        for record in records.values():
            times = ", ".join(f"{name} {ms:.3f}" for name, ms in record["ms"].items())
            log(f"{record['dtype']} {report.shape(record)}: {times} ms")
        self.results["cells"] += records.values()
        self.save()

    def time_padding(self, dtype: str, batches: dict[str, list[int]]) -> None:
        inputs = {name: random_ids(lengths, self.model.vocabulary_size) for name, lengths in batches.items()}
        errors = {name: self.check(name, dtype, ids) for name, ids in inputs.items()}
        contestants = {name: self.engines[dtype].burst(ids) for name, ids in inputs.items()}
        ms = medians(contestants, self.options.rounds, self.options.pause)
        self.results["padding"].append({"dtype": dtype, "ms": ms, "errors": errors})
        self.save()

    def save(self) -> None:
        (self.options.output / "bert.json").write_text(json.dumps(self.results, indent=1) + "\n")
        (self.options.output / "bert.md").write_text(report.markdown(self.results))


def main() -> None:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    cells = map(Cell._make, product(options.dtypes, options.batches, sorted(set(options.lengths))))
    # A length takes turns with the next aligned one, since the two are compared to within a few percent.
    groups = [list(group) for _, group in groupby(cells, lambda cell: (cell.dtype, cell.batch, -cell.length // 8))]
    with chosen_model(options) as model:
        contest = Contest(options, model)
        for group in groups if options.no_peers else contest.with_peers(groups):
            contest.time_cells(group)
        for dtype, batches in product(options.dtypes, [] if options.no_padding else PADDING_CHECKS):
            contest.time_padding(dtype, batches)
    print(report.markdown(contest.results), end="")
    sys.exit(1 if contest.results["failures"] else 0)


if __name__ == "__main__":
    try:
        main()
    except godwit.Error as error:
        sys.exit(f"bert.py: {error}")
