"""The cost of one wrapper call on tiny tensors, beside that of torch.add."""

import torch

import torch_naryeltwise as ne

from ..harness.report import Figures
from ..harness.timing import median_microseconds

CALLS = ["eltwise", "fused_sum"]


def measure_call(name: str, device: str) -> Figures:
    x, y = (torch.randn(1, 8, 4, 4, device=device) for _ in range(2))
    scale, bias = (torch.randn(8, device=device) for _ in range(2))
    calls = {
        "eltwise": lambda _: ne.eltwise([x, y]),
        "fused_sum": lambda _: ne.fused_sum([ne.Term(x, scale, bias), y], activation="relu"),
    }
    runs = {"ours": calls[name], "torch.add": lambda _: torch.add(x, y)}
    return median_microseconds(runs, device, graphs=False)
