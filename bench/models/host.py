"""Times the host's work in a call of a fused model on a GPU, with and without replay."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import torch_naryeltwise as ne

from ..harness.options import parse_options
from ..harness.report import Figures, Report
from .inference import MODELS, Case, make


def host_microseconds(call: Callable[[], object], count: int) -> float:
    """The calls are too few to fill CUDA's queue, so the host never waits."""
    rounds = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        rounds.append((time.perf_counter() - start) / count)
    return 1e6 * statistics.median(rounds)


def count_kernels(call: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return sum(event.count for event in profiler.key_averages() if event.device_time_total)


@torch.no_grad()
def measure(name: str) -> tuple[Figures, Callable[[], object]]:
    model, ((x,), _) = make(Case(name, 1), "cuda")
    replayed, launched = (partial(ne.fuse(model, (x,), cuda_graphs=on), x) for on in (None, False))
    return {
        "torch.add, us": host_microseconds(partial(torch.add, x, x), 100),
        "replayed, us": host_microseconds(replayed, 8),
        "not replayed, us": host_microseconds(launched, 2),
    }, launched


def main() -> None:
    options = parse_options(__doc__, MODELS)
    results = {name: measure(name) for name in options.cases}
    # The profiler slows all later launches down.
    for figures, launched in results.values():
        figures["each kernel, us"] = figures["not replayed, us"] / count_kernels(launched)
    Report(options, "host").add_table("batch 1", options.cases, lambda name: results[name][0])


if __name__ == "__main__":
    main()
