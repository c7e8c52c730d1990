"""Checks and times the workload against eager PyTorch, Inductor and the memory ceiling."""

from typing import Any

from .harness.chart import draw
from .harness.options import parse_options
from .harness.report import Report
from .ops.calls import CALLS, measure_call
from .ops.cases import CASES, TRAINED
from .ops.forward import measure_forward
from .ops.training import measure_training

PARTS = {
    "forward": "time the large forward calls",
    "batch_one": "take the wall time at batch 1",
    "training": "time forward plus backward",
    "calls": "time calls on tiny tensors",
}


def main() -> None:
    description = f"{__doc__} Runs all four parts unless some are named."
    flags: dict[str, Any] = {**PARTS, "no_inductor": "skip its compile time"}
    options = parse_options(description, CASES, **flags)
    parts = [part for part in PARTS if getattr(options, part)] or list(PARTS)
    how = options.device, not options.no_inductor
    report = Report(options, "workload")
    if "forward" in parts:
        report.add_table("forward", options.cases, lambda name: measure_forward(CASES[name], *how))
    if "batch_one" in parts:
        report.add_table(
            "batch 1", options.cases, lambda name: measure_forward(CASES[name], *how, True)
        )
    if "training" in parts:
        trained = [name for name in options.cases if name in TRAINED]
        report.add_table("training", trained, lambda name: measure_training(CASES[name], *how))
    if "calls" in parts:
        report.add_table("call", CALLS, lambda name: measure_call(name, options.device))
    if "forward" in parts:
        draw(report.path)


if __name__ == "__main__":
    main()
