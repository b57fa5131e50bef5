"""How kernels are timed: back to back, in one CUDA graph."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def start_device(device: str) -> str:
    """Makes a stream of it current, and describes it."""
    if device == "cpu":
        return f"CPU, PyTorch {torch.__version__}"
    torch.cuda.set_device(torch.device(device).index or 0)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}"


class Chain:
    """Calls in a row, one for each copy of some operands, captured where there is a GPU."""

    def __init__(self, call: Callable[[Any], object], copies: Sequence[Any], on_gpu: bool) -> None:
        self._call, self._copies = call, copies
        self._graph = torch.cuda.CUDAGraph() if on_gpu else None
        if self._graph:
            self._graph.capture_begin()
            self._call_all()
            self._graph.capture_end()

    def _call_all(self) -> None:
        for copy in self._copies:
            self._call(copy)

    def time(self, replays: int) -> list[float]:
        """Microseconds a call, for each replay after one that is not timed."""
        if not self._graph:
            start = time.perf_counter()
            self._call_all()
            return [1e6 * (time.perf_counter() - start) / len(self._copies)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        return [1e3 * events[i].elapsed_time(events[i + 1]) / len(self._copies) for i in range(replays)]
