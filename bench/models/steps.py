"""Checks and times a training step through the back end, against eager PyTorch and Inductor.

On a GPU, both compilers have mode="reduce-overhead".
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_naryeltwise._fusion.replay.gpu import free_memory

from ..harness.options import parse_options
from ..harness.processes import Alone, measure_each
from ..harness.report import Figures, Report

MODELS = ["resnet50", "efficientnet_b0", "cs3darknet_m", "mobilenetv3_large_100", "convnext_tiny"]
BACKENDS = {"ours": "naryeltwise", "eager": None, "Inductor": "inductor"}
WITHOUT_MODE = "ours without the mode"
GPU_BATCHES, CPU_BATCHES = (32, 128), (8,)
ROUNDS, STEPS_TO_A_REPLAY = 5, 3

Step = Callable[[], Tensor]


def make_steps(name: str, batch: int, device: str, contenders: list[str]) -> dict[str, Step]:
    """Forward and backward in channels_last, and on a GPU under bfloat16 autocast."""
    torch.manual_seed(0)
    original = timm.create_model(name).to(device, memory_format=torch.channels_last)
    images = torch.randn(batch, 224, 224, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,), device=device)

    def step(model: nn.Module) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    models = {who: copy.deepcopy(original) for who in contenders}
    for who, model in models.items():
        if backend := BACKENDS["ours" if who == WITHOUT_MODE else who]:
            mode = None if device == "cpu" or who == WITHOUT_MODE else "reduce-overhead"
            model.compile(backend=backend, mode=mode, dynamic=False)
    return {who: partial(step, model) for who, model in models.items()}


def wall_seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    float([step() for _ in range(count)][-1])  # Reading the loss waits for the GPU.
    return (time.perf_counter() - start) / count


def reserved_megabytes(step: Step, count: int) -> float:
    """The most that these steps add to the memory that PyTorch holds, with that of CUDA graphs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    wall_seconds(step, count)
    return (torch.cuda.max_memory_reserved() - before) / 2**20


def measure(
    case: tuple[str, int], alone: Alone, device: str, contenders: list[str]
) -> dict[str, Figures]:
    torch.compiler.config.force_disable_caches = True
    steps = make_steps(*case, device, contenders)
    expected = float(steps["eager"]())  # This also loads the convolutions' kernels.
    ready: Figures = {}
    peaks: Figures = {}

    def get_ready(who: str) -> None:
        start = time.perf_counter()
        if device == "cpu":
            steps[who]()
        else:
            peaks[f"{who}, MiB"] = reserved_megabytes(steps[who], STEPS_TO_A_REPLAY)
        ready[f"{who}, s"] = time.perf_counter() - start

    # The processes get each contender ready together, and the GPU has room for few at a time.
    for who in sorted(steps, key=lambda who: (who == "Inductor", who != "ours")):
        with alone():
            torch.cuda.empty_cache()
        get_ready(who)
        free_memory()  # Our next step is captured again.
    with alone():
        tables = {"wall time": compare(steps, device, expected), "ready": ready, "peak": peaks}
        steps.clear()
        free_memory()
        torch.cuda.empty_cache()
    return {title: figures for title, figures in tables.items() if figures}


def compare(steps: dict[str, Step], device: str, expected: float) -> Figures:
    for who, step in steps.items():
        if not abs(float(step()) - expected) < 0.01 * expected:
            raise AssertionError(f"the loss of {who} is not eager's")
    count = 1 if device == "cpu" else 4
    rounds = [[wall_seconds(step, count) for step in steps.values()] for _ in range(ROUNDS)]
    wall = [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]
    return dict(zip(steps, wall, strict=True))


def main() -> None:
    options = parse_options(__doc__, MODELS, has_jobs=True, no_inductor="skip its compile time")
    contenders = [who for who in BACKENDS if not (options.no_inductor and who == "Inductor")]
    contenders += [WITHOUT_MODE] * (options.device != "cpu")
    batches = CPU_BATCHES if options.device == "cpu" else GPU_BATCHES
    cases = [(name, batch) for batch in batches for name in options.cases]
    report = Report(options, "steps")
    tables = partial(measure, device=options.device, contenders=contenders)
    results = measure_each(tables, cases, options.jobs)
    for title, batch in product(results[cases[0]], batches):
        rows = {name: results[name, batch][title] for name in options.cases}
        report.add_table(f"batch {batch}: {title}", options.cases, rows.__getitem__)


if __name__ == "__main__":
    main()
