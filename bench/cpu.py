"""BERT's fp32 latency on the CPU: Godwit beside PyTorch and, if it is installed, ONNX Runtime, at equal threads."""

import argparse
import functools
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bert import FP32_TOLERANCE
from engine import godwit
from peers import load_bert, relative_error
from report import table
from timing import medians, on_host_clock
from workload import add_model_options, chosen_model, random_ids

SHAPES = [(1, 16), (1, 128), (8, 127)]
PAUSE_SECONDS = 0.3  # outlasts the spinning of the last contestant's idle threads

Forward = Callable[[NDArray[np.int64]], Any]


def onnx_runtime(bert: Any, threads: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about branches that these inputs never take
        path = str(Path(folder, "bert.onnx"))
        axes = {"ids": {0: "batch", 1: "length"}}
        example = (torch.ones(2, 8, dtype=torch.int64),)
        # The wrapper hides the model's optional arguments, which the exporter would pass by position.
        torch.onnx.export(
            torch.nn.Sequential(bert).eval(), example, path, input_names=["ids"], dynamic_axes=axes, dynamo=False
        )
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda ids: session.run(None, {"ids": ids})[0]


def contestants(model: godwit.Model, threads: int) -> dict[str, Forward]:
    torch.set_num_threads(threads)
    bert = load_bert(model.folder, "sdpa")
    forwards: dict[str, Forward] = {
        "Godwit": model.hidden_states,
        "PyTorch": lambda ids: bert(torch.from_numpy(ids)).last_hidden_state,
    }
    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"):
        forwards["ONNX Runtime"] = onnx_runtime(load_bert(model.folder, "eager"), threads)
    else:
        print("ONNX Runtime is left out: it needs the packages onnxruntime and onnx", file=sys.stderr)
    return forwards


def time_shape(forwards: dict[str, Forward], ids: NDArray[np.int64], rounds: int) -> list[str]:
    reference = forwards["PyTorch"](ids)
    for name, forward in forwards.items():
        if not (error := relative_error(np.asarray(forward(ids)), reference)) <= FP32_TOLERANCE:
            sys.exit(f"at {ids.shape}, the output of {name} differs from PyTorch's by {error:.1e}")
    bursts = {name: on_host_clock(functools.partial(forward, ids)) for name, forward in forwards.items()}
    ours, *theirs = medians(bursts, rounds, PAUSE_SECONDS).values()
    return ["x".join(map(str, ids.shape)), *(f"{ms:.1f}" for ms in (ours, *theirs)), f"{min(theirs) / ours:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with chosen_model(options) as name, godwit.load(name, "cpu", "fp32", options.threads) as model:
        forwards = contestants(model, options.threads)
        inputs = (np.array(random_ids([length] * batch, model.vocabulary_size)) for batch, length in SHAPES)
        rows = [time_shape(forwards, ids, options.rounds) for ids in inputs]
    print(f"{godwit.devices()[0].description}, {options.threads} threads\n")
    print(table(["Batch x length", *(f"{name}, ms" for name in forwards), "fastest peer over Godwit"], rows), end="")


if __name__ == "__main__":
    main()
