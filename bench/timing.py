"""How contestants are timed: in turns, each a short burst of calls after the same pause."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

# Makes one untimed call and then this many timed ones, and returns their milliseconds.
Burst = Callable[[int], list[float]]
Name = TypeVar("Name", bound=Hashable)

BURST_MILLISECONDS = 4.0  # short, since a GPU under unbroken load slows down by 10 to 20%
FEWEST_CALLS, MOST_CALLS = 2, 20


def on_host_clock(call: Callable[[], object]) -> Burst:
    """`call` must wait for its results."""

    def burst(calls: int) -> list[float]:
        call()
        times = []
        for _ in range(calls):
            start = time.perf_counter_ns()
            call()
            times.append((time.perf_counter_ns() - start) / 1e6)
        return times

    return burst


def medians(contestants: Mapping[Name, Burst], rounds: int, pause_seconds: float) -> dict[Name, float]:
    """Each contestant's median call, in milliseconds."""
    calls = {
        name: min(max(round(BURST_MILLISECONDS / burst(1)[0]), FEWEST_CALLS), MOST_CALLS)
        for name, burst in contestants.items()
    }
    times: dict[Name, list[float]] = {name: [] for name in contestants}
    order = list(contestants)
    for _ in range(rounds):
        for name in order:
            time.sleep(pause_seconds)
            times[name] += contestants[name](calls[name])
        order.reverse()  # so that none always follows the same neighbour
    return {name: statistics.median(times[name]) for name in contestants}
