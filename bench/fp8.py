"""What FP8 weights buy, with random weights: memory and a decoder's step, beside the device's default type."""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

from engine import godwit
from report import table
from timing import medians, on_host_clock
from workload import random_ids, write_random_model

PROMPT_TOKENS, LONG, SHORT = 32, 60, 30
PAUSE_SECONDS = 0.01

_GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_positions": 1024, "eos_token_id": 50256}
_T5 = {"model_type": "t5", "vocab_size": 32128, "d_kv": 64, "eos_token_id": 1, "decoder_start_token_id": 0}
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2 | {"n_embd": 768, "n_head": 12, "n_layer": 12},
    "gpt2-large": _GPT2 | {"n_embd": 1280, "n_head": 20, "n_layer": 36},
    "t5-small": _T5 | {"d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
}


def load(folder: Path, dtype: str, options: argparse.Namespace) -> tuple[godwit.Model, float]:
    start = time.perf_counter()
    return godwit.load(folder, options.device, dtype, options.threads), time.perf_counter() - start


def time_steps(models: list[godwit.Model], beams: int, rounds: int) -> list[float]:
    """A step is the time for 60 tokens less that for 30, over 30."""
    prompts = random_ids([PROMPT_TOKENS], 1000)
    bursts = {
        (model.dtype, tokens): on_host_clock(
            functools.partial(model.generate, prompts, num_beams=beams, min_new_tokens=tokens, max_new_tokens=tokens)
        )
        for model in models
        for tokens in (LONG, SHORT)
    }
    ms = medians(bursts, rounds, PAUSE_SECONDS)
    return [(ms[model.dtype, LONG] - ms[model.dtype, SHORT]) / (LONG - SHORT) for model in models]


def report(name: str, folder: Path, options: argparse.Namespace) -> None:
    models, seconds = zip(*(load(folder, dtype, options) for dtype in ("auto", "fp8")), strict=True)
    figures = {"Weights, MB": [model.weight_bytes / 1e6 for model in models], "Loading, s": list(seconds)}
    for beams in options.beams:
        figures[f"A step with {beams} beam(s), ms"] = time_steps(list(models), beams, options.rounds)
    rows = [[what, f"{wide:.4g}", f"{narrow:.4g}", f"{wide / narrow:.2f}x"] for what, (wide, narrow) in figures.items()]
    print(table([f"{name} on {models[0].device}", models[0].dtype, "fp8", "Ratio"], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", default=["gpt2", "t5-small"], choices=list(CONFIGS))
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory(prefix="godwit-bench-") as folder:
            write_random_model(Path(folder), CONFIGS[name])
            report(name, Path(folder), options)


if __name__ == "__main__":
    main()
