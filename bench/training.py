"""Times forward plus backward, with gradients for every operand, and on a GPU the memory too."""

from typing import cast

import torch
from torch import Tensor

from .cases import CASES, Formula
from .report import Table, parse_options
from .timing import Run, median_microseconds

TRAINED = ["mish-sum", "se-resnet", "layer-scale", "bifpn", "ssd-f32"]


def megabytes(formula: Formula, leaves: list[Tensor], grad: Tensor) -> tuple[float, float]:
    """What is held between the two passes, the result included, and the peak over both."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = formula(*leaves)
    held = torch.cuda.memory_allocated() - before
    torch.autograd.grad(result, leaves, grad)
    return held / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def stepper(formula: Formula, sets: list[list[Tensor]], grad: Tensor) -> Run:
    return lambda i: torch.autograd.grad(formula(*sets[i]), sets[i], grad)


def main() -> None:
    options = parse_options(__doc__, TRAINED)
    on_gpu = options.device != "cpu"
    memory = ["held MB, ours", "eager", "peak MB, ours", "eager"] if on_gpu else []
    table = Table(options.device, ["case", "ours, us", "eager, us", "times eager", *memory])
    for case in (case for case in CASES if case.name in options.cases):
        made = [case.make(case.batch_on(options.device), options.device) for _ in range(2)]
        sets = [[cast(Tensor, x).requires_grad_() for x in operands] for operands in made]
        grad = torch.randn_like(case.ours(*sets[0]))
        formulas = case.ours, case.eager[0]
        runs = [stepper(formula, sets, grad) for formula in formulas]
        ours, eager = median_microseconds(runs, options.device, graphs=on_gpu)
        sizes = [megabytes(formula, sets[0], grad) for formula in formulas if on_gpu]
        columns = [f"{size:.0f}" for pair in zip(*sizes, strict=True) for size in pair]
        table.row(case.name, f"{ours:.0f}", f"{eager:.0f}", f"{eager / ours:.2f}", *columns)


if __name__ == "__main__":
    main()
