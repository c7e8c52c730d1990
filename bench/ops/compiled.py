"""Times a chain with elementwise neighbours under torch.compile, written in three ways."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne

from ..harness.options import parse_options
from ..harness.report import Report
from ..harness.timing import Run, median_microseconds
from .case import Formula

ops = torch.ops.torch_naryeltwise


def plain_sum(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    total = x.sigmoid() * scale[:, None, None] + bias[:, None, None] + y
    return F.relu(total).to(x.dtype) * 0.5 + 1


def wrapped_sum(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return ne.fused_sum([ne.Term(x.sigmoid(), scale, bias), y], activation="relu") * 0.5 + 1


def direct_sum(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    total: Tensor = ops.fused_sum([x.sigmoid(), scale, bias, y], "relu", roles="xsbx")
    return total * 0.5 + 1


def plain_norm(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    wide = (x + y).relu().float()
    normalized = wide / (wide.square().sum(1, keepdim=True) + 1e-10).sqrt()
    return (scale[:, None, None] * normalized).to(x.dtype) * 0.5 + 1


# Each chain in plain PyTorch, with the wrappers, and with torch.ops.
CHAINS: dict[str, list[Formula]] = {
    "fused_sum": [plain_sum, wrapped_sum, direct_sum],
    "max": [
        lambda x, y, s, b: torch.maximum(torch.maximum(x.sigmoid(), y), -x) * 0.5 + 1,
        lambda x, y, s, b: ne.eltwise([x.sigmoid(), y, -x], "max") * 0.5 + 1,
        lambda x, y, s, b: ops.eltwise([x.sigmoid(), y, -x], "max") * 0.5 + 1,
    ],
    "normalize_bbox": [
        plain_norm,
        lambda x, y, s, b: ne.normalize_bbox((x + y).relu(), s) * 0.5 + 1,
        lambda x, y, s, b: ops.normalize_bbox((x + y).relu(), s) * 0.5 + 1,
    ],
}


def compiled(formula: Formula, sets: list[list[Tensor]]) -> Run:
    function = torch.compile(formula, fullgraph=True)
    return lambda i: function(*sets[i])


def main() -> None:
    options = parse_options(__doc__, list(CHAINS))
    on_gpu = options.device != "cpu"
    shape, dtype = (64 if on_gpu else 4, 512, 38, 38), torch.half if on_gpu else torch.float
    with torch.device(options.device):
        maps = [[torch.randn(shape, dtype=dtype) for _ in range(2)] for _ in range(2)]
        sets = [[*pair, torch.randn(512), torch.randn(512)] for pair in maps]

    def measure(name: str) -> dict[str, float]:
        plain, ours, direct = (compiled(formula, sets) for formula in CHAINS[name])
        torch.testing.assert_close(ours(0), plain(0))
        runs = {"ours": ours, "plain": plain, "torch.ops": direct}
        return median_microseconds(runs, options.device, graphs=on_gpu)

    Report(options, "compiled").add_table("compiled", options.cases, measure)


if __name__ == "__main__":
    main()
