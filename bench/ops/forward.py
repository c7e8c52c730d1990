"""Checks a case's result, and times it against its peers and the memory ceiling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..harness.report import Figures
from ..harness.timing import Run, median_microseconds
from .case import BatchNorm, Case, Formula, Operand


def in_double(operand: Operand) -> Operand:
    if isinstance(operand, BatchNorm):
        return BatchNorm(operand.x.double(), operand.scale.double(), operand.bias.double())
    return operand.double()


def bytes_moved(operands: Sequence[Operand], result: Tensor) -> int:
    # A set, since the result may be an `out` among the operands.
    tensors = {result, *(x.x if isinstance(x, BatchNorm) else x for x in operands)}
    return sum(tensor.nbytes for tensor in tensors)


def time_contenders(
    case: Case,
    bind: Callable[[Formula], Run],
    device: str,
    graphs: bool,
    inductor: bool,
    **others: Run,
) -> Figures:
    """Eager's time is that of its fastest spelling."""
    spellings = {f"eager {i}": bind(formula) for i, formula in enumerate(case.eager)}
    runs = {"ours": bind(case.ours), **spellings}
    if inductor:
        torch.compiler.reset()  # cases share code objects, and would count as recompilations
        runs["Inductor"] = bind(torch.compile(case.eager[-1], fullgraph=True, dynamic=False))
    times = median_microseconds(runs | others, device, graphs)
    return {"ours": times.pop("ours"), "eager": min(map(times.pop, spellings)), **times}


def measure_forward(case: Case, device: str, inductor: bool, batch_one: bool = False) -> Figures:
    sets = [case.make(1 if batch_one else case.batch_on(device), device) for _ in range(2)]
    result = case.ours(*sets[0])
    torch.testing.assert_close(result, case.eager[-1](*map(in_double, sets[0])).to(result.dtype))

    def bind(formula: Formula) -> Run:
        return lambda i: formula(*sets[i])

    if batch_one:
        return time_contenders(case, bind, device, False, inductor)
    count = bytes_moved(sets[0], result) // 8  # each float32 is read and written
    plain = [torch.randn(count, device=device) for _ in range(2)]
    graphs = device != "cpu"
    return time_contenders(case, bind, device, graphs, inductor, ceiling=lambda i: plain[i].neg())
