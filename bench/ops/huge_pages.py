"""Tells what the CPU gains from asking for huge pages apart from what it gains from the kernel."""

import torch

import torch_naryeltwise as ne

from ..harness.options import parse_options
from ..harness.report import Figures, Report
from ..harness.timing import median_microseconds

MEGABYTES = {"13MB": 13, "100MB": 100}


def measure(name: str) -> Figures:
    x, y, used = torch.randn(3, MEGABYTES[name] * 250_000)
    runs = {
        "ours": lambda _: ne.eltwise([x, y]),
        "ordinary pages": lambda _: ne.eltwise([x, y], out=torch.empty_like(x)),
        "a used out": lambda _: ne.eltwise([x, y], out=used),
        "eager": lambda _: torch.add(x, y),
    }
    return median_microseconds(runs, "cpu", graphs=False)


if __name__ == "__main__":
    options = parse_options(__doc__, MEGABYTES)
    options.device = "cpu"
    Report(options, "huge-pages").add_table("x + y", options.cases, measure)
