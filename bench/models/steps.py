"""Checks and times a training step through the back end, against eager PyTorch and Inductor."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from ..harness.options import parse_options
from ..harness.processes import Alone, measure_each
from ..harness.report import Figures, Report

MODELS = ["resnet50", "efficientnet_b0", "cs3darknet_m", "mobilenetv3_large_100", "convnext_tiny"]
BACKENDS = {"ours": "naryeltwise", "eager": None, "Inductor": "inductor"}
GPU_BATCH, CPU_BATCH = 128, 8
ROUNDS = 5

Step = Callable[[], Tensor]


def make_steps(name: str, device: str, contenders: list[str]) -> dict[str, Step]:
    """Forward and backward in channels_last, and on a GPU under bfloat16 autocast."""
    torch.manual_seed(0)
    batch = CPU_BATCH if device == "cpu" else GPU_BATCH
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
        if BACKENDS[who]:
            model.compile(backend=BACKENDS[who], dynamic=False)
    return {who: partial(step, model) for who, model in models.items()}


def wall_seconds(step: Step, count: int) -> float:
    start = time.perf_counter()
    float([step() for _ in range(count)][-1])  # Reading the loss waits for the GPU.
    return (time.perf_counter() - start) / count


def kernel_microseconds(step: Step) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        wall_seconds(step, 2)
    return {event.key: event.device_time_total / 2 for event in profiler.key_averages()}


def peak_megabytes(step: Step) -> float:
    """Above what is held between steps, which includes the other contenders' models."""
    torch.cuda.reset_peak_memory_stats()
    # The allocator rounds its blocks up by amounts that depend on what ran before.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return float(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20


def measure(name: str, alone: Alone, device: str, contenders: list[str]) -> dict[str, Figures]:
    torch.compiler.config.force_disable_caches = True
    steps = make_steps(name, device, contenders)
    expected = float(steps["eager"]())  # This also loads the convolutions' kernels.
    with alone():
        first = {"ours, s": wall_seconds(steps["ours"], 1)}
    if "Inductor" in steps:
        first["Inductor, s"] = wall_seconds(steps["Inductor"], 1)
    with alone():
        return {"first step": first, **compare(steps, device, expected)}


def compare(steps: dict[str, Step], device: str, expected: float) -> dict[str, Figures]:
    for who, step in steps.items():
        if not abs(float(step()) - expected) < 0.01 * expected:
            raise AssertionError(f"the loss of {who} is not eager's")
    count = 1 if device == "cpu" else 4
    rounds = [[wall_seconds(step, count) for step in steps.values()] for _ in range(ROUNDS)]
    wall = [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]
    tables = {"wall time": dict(zip(steps, wall, strict=True))}
    if device != "cpu":
        tables["GPU time"] = {w: sum(kernel_microseconds(s).values()) for w, s in steps.items()}
        tables["peak"] = {f"{who}, MiB": peak_megabytes(step) for who, step in steps.items()}
    return tables


def main() -> None:
    options = parse_options(__doc__, MODELS, has_jobs=True, no_inductor="skip its compile time")
    contenders = [who for who in BACKENDS if not (options.no_inductor and who == "Inductor")]
    report = Report(options, "steps")
    tables = partial(measure, device=options.device, contenders=contenders)
    results = measure_each(tables, options.cases, options.jobs)
    for title in results[options.cases[0]]:
        rows = {name: result[title] for name, result in results.items()}
        report.add_table(title, options.cases, rows.__getitem__)


if __name__ == "__main__":
    main()
