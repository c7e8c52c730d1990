"""Looks for cliffs: checks and times many shapes against eager PyTorch and the memory ceiling."""

from ..harness.chart import draw
from ..harness.options import parse_options
from ..harness.report import Report
from .forward import measure_forward
from .sweep_cases import FAMILIES


def add_family(report: Report, family: str, device: str) -> None:
    cases = {case.name: case for case in FAMILIES[family]()}
    report.add_table(family, cases, lambda name: measure_forward(cases[name], device, False))


def main() -> None:
    options = parse_options(__doc__, FAMILIES)
    report = Report(options, "sweep")
    for family in options.cases:
        add_family(report, family, options.device)
    draw(report.path)


if __name__ == "__main__":
    main()
