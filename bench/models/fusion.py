"""Checks and times `fuse` on models with many patterns, against eager and folded batch norms."""

import copy
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_naryeltwise as ne

from ..harness.options import parse_options
from ..harness.report import Figures, Report
from ..harness.timing import median_microseconds
from .call_count import count_calls
from .folding import fold_batch_norms
from .zoo import MODELS, assert_same_outputs, image_side, randomize

LARGE_BATCH = 64


def as_deployed(x: Any, device: str) -> Any:
    if device == "cpu":
        return x
    return x.to(device, torch.float16, memory_format=torch.channels_last)


def images_for(name: str, batch: int, device: str) -> Tensor:
    images: Tensor = as_deployed(torch.randn(batch, 3, *[image_side(name)] * 2), device)
    return images


def seconds_of(action: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


@cache
def prepare(name: str, device: str) -> tuple[dict[str, nn.Module], Figures]:
    """The contenders, and what fusing took and left."""
    torch.manual_seed(0)
    plain_images, images = images_for(name, 1, "cpu"), images_for(name, 1, device)
    plain = randomize(MODELS[name](), plain_images)
    eager = as_deployed(copy.deepcopy(plain), device)
    folded = as_deployed(fold_batch_norms(plain, plain_images), device)
    before = count_calls(eager, images)  # which also loads the convolutions' kernels
    ours, seconds = seconds_of(lambda: ne.fuse(eager, (images,)))
    after = count_calls(ours, images)
    figures = {"fuse, s": seconds, "eager, calls": before, "left, calls": after}
    return {"ours": ours, "eager": eager, "folded": folded}, figures | {
        "left, %": 100 * after / before
    }


class InPlaceBlocks(nn.Module):
    """Every block writes one tensor, which is the worst case for finding what may be fused."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        x = x.clone()
        for convolution in self.convolutions:
            x += convolution(x)
            x.relu_()
        return x


def growth(blocks: str, device: str) -> Figures:
    model, x = InPlaceBlocks(int(blocks)).to(device).eval(), torch.zeros(1, 4, 4, 4, device=device)
    seconds = min(seconds_of(lambda: ne.fuse(model, (x,)))[1] for _ in range(2))
    return {"fuse, s": seconds, "a block, ms": 1e3 * seconds / int(blocks)}


def measure(name: str, device: str, batch: int) -> Figures:
    models, sets = prepare(name, device)[0], [images_for(name, batch, device) for _ in range(2)]
    expected = models["eager"](sets[0])
    for who, model in models.items():
        assert_same_outputs(who, model(sets[0]), expected)
    runs = {who: lambda i, model=model: model(sets[i]) for who, model in models.items()}
    return median_microseconds(runs, device, graphs=batch > 1, calls_per_graph=2)


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__, MODELS)
    device, report = options.device, Report(options, "fusion")
    report.add_table("fusing", options.cases, lambda name: prepare(name, device)[1])
    report.add_table("fusing, by blocks", ["50", "500", "2000"], partial(growth, device=device))
    for batch in (1,) if device == "cpu" else (1, LARGE_BATCH):
        figures = partial(measure, device=device, batch=batch)
        report.add_table(f"batch {batch}", options.cases, figures)


if __name__ == "__main__":
    main()
