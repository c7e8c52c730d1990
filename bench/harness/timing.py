"""Times several functions in turns, so that a drifting clock treats them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

# Takes 0 or 1: two sets of inputs alternate, so that neither stays in the cache.
Run = Callable[[int], object]

ROUNDS = 9
CALLS_PER_GRAPH = 10
SECONDS_PER_ROUND = 0.02


def _graph_timer(run: Run, calls: int) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(calls):
            run(call % 2)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    return measure


def _wall_timer(run: Run, device: str) -> Callable[[], float]:
    def seconds_per_call(pairs: int) -> float:
        start = time.perf_counter()
        for _ in range(pairs):
            run(0)
            run(1)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / (2 * pairs)

    pairs = math.ceil(SECONDS_PER_ROUND / (2 * seconds_per_call(2)))

    def measure() -> float:
        seconds_per_call(1)  # or it would matter whose data the last contender left in the cache
        return seconds_per_call(pairs) * 1e6

    return measure


def median_microseconds(
    runs: Mapping[str, Run], device: str, graphs: bool, calls_per_graph: int = CALLS_PER_GRAPH
) -> dict[str, float]:
    """The time of one call of each: replayed from a CUDA graph, or by the wall clock."""
    for run in runs.values():
        run(0), run(1)
    torch.get_device_module(device).synchronize()
    timers = [
        _graph_timer(run, calls_per_graph) if graphs else _wall_timer(run, device)
        for run in runs.values()
    ]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
