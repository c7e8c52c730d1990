"""Checks and times the workload against eager PyTorch and the memory ceiling."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import CASES, BatchNorm, Case, Formula, Operand
from .report import Table, parse_options
from .timing import Run, median_microseconds


@dataclass(frozen=True)
class Times:
    ours: float
    eager: float
    ceiling: float


def in_double(operand: Operand) -> Operand:
    if isinstance(operand, BatchNorm):
        return BatchNorm(operand.x.double(), operand.scale.double(), operand.bias.double())
    return operand.double()


def bytes_moved(operands: Sequence[Operand], result: Tensor) -> int:
    tensors = [x.x if isinstance(x, BatchNorm) else x for x in operands]
    return sum(tensor.nbytes for tensor in [*tensors, result])


def measure(case: Case, batch: int, device: str, graphs: bool) -> Times:
    sets = [case.make(batch, device) for _ in range(2)]
    result = case.ours(*sets[0])
    torch.testing.assert_close(result, case.eager[-1](*map(in_double, sets[0])).to(result.dtype))
    count = bytes_moved(sets[0], result) // 8  # each float32 is read and written
    plain = [torch.randn(count, device=device) for _ in range(2)]

    def bound(formula: Formula) -> Run:
        return lambda i: formula(*sets[i])

    runs = [bound(case.ours), lambda i: plain[i].neg(), *map(bound, case.eager)]
    ours, ceiling, *eager = median_microseconds(runs, device, graphs)
    return Times(ours, min(eager), ceiling)


def main() -> None:
    names = [case.name for case in CASES]
    options = parse_options(__doc__, names, batch_one="take the wall time at batch 1")
    columns = ["batch", "ours, us", "eager, us", "ceiling, us", "times eager", "of the ceiling"]
    table, rows = Table(options.device, ["case", *columns]), []
    for case in (case for case in CASES if case.name in options.cases):
        batch = 1 if options.batch_one else case.batch_on(options.device)
        t = measure(case, batch, options.device, options.device != "cpu" and not options.batch_one)
        rows.append(t)
        times = (f"{time:.1f}" for time in (t.ours, t.eager, t.ceiling))
        table.row(
            case.name, str(batch), *times, f"{t.eager / t.ours:.2f}", f"{t.ceiling / t.ours:.0%}"
        )
    speed_up = statistics.geometric_mean(t.eager / t.ours for t in rows)
    share = statistics.geometric_mean(t.ceiling / t.ours for t in rows)
    table.row("**geometric mean**", "", "", "", "", f"**{speed_up:.2f}**", f"**{share:.0%}**")


if __name__ == "__main__":
    main()
