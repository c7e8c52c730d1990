"""Checks and times the workload against eager PyTorch and the memory ceiling."""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cases import CASES, BatchNorm, Case, Formula, Operand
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
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-one", action="store_true", help="wall time at batch 1")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    on_gpu = options.device != "cpu"
    cpu = f"{torch.get_num_threads()} threads of {torch.backends.cpu.get_cpu_capability()}"
    print(f"{torch.cuda.get_device_name() if on_gpu else cpu}, torch {torch.__version__}\n")
    print("| case | batch | ours, us | eager, us | ceiling, us | times eager | of the ceiling |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rows = []
    for case in CASES:
        if options.cases and case.name not in options.cases:
            continue
        batch = 1 if options.batch_one else case.batch if on_gpu else max(case.batch // 16, 1)
        t = measure(case, batch, options.device, graphs=on_gpu and not options.batch_one)
        rows.append(t)
        print(
            f"| {case.name} | {batch} | {t.ours:.1f} | {t.eager:.1f} | {t.ceiling:.1f} "
            f"| {t.eager / t.ours:.2f} | {t.ceiling / t.ours:.0%} |",
            flush=True,
        )
    speed_up = statistics.geometric_mean(t.eager / t.ours for t in rows)
    share = statistics.geometric_mean(t.ceiling / t.ours for t in rows)
    print(f"| **geometric mean** | | | | | **{speed_up:.2f}** | **{share:.0%}** |")


if __name__ == "__main__":
    main()
