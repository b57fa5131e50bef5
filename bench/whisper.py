"""Times Whisper with random weights: a request and a step, a search that ends early, large batches, and memory."""

import argparse
import ctypes
import functools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from engine import godwit
from random_whisper import PROMPT, SIZES, write_random_whisper
from timing import medians, on_host_clock

CLIPS, BEAMS, TOKENS, CLIP_SECONDS = 2, 4, 30, 30
LIMITS = (40, 64, 128, 256, 448)
PAUSE_SECONDS = 0.02

Request = Callable[[], list[list[godwit.Hypothesis]]]


def request_for(model: godwit.Model, clips: int = CLIPS, beams: int = BEAMS, **options: Any) -> Request:
    """From features on the host to hypotheses on the host."""
    features = np.random.default_rng(0).standard_normal((clips, model.mel_bins, model.mel_frames), np.float32) / 2
    return functools.partial(model.generate, [PROMPT] * clips, input_features=features, num_beams=beams, **options)


def request_of_length(model: godwit.Model, tokens: int, clips: int = CLIPS, beams: int = BEAMS) -> Request:
    return request_for(model, clips, beams, min_new_tokens=tokens, max_new_tokens=tokens)


def report_request(model: godwit.Model, rounds: int) -> None:
    """A step is the time for 60 tokens less that for 30, over 30."""
    bursts = {tokens: on_host_clock(request_of_length(model, tokens)) for tokens in (2 * TOKENS, TOKENS)}
    ms = medians(bursts, rounds, PAUSE_SECONDS)
    step = (ms[2 * TOKENS] - ms[TOKENS]) / TOKENS
    print(
        f"{model.dtype}, {CLIPS} clips x {BEAMS} beams, {TOKENS} tokens: the request {ms[TOKENS]:.2f} ms, "
        f"a step {step:.3f} ms, all but the steps {ms[TOKENS] - TOKENS * step:.2f} ms",
        flush=True,
    )


def report_limits(model: godwit.Model, rounds: int) -> None:
    searches = {limit: request_for(model, min_length=20, max_length=limit, early_stopping=True) for limit in LIMITS}
    if any(len(best.ids) != TOKENS for limit in reversed(LIMITS) for [best] in searches[limit]()):
        sys.exit(f"the search did not end after {TOKENS} tokens")
    ms = medians({limit: on_host_clock(search) for limit, search in searches.items()}, rounds, PAUSE_SECONDS)
    cells = ", ".join(f"{limit}: {time:.2f} ms" for limit, time in ms.items())
    spread = 100 * (max(ms.values()) / min(ms.values()) - 1)
    print(f"{model.dtype}, ended by EOS, by max_length: {cells}; spread {spread:.1f}%", flush=True)


def report_batch(model: godwit.Model, clips: int) -> None:
    for beams in (BEAMS, 1):
        request = request_of_length(model, TOKENS, clips, beams)
        ms = np.median(on_host_clock(request)(3))
        print(
            f"{model.dtype}, {clips} clips x {beams} beam(s), {TOKENS} tokens: {ms:.1f} ms, "
            f"{clips * CLIP_SECONDS * 1000 / ms:.0f} s of audio a second",
            flush=True,
        )


def free_gpu_bytes() -> int:
    """By the driver's count, once the first GPU has its context. Other processes' allocations count too."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        sys.exit("the driver does not report its memory")
    return free.value


def report_memory(model: godwit.Model, free_before_loading: int) -> None:
    """`model` must be fresh, since a session keeps the memory of its largest request."""
    for limit in (len(PROMPT) + TOKENS, LIMITS[-1]):
        request_for(model, max_length=limit)()
        used = (free_before_loading - free_gpu_bytes()) / 1e9
        weights = model.weight_bytes / 1e9
        print(f"{model.dtype}, max_length {limit}: {used:.2f} GB beyond the context, weights {weights:.2f}", flush=True)


def report_kernels(model: godwit.Model, clips: int = CLIPS) -> None:
    """Kernels overlap, so each is given the time from its predecessor's end to its own. Those that have the same
    neighbours are counted together. The profiler sees into a loop only if it saw it built, so `model` must be fresh.
    """
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(2):
            request_of_length(model, TOKENS, clips)()
    on_gpu = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    ends = sorted((event.time_range.end, event.name) for event in on_gpu if "Memcpy" not in event.name)
    names = [name.replace("(anonymous namespace)::", "").removeprefix("void ").partition("(")[0] for _, name in ends]
    start = [index for index, name in enumerate(names) if "unfold" in name][-2]  # of the encoder's last run
    turns = [index + 1 for index in range(start, len(names)) if "search_turn" in names[index]]
    prompts = max(index for index in range(turns[0]) if "elementwise" in names[index] and "embed" in names[index + 1])
    parts = {"the encoder": (start, prompts), "the prompts": (prompts, turns[0]), "step 20": (turns[18], turns[19])}
    for part, (first, end) in parts.items():
        times = defaultdict(list)
        for index in range(first, end):
            times[tuple(names[index - 1 : index + 2])].append(ends[index][0] - ends[index - 1][0])
        print(f"{model.dtype}, {part}: {end - first} kernels in {ends[end - 1][0] - ends[first - 1][0]:.0f} us")
        for neighbours, microseconds in times.items():
            print(f"  {len(microseconds):3} x {np.mean(microseconds):7.2f} us  {neighbours[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="large", choices=list(SIZES))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtypes", nargs="+", default=["fp16", "fp8"], choices=["fp32", "fp16", "bf16", "fp8"])
    parser.add_argument("--batch", type=int, default=32, help="the clips of the large batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", action="store_true", help="show where the time goes on the GPU; needs PyTorch")
    options = parser.parse_args()
    if options.device == "cpu" and options.kernels:
        parser.error("--kernels needs a GPU")

    with tempfile.TemporaryDirectory(prefix="godwit-bench-") as folder:
        write_random_whisper(Path(folder), options.size, TOKENS)
        for dtype in options.dtypes:
            free = free_gpu_bytes() if options.device == "cuda" else 0
            with godwit.load(folder, options.device, dtype) as model:
                if free:
                    report_memory(model, free)
                report_request(model, options.rounds)
                report_limits(model, options.rounds)
                report_batch(model, options.batch)
        for dtype in options.dtypes if options.kernels else ():  # last, since the profiler slows what follows
            report_kernels(godwit.load(folder, options.device, dtype))


if __name__ == "__main__":
    main()
