"""Checks and times `fuse` on whole models, against eager PyTorch and Inductor at its best."""

import argparse
import copy
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch._inductor.config
from torch import Tensor, nn

import torch_naryeltwise as ne

from ..harness.chart import draw_models
from ..harness.options import parse_options
from ..harness.processes import Alone, measure_each
from ..harness.report import Figures, Report
from ..harness.timing import median_microseconds
from . import zoo
from .call_count import count_calls
from .folding import fold_batch_norms
from .zoo import assert_same_outputs, image_side, randomize

# fmt: off
MODELS = [
    "resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121", "convnext_tiny",
    "resnet50_gn", "vit_small_patch16_224",
]
# fmt: on
DECODER, DETECTOR = "vae_decoder", "yolo11n"
MORE_PATTERNS = [name for name in zoo.MODELS if name not in MODELS]
LARGE_BATCH = 64


def deployed(x: Any, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.float16
    return x.to(device, dtype, memory_format=torch.channels_last)


def make(name: str, batch: int, device: str) -> tuple[nn.Module, list[Tensor]]:
    """The model, and two inputs."""
    torch.manual_seed(0)
    if name == DECODER:
        from diffusers.models.autoencoders.vae import Decoder  # It is slow to import.

        blocks, widths = ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)  # Stable Diffusion's
        model: nn.Module = Decoder(4, 3, blocks, widths).eval()
        shape = (4, 16, 16) if device == "cpu" else (4, 64, 64)
    elif name == DETECTOR:
        from ultralytics.nn.tasks import DetectionModel  # Its licence keeps it out of our groups.

        shape = (3, 640, 640)
        model = randomize(DetectionModel("yolo11n.yaml", verbose=False), torch.randn(1, 3, 96, 96))
    else:
        shape = (3, image_side(name), image_side(name))
        model = timm.create_model(name) if name in MODELS else zoo.MODELS[name]()
        model = randomize(model, torch.randn(1, *shape))
    return deployed(model, device), [deployed(torch.randn(batch, *shape), device) for _ in range(2)]


def inductor(model: nn.Module, example: Tensor) -> Any:
    torch._inductor.config.freezing = True
    torch.compiler.config.force_disable_caches = True
    mode = "reduce-overhead" if example.is_cuda else None
    return torch.compile(copy.deepcopy(model), mode=mode, dynamic=False)


@torch.no_grad()
def measure(case: tuple[str, int], alone: Alone, options: argparse.Namespace) -> Figures:
    device = options.device
    model, inputs = make(*case, device)
    uncalled = copy.deepcopy(model)
    expected = model(inputs[0])  # This also loads the convolutions' kernels.
    contenders, readiness = {}, {}

    def get_ready(who: str, maker: Callable[[], Any]) -> None:
        start = time.perf_counter()
        contenders[who] = maker()
        for _ in range(3):
            assert_same_outputs(who, contenders[who](inputs[0]), expected)
        readiness[f"{who} ready, s"] = time.perf_counter() - start

    with alone():
        get_ready("ours", partial(ne.fuse, uncalled, (inputs[1],)))
    for setting in (True, False) if options.cuda_graphs else ():
        contenders[f"cuda_graphs={setting}"] = ne.fuse(model, (inputs[1],), cuda_graphs=setting)
    if not options.no_inductor:
        get_ready("Inductor", partial(inductor, model, inputs[1]))
    if case[0] == DETECTOR:
        contenders["Ultralytics"] = copy.deepcopy(model).fuse(verbose=False)  # type: ignore[operator]
        contenders["Ultralytics"].to(memory_format=torch.channels_last)
    counts = {}
    if options.folded:
        contenders["folded"] = deployed(fold_batch_norms(model, inputs[1]), device)
        for title, who in (("eager, calls", model), ("left, calls", contenders["ours"])):
            counts[title] = count_calls(who, inputs[0])
    contenders["eager"] = model
    runs = {who: lambda i, run=run: run(inputs[i]) for who, run in contenders.items()}
    with alone():
        figures = median_microseconds(runs, device, graphs=False)
        for who, run in runs.items():
            assert_same_outputs(who, run(0), expected)
    return figures | readiness | counts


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
    seconds = min(timeit.repeat(lambda: ne.fuse(model, (x,)), "gc.enable()", number=1, repeat=2))
    return {"fuse, s": seconds, "a block, ms": 1e3 * seconds / int(blocks)}


def main() -> None:
    options = parse_options(
        __doc__,
        [*MODELS, DECODER],
        extras=[*MORE_PATTERNS, DETECTOR],
        has_jobs=True,
        no_inductor="skip its compile time",
        cuda_graphs="also time `fuse` with both values of that option",
        folded="also time eager with folded batch norms, and count the calls that `fuse` leaves",
        growth="only time `fuse` itself, on models of growing depth",
    )
    report = Report(options, "inference")
    if options.growth:
        report.add_table("blocks", ["50", "500", "2000"], partial(growth, device=options.device))
        return
    classifiers = [name for name in options.cases if name not in (DECODER, DETECTOR)]
    batches = (1,) if options.device == "cpu" else (1, LARGE_BATCH)
    tables = {f"batch {batch}": (classifiers, batch) for batch in batches}
    for title, name in (("decoder", DECODER), ("detector", DETECTOR)):
        tables[title] = [name] * (name in options.cases), 1
    cases = [(name, batch) for names, batch in tables.values() for name in names]
    results = measure_each(partial(measure, options=options), cases, options.jobs)
    for title, (names, batch) in tables.items():
        report.add_table(title, names, {name: results[name, batch] for name in names}.__getitem__)
    if classifiers:
        draw_models(report.path)


if __name__ == "__main__":
    main()
