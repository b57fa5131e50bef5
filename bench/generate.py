"""Times generation with random weights: a token beside PyTorch's, and a search that ends early under several limits."""

import argparse
import functools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from engine import godwit
from timing import Burst, medians, on_host_clock

PROMPT_TOKENS, NEW_TOKENS, EARLY_END = 32, 64, 30
WORKLOADS = {"gpt2": (1, 4), "t5": (4,)}  # beams
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PAUSE_SECONDS = 0.01
PROMPT = np.random.default_rng(0).integers(3, 1000, PROMPT_TOKENS).tolist()


def random_model(family: str, layers: int | None, device: str) -> Any:
    """GPT-2 small or T5-small, which are the defaults of their config classes."""
    torch.manual_seed(0)
    with torch.device(device):
        if family == "gpt2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers or 12)).eval()
        config = transformers.T5Config(num_layers=layers or 6, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config).eval()


def searcher(model: godwit.Model, beams: int, tokens: int) -> Callable[[], object]:
    return functools.partial(model.generate, [PROMPT], num_beams=beams, min_new_tokens=tokens, max_new_tokens=tokens)


def transformers_burst(reference: Any, beams: int) -> Burst:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return on_host_clock(
        lambda: reference.generate(torch.tensor([PROMPT], device=reference.device), num_beams=beams, **lengths).cpu()
    )


def report_token(model: godwit.Model, reference: Any, beams: int, options: argparse.Namespace) -> None:
    """A token is the whole request over 64. A step is the time for 60 tokens less that for 30, over 30."""
    ours = {tokens: on_host_clock(searcher(model, beams, tokens)) for tokens in (NEW_TOKENS, 60, 30)}
    ms = medians(ours, options.rounds, PAUSE_SECONDS)
    line = f"{model.family}, {model.dtype}, {beams} beam(s): a token {ms[NEW_TOKENS] / NEW_TOKENS:.4f} ms"
    line += f", a step {(ms[60] - ms[30]) / 30:.4f} ms"
    if "transformers" in options.peers:
        line += f"; transformers, a token {np.median(transformers_burst(reference, beams)(2)) / NEW_TOKENS:.2f} ms"
    if "tuned" in options.peers:
        import tuned_step

        line += f"; tuned PyTorch, a step {tuned_step.milliseconds(reference, beams, PROMPT_TOKENS, NEW_TOKENS):.4f} ms"
    print(line, flush=True)


def report_kernels(model: godwit.Model, beams: int) -> None:
    """Kernels overlap, so each is given the time from its predecessor's end to its own.

    The profiler sees into a loop only if it was running when the graph was built, so `model` must be fresh. It also
    pauses between turns, which the first kernel's time shows.
    """
    print(f"{model.family}, {beams} beam(s), the kernels of a step:")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        searcher(model, beams, NEW_TOKENS)()
    on_gpu = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    ends = sorted((event.time_range.end, event.name) for event in on_gpu)
    # The decoder's embedding begins each step.
    starts = [index for index, (_, name) in enumerate(ends) if "embedding" in name][-NEW_TOKENS + 1 :]
    times: dict[tuple[int, str], list[float]] = defaultdict(list)
    for start, end in pairwise(starts):
        for index in range(start, end):
            times[index - start, ends[index][1]].append(ends[index][0] - ends[index - 1][0])
    for (place, name), microseconds in times.items():
        short_name = name.replace("(anonymous namespace)::", "").removeprefix("void ").partition("(")[0]
        print(f"  {place:3} {np.median(microseconds):7.2f} us  {short_name}")


def report_limits(reference: Any, folder: Path, options: argparse.Namespace) -> None:
    """GPT-2 is made to end by adding a large multiple of the EOS embedding to one position's."""
    with torch.no_grad():
        tables = reference.transformer
        tables.wpe.weight[PROMPT_TOKENS + EARLY_END - 2] += 1000 * tables.wte.weight[reference.config.eos_token_id]
    reference.save_pretrained(folder)
    model = godwit.load(folder, options.device)
    for beams in WORKLOADS["gpt2"]:
        search = functools.partial(model.generate, [PROMPT], num_beams=beams, early_stopping=True)
        limits = (40, 64, 128, 256, model.max_tokens - PROMPT_TOKENS)
        if any(len(search(max_new_tokens=limit)[0][0].ids) != EARLY_END for limit in limits):
            sys.exit(f"the search did not end after {EARLY_END} tokens")
        bursts = {limit: on_host_clock(functools.partial(search, max_new_tokens=limit)) for limit in limits}
        ms = medians(bursts, options.rounds, PAUSE_SECONDS)
        cells = ", ".join(f"{limit}: {time:.3f} ms" for limit, time in ms.items())
        spread = 100 * (max(ms.values()) / min(ms.values()) - 1)
        print(f"gpt2, {beams} beam(s), {EARLY_END} tokens, by limit: {cells}; spread {spread:.1f}%", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--families", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", default=["transformers", "tuned"], choices=["transformers", "tuned"])
    parser.add_argument("--layers", type=int, help="instead of the real models' number")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kernels", action="store_true", help="show where a step's time goes on the GPU")
    options = parser.parse_args()
    if options.device == "cpu" and (options.kernels or "tuned" in options.peers):
        parser.error("--kernels and the tuned peer need a GPU")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        for family in options.families:
            reference = random_model(family, options.layers, options.device)
            reference.save_pretrained(Path(scratch, family))
            model = godwit.load(Path(scratch, family), options.device)
            reference.to(DTYPES[model.dtype])
            for beams in WORKLOADS[family]:
                report_token(model, reference, beams, options)
            if family == "gpt2":
                report_limits(reference, Path(scratch, "ending"), options)
        for family in options.families if options.kernels else ():  # last, since the profiler slows what follows
            for beams in WORKLOADS[family]:
                report_kernels(godwit.load(Path(scratch, family), options.device), beams)


if __name__ == "__main__":
    main()
