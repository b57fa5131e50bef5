"""GEMM: Godwit beside cuBLASLt (FP8) and cuBLAS (fp16), through PyTorch, untuned and tuned.

A contestant is a CUDA graph of dependent calls, and its time the median of 15 replays, taken in turns with the others.
The small products rotate through 1 GB of weights, so that those come from memory. Outputs are checked first.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

import torch

from chain import Chain, start_device
from engine import godwit
from report import table

SMALL_ROWS = [(1, 8), (32, 64)]
SMALL_SHAPES = [
    (1280, 1280),
    (5120, 1280),
    (1280, 5120),
    (1280, 8192),
    (4096, 4096),
    (8192, 3584),
    (14336, 4096),
    (28672, 8192),
]
DENSE_SHAPES = [
    (128, 2304, 768),
    (128, 768, 3072),
    (4096, 2304, 768),
    (4096, 768, 768),
    (4096, 3072, 768),
    (4096, 768, 3072),
    (3000, 5120, 1280),
    (8192, 8192, 8192),
]
GROUPS = ["small", "fp16", "fp8", "fp8-fast"]
COLD_BYTES, MOST_COPIES = 1 << 30, 320  # of 250 MB, the L2 keeps enough to make some tactics a tenth faster
REPLAYS, TURNS = 15, 3
PEERS = ("peer", "peer, fast")

Product = Callable[[Any], object]  # of one copy of the weights


@dataclass
class Result:
    shape: tuple[int, int, int]
    microseconds: dict[str, float] = field(default_factory=dict)
    untuned: str = ""
    tuned: str = ""

    def ratio(self, name: str) -> float:
        return min(self.microseconds[peer] for peer in PEERS if peer in self.microseconds) / self.microseconds[name]


class Contest:
    def __init__(self, group: str, shape: tuple[int, int, int], device: str) -> None:
        m, n, k = shape
        self.result, self._group = Result(shape), group
        self._x, w = (torch.randn(rows, k, device=device, dtype=torch.float16) for rows in (m, n))
        self._y = torch.empty(m, n, device=device, dtype=torch.float16)
        self._options: dict[str, Any] = {"out": self._y, "constant_weights": True}
        if group == "fp16":
            self._options["bias"] = torch.randn(n, device=device, dtype=torch.float16).float()
        else:
            (self._x, x_scale), (w, w_scale) = godwit.quantize(self._x), godwit.quantize(w)
            self._options |= {"x_scale": x_scale, "w_scale": w_scale, "fast_accumulation": group == "fp8-fast"}
        if group == "small":
            copies = [w, *(w.clone() for _ in range(min(COLD_BYTES // (n * k), MOST_COPIES - 1)))]
            self._weights = copies * -(-16 // len(copies))
        else:
            self._weights = [w] * max(2, min(round(1.5e11 / (m * n * k)), 50))
        self._rows = torch.linspace(0, m - 1, min(m, 32), device=device).long()
        self._expected = self._reference(w)
        self._chains: dict[str, Chain] = {}

    def _reference(self, w: Any) -> Any:
        product = self._x.half()[self._rows].double() @ w.double().T
        options = self._options
        return product * options.get("x_scale", 1) * options.get("w_scale", 1) + options.get("bias", 0)

    def _enter(self, name: str, product: Product) -> None:
        self._y.fill_(torch.nan)
        product(self._weights[-1])
        error = ((self._y[self._rows] - self._expected).norm() / self._expected.norm()).item()
        if not (error < (1e-2 if "fast" in name + self._group else 1e-3) and self._y.isfinite().all()):
            sys.exit(f"gemm.py: {name} is wrong at {self.result.shape} in {self._group}: its error is {error:.1e}")
        self._chains[name] = Chain(product, self._weights, self._y.is_cuda)

    def _enter_peers(self) -> None:
        x, y, options = self._x, self._y, self._options
        if self._group == "fp16":
            bias = options["bias"].half()
            self._enter("peer", lambda w: torch.addmm(bias, x, w.T, out=y))
            return
        scaled = {"scale_a": options["x_scale"], "scale_b": options["w_scale"], "out_dtype": y.dtype, "out": y}
        self._enter("peer", lambda w: torch._scaled_mm(x, w.T, **scaled))
        self._enter("peer, fast", lambda w: torch._scaled_mm(x, w.T, use_fast_accum=True, **scaled))

    def _enter_godwit(self, name: str, **more: Any) -> str:
        self._enter(name, lambda w: godwit.gemm(self._x, w, **self._options, **more))
        chosen = godwit.explain_gemm(self._x, self._weights[0], **self._options, **more)
        return f"{chosen.kernel} {chosen.tactic}"

    def run(self, tuning_seconds: float | None, pause_seconds: float) -> Result:
        self._enter_peers()
        self.result.untuned = self._enter_godwit("untuned")
        if self._group == "small":
            self._enter_godwit("no PDL", overlap_ratio=-1)
        if tuning_seconds is not None:
            godwit.tune_gemm(self._x, self._weights[0], seconds=tuning_seconds, **self._options)
            self.result.tuned = self._enter_godwit("tuned")
        times: dict[str, list[float]] = {name: [] for name in self._chains}
        for turn in range(TURNS):
            for name in list(self._chains)[:: -1 if turn % 2 else 1]:
                time.sleep(0 if self._group == "small" else pause_seconds)
                times[name] += self._chains[name].time(REPLAYS // TURNS)
        self.result.microseconds = {name: statistics.median(each) for name, each in times.items()}
        # Left to the garbage collector, a graph might be destroyed during a later capture, which that would spoil.
        self._chains.clear()
        return self.result


def markdown(results: list[Result], shows_bandwidth: bool, shows_tactics: bool) -> str:
    ours = [name for name in results[0].microseconds if name not in PEERS]
    header = ["M x N x K", "peer, us", *(word for name in ours for word in (f"{name}, us", "ratio"))]
    header.append(f"{'TB/s' if shows_bandwidth else 'TFLOP/s'}, {ours[-1] if 'tuned' in ours else ours[0]}")
    rows = []
    for result in results:
        (m, n, k), times = result.shape, result.microseconds
        own = times.get("tuned", times["untuned"])
        rows.append(
            [
                f"{m} x {n} x {k}",
                f"{result.ratio('untuned') * times['untuned']:.2f}",
                *(cell for name in ours for cell in (f"{times[name]:.2f}", f"{result.ratio(name):.2f}x")),
                f"{n * k / own / 1e6:.2f}" if shows_bandwidth else f"{2 * m * n * k / own / 1e6:.0f}",
                *([f"{result.untuned}; {result.tuned}"] if shows_tactics else []),
            ]
        )
    for label, summary in (("geometric mean", geometric_mean), ("lowest", min)):
        ratios = (summary([result.ratio(name) for result in results]) for name in ours)
        rows.append([label, "", *(cell for ratio in ratios for cell in ("", f"{ratio:.2f}x")), ""])
    text = table(header + ["tactics: untuned; tuned"] * shows_tactics, rows)
    if "tuned" in ours:
        losses = [result.microseconds["untuned"] / result.microseconds["tuned"] for result in results]
        text += f"\nUntuned over tuned: {geometric_mean(losses):.3f} as a geometric mean, {max(losses):.3f} at most.\n"
    return text


def sections(group: str, shapes: list[tuple[int, int, int]] | None) -> dict[str, list[tuple[int, int, int]]]:
    if group == "small" and not shapes:
        return {
            f"FP8, M {rows[0]} and {rows[1]}": [(m, n, k) for m in rows for n, k in SMALL_SHAPES] for rows in SMALL_ROWS
        }
    titles = {"small": "FP8, cold weights", "fp16": "Dense, fp16 with bias", "fp8": "Dense, FP8"}
    return {titles.get(group, "Dense, FP8 with fast accumulation"): shapes or DENSE_SHAPES}


def shape_of(text: str) -> tuple[int, int, int]:
    m, n, k = map(int, text.split("x"))
    return m, n, k


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--shapes", nargs="+", type=shape_of, metavar="MxNxK", help="in place of the groups' own")
    parser.add_argument("--seconds", type=float, default=0.5, help="the tuner's limit for each shape")
    parser.add_argument("--no-tuning", action="store_true")
    parser.add_argument("--pause", type=float, default=0.015, help="seconds before each turn at a dense shape")
    parser.add_argument("--tactics", action="store_true", help="show what ran")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    os.environ["GODWIT_TACTICS"] = ""  # untuned means untuned
    torch.manual_seed(0)
    print(f"{start_device(options.device)}.")
    print("A ratio is the peer's time over Godwit's. In FP8 the peer is the faster of its two accumulation modes.")
    seconds = None if options.no_tuning else options.seconds
    for group in options.groups:
        for title, shapes in sections(group, options.shapes).items():
            results = [Contest(group, shape, options.device).run(seconds, options.pause) for shape in shapes]
            print(f"\n### {title}\n\n{markdown(results, group == 'small', options.tactics)}", end="", flush=True)


if __name__ == "__main__":
    try:
        main()
    except godwit.Error as error:
        sys.exit(f"gemm.py: {error}")
