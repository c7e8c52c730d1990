"""Times each op through each way of calling it, on shapes that nothing was tuned to."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_naryeltwise as ne

from ..harness.options import parse_options
from ..harness.report import Figures, Report
from ..harness.timing import median_microseconds

ops = torch.ops.torch_naryeltwise
CHANNELS, NARROW = 88, 56
# The batch and the height; the width is 14 less.
SIZES = {
    "cpu": {"small": (1, 25), "large": (5, 75)},
    "cuda": {"small": (1, 25), "large": (90, 115)},
}

# Takes two maps, and a weight for each channel.
Call = Callable[[Tensor, Tensor, Tensor], Any]


class Ways(NamedTuple):
    eager: Call  # `fuse` and the back end get this too.
    wrapper: Call
    op: Call
    module: Callable[[Tensor], Call] | None = None  # from the weight


def _plain_shortcut(x: Tensor, y: Tensor, _: Tensor) -> Tensor:
    out = x.clone()
    out[:, :NARROW] += y[:, :NARROW]
    return out


def _on(module: Callable[..., Any], pick: Callable[[Tensor, Tensor], Any]) -> Call:
    return lambda x, y, _: module(*pick(x, y))


def _l2_module(weight: Tensor) -> Call:
    module = ne.nn.NormalizeBBox(CHANNELS, device=weight.device, dtype=weight.dtype)
    module.load_state_dict({"weight": weight})
    return _on(module, lambda x, y: [x])


CASES = {
    "eltwise": Ways(
        lambda x, y, w: x + y + x,
        lambda x, y, w: ne.eltwise([x, y, x]),
        lambda x, y, w: ops.eltwise([x, y, x]),
        lambda w: _on(ne.nn.Eltwise(), lambda x, y: [x, y, x]),
    ),
    "shortcut": Ways(
        _plain_shortcut,
        lambda x, y, w: ne.shortcut([x, y[:, :NARROW]]),
        lambda x, y, w: ops.shortcut([x, y[:, :NARROW]]),
        lambda w: _on(ne.nn.Shortcut(), lambda x, y: [x, y[:, :NARROW]]),
    ),
    "activation_sum": Ways(
        lambda x, y, w: F.silu(x).add_(y),
        lambda x, y, w: ne.activation_sum(x, y, "silu"),
        lambda x, y, w: ops.activation_sum(x, y, "silu"),
        lambda w: _on(ne.nn.ActivationSum("silu"), lambda x, y: [x, y]),
    ),
    "fused_sum": Ways(
        lambda x, y, w: (x * w.view(-1, 1, 1)).add_(y).relu_(),
        lambda x, y, w: ne.fused_sum([ne.Term(x, w), y], activation="relu"),
        lambda x, y, w: ops.fused_sum([x, w, y], "relu", roles="xsx"),
    ),
    "normalize_bbox": Ways(
        lambda x, y, w: F.normalize(x) * w.view(-1, 1, 1),
        lambda x, y, w: ne.normalize_bbox(x, w),
        lambda x, y, w: ops.normalize_bbox(x, w),
        _l2_module,
    ),
    "group_norm": Ways(
        lambda x, y, w: F.silu(F.group_norm(x, 11, w, w), inplace=True),
        lambda x, y, w: ne.group_norm(x, 11, w, w, activation="silu"),
        lambda x, y, w: ops.group_norm(x, 11, w, w, activation="silu"),
    ),
}


class Holder(nn.Module):
    def __init__(self, call: Call, weight: Tensor) -> None:
        super().__init__()
        self.call, self.weight = call, nn.Parameter(weight)

    def forward(self, x: Tensor, y: Tensor) -> Any:
        return self.call(x, y, self.weight)


@torch.no_grad()
def measure(name: str, size: str, is_channels_last: bool, device: str) -> Figures:
    ways, (batch, height) = CASES[name], SIZES[torch.device(device).type][size]
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    dtype = torch.float32 if device == "cpu" else torch.half
    maps = torch.randn(4, batch, CHANNELS, height, height - 14, dtype=dtype, device=device)
    x, y, *others = (each.clone(memory_format=layout) for each in maps)
    sets, weight = [(x, y), others], torch.randn(CHANNELS, dtype=dtype, device=device)
    torch.compiler.reset()
    model = Holder(ways.eager, weight).eval()
    fused, compiled = ne.fuse(model, (x, y)), torch.compile(model, backend="naryeltwise")
    calls: dict[str, Call] = {
        "ours": ways.wrapper,
        "torch.ops": ways.op,
        "module": ways.module(weight) if ways.module else _on(Holder(ways.wrapper, weight), _both),
        "fuse": _on(fused, _both),
        "back end": _on(compiled, _both),
        "eager": ways.eager,
    }
    expected = ways.eager(x.double(), y.double(), weight.double())
    for who, call in calls.items():
        if (
            not (call(x, y, weight) - expected).norm()
            < 8 * torch.finfo(dtype).eps * expected.norm()
        ):
            raise AssertionError(f"{name}: {who} is wrong")
    runs = {who: lambda i, call=call: call(*sets[i], weight) for who, call in calls.items()}
    return median_microseconds(runs, device, graphs=False)


def _both(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x, y


def main() -> None:
    options = parse_options(__doc__, CASES)
    report = Report(options, "interfaces")
    for size, is_channels_last in product(("small", "large"), (False, True)):
        title = f"{size}, {'channels_last' if is_channels_last else 'NCHW'}"
        how = {"size": size, "is_channels_last": is_channels_last, "device": options.device}
        report.add_table(title, options.cases, partial(measure, **how))


if __name__ == "__main__":
    main()
