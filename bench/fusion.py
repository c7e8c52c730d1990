"""Checks and times `fuse` on whole models, against eager, folded batch norms and Inductor."""

import copy
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_naryeltwise as ne

from .call_count import count_calls
from .folding import fold_batch_norms
from .models import MODELS, image_side, randomize
from .options import parse_options
from .report import Figures, Report
from .timing import median_microseconds

COMPILED = ["resnet50", "mobilenet_v3_large", "repvgg_a0"]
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


def check(models: dict[str, Any], images: Tensor) -> None:
    expected = tree_leaves(models["eager"](images))
    for who, model in models.items():
        for found, wanted in zip(tree_leaves(model(images)), expected, strict=True):
            error = float((found.float() - wanted).norm() / wanted.float().norm())
            if not error < (2e-2 if images.is_cuda else 1e-4):
                raise AssertionError(f"{who}: an output is off by {error:.1e} of its norm")


def measure(name: str, device: str, batch: int, inductor: bool) -> Figures:
    models: dict[str, Any] = dict(prepare(name, device)[0])
    sets, extra = [images_for(name, batch, device) for _ in range(2)], {}
    if inductor:
        torch.compiler.reset()
        models["Inductor"] = torch.compile(models["eager"], dynamic=False)
        extra["compile, s"] = seconds_of(lambda: models["Inductor"](sets[0]))[1]
        del models["folded"]
    check(models, sets[0])
    runs = {who: lambda i, model=model: model(sets[i]) for who, model in models.items()}
    return median_microseconds(runs, device, graphs=batch > 1, calls_per_graph=2) | extra


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__, MODELS, no_inductor="skip its compile time")
    device, report = options.device, Report(options, "fusion")
    report.add_table("fusing", options.cases, lambda name: prepare(name, device)[1])
    report.add_table("fusing, by blocks", ["50", "500", "2000"], partial(growth, device=device))
    compiled = [] if options.no_inductor else [name for name in options.cases if name in COMPILED]
    for names, inductor in ((options.cases, False), (compiled, True)):
        for batch in (1,) if device == "cpu" else (1, LARGE_BATCH):
            title = f"batch {batch}" + ", compiled" * inductor
            report.add_table(
                title, names, partial(measure, device=device, batch=batch, inductor=inductor)
            )


if __name__ == "__main__":
    main()
