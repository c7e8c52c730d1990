"""Times forward plus backward, with gradients for every operand, and on a GPU the memory too."""

from typing import cast

import torch
from torch import Tensor

from ..harness.report import Figures
from ..harness.timing import Run
from .case import Case, Formula
from .forward import time_contenders


def gradients(formula: Formula, leaves: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(formula(*leaves), leaves, grad)


def check_gradients(case: Case, leaves: list[Tensor], grad: Tensor) -> None:
    """By the norm of the error, since single elements may fall on the other side of a kink."""
    exact = gradients(case.eager[-1], [leaf.double() for leaf in leaves], grad.double())
    for found, expected in zip(gradients(case.ours, leaves, grad), exact, strict=True):
        error = float((found - expected).norm() / expected.norm())
        if not error < max(torch.finfo(found.dtype).eps, 1e-4):
            raise AssertionError(f"{case.name}: a gradient is off by {error:.1e} of its norm")


def megabytes(who: str, formula: Formula, leaves: list[Tensor], grad: Tensor) -> Figures:
    """What is held between the two passes, the result included, and the peak over both."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = formula(*leaves)
    held = torch.cuda.memory_allocated() - before
    torch.autograd.grad(result, leaves, grad)
    peak = torch.cuda.max_memory_allocated() - before
    return {f"{who} held, MB": held / 1e6, f"{who} peak, MB": peak / 1e6}


def measure_training(case: Case, device: str, inductor: bool) -> Figures:
    made = [case.make(case.batch_on(device), device) for _ in range(2)]
    sets = [[cast(Tensor, x).requires_grad_() for x in operands] for operands in made]
    grad = torch.randn_like(case.ours(*sets[0]))
    check_gradients(case, sets[0], grad)

    def bind(formula: Formula) -> Run:
        return lambda i: gradients(formula, sets[i], grad)

    figures = time_contenders(case, bind, device, device != "cpu", inductor)
    if device != "cpu":
        figures |= megabytes("ours", case.ours, sets[0], grad)
        figures |= megabytes("eager", case.eager[-1], sets[0], grad)
    return figures
