"""Checks and times the norms against eager PyTorch, Inductor and the memory ceiling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..harness.options import parse_options
from ..harness.report import Figures, Report
from ..harness.timing import Run, median_microseconds
from .norm_cases import NORM_CASES, Norm, NormCase, resnet50_layers

PARTS = {
    "forward": "time the forward pass",
    "training": "time forward plus backward",
    "batch_one": "take the wall time at batch 1",
    "resnet": "time forward plus backward of ResNet-50's batch norms",
}


class Operands:
    """Two sets of a case's inputs, which alternate so that neither stays in the cache."""

    def __init__(self, case: NormCase, device: str, trains: bool) -> None:
        self.case, self.trains = case, trains
        self.sets = [[case.new_map(device) for _ in range(case.maps)] for _ in range(2)]
        self.affine = case.new_vectors(case.parameters, device)
        self.running = case.new_vectors(2, device)
        self.grads = [case.new_map(device) for _ in range(case.maps if case.by_rows else 1)]

    def bind(self, norm: Norm, parameters: torch.dtype, maps: torch.dtype = torch.bfloat16) -> Run:
        def leaves(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
            return [tensor.to(dtype).detach().requires_grad_(self.trains) for tensor in tensors]

        sets, affine = [leaves(own, maps) for own in self.sets], leaves(self.affine, parameters)
        running = [tensor.to(parameters) for tensor in self.running]
        grads = [grad.to(maps) for grad in self.grads]

        def run(i: int) -> Sequence[Tensor]:
            results = norm(sets[i], affine, running)
            if self.trains:
                return torch.autograd.grad(results, sets[i] + affine, grads)
            return results if isinstance(results, tuple) else [results]

        return run

    def check(self) -> None:
        """By the norm of the error, since single elements may fall on the other side of a kink."""
        found = self.bind(self.case.ours, torch.float32)(0)
        exact = self.bind(self.case.eager, torch.double, torch.double)(0)
        for own, expected in zip(found, exact, strict=True):  # type: ignore[call-overload]
            error = float((own - expected).norm() / expected.norm())
            if not error < 2**-8:
                raise AssertionError(f"{self.case.shape}: a result is off by {error:.1e}")


def measure(
    case: NormCase, device: str, trains: bool, inductor: bool, wall: bool = False
) -> Figures:
    operands = Operands(case, device, trains)
    operands.check()
    runs = {"ours": operands.bind(case.ours, torch.float32)}
    runs["eager"] = operands.bind(case.eager, case.eager_parameters)
    if inductor:
        torch.compiler.reset()  # cases share code objects, and would count as recompilations
        compiled = torch.compile(case.eager, fullgraph=True, dynamic=False)
        runs["Inductor"] = operands.bind(compiled, case.eager_parameters)
    if not (trains or wall):
        plain = [torch.randn(case.forward_bytes() // 8, device=device) for _ in range(2)]
        runs["ceiling"] = lambda i: plain[i].neg()
    return median_microseconds(runs, device, graphs=device != "cpu" and not wall)


def add_resnet(report: Report, device: str) -> None:
    layers = resnet50_layers()
    title = "ResNet-50's batch norms"
    report.add_table(title, layers, lambda name: measure(layers[name][1], device, True, False))
    ours, eager = (
        sum(layers[name][0] * times[who] for name, times in report.tables[title].items()) / 1e3
        for who in ("ours", "eager")
    )
    print(f"\nAll 53 layers: {ours:.2f} ms, and {eager:.2f} ms in eager; {eager / ours:.2f} times")


def main() -> None:
    description = f"{__doc__} Runs all four parts unless some are named."
    flags: dict[str, Any] = {**PARTS, "no_inductor": "skip its compile time"}
    options = parse_options(description, NORM_CASES, **flags)
    parts = [part for part in PARTS if getattr(options, part)] or list(PARTS)
    device, inductor, report = options.device, not options.no_inductor, Report(options, "norms")

    def sized(name: str) -> NormCase:
        case = NORM_CASES[name]
        return case.at_batch(max(case.shape[0] // 16, 1)) if device == "cpu" else case

    if "forward" in parts:
        report.add_table(
            "forward", options.cases, lambda name: measure(sized(name), device, False, inductor)
        )
    if "training" in parts:
        report.add_table(
            "training", options.cases, lambda name: measure(sized(name), device, True, inductor)
        )
    if "batch_one" in parts:
        report.add_table(
            "batch 1",
            options.cases,
            lambda name: measure(NORM_CASES[name].at_batch(1), device, False, False, wall=True),
        )
    if "resnet" in parts and device != "cpu":
        add_resnet(report, device)


if __name__ == "__main__":
    main()
