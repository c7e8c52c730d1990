"""Checks and times `fuse` on whole models, against eager, Inductor and ONNX Runtime (CPU only)."""

import argparse
import copy
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from . import libraries, zoo
from .call_count import count_calls
from .folding import fold_batch_norms
from .onnx_runtime import in_onnx_runtime
from .zoo import assert_same_outputs, image_side, randomize

# fmt: off
MODELS = [
    "resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121", "convnext_tiny",
    "resnet50_gn", "vit_small_patch16_224",
]
# fmt: on
MORE_PATTERNS = [name for name in zoo.MODELS if name not in MODELS]


class Case(NamedTuple):
    name: str
    batch: int
    is_as_loaded: bool = False  # in float32 and NCHW


def deployed(x: Any, device: str, is_as_loaded: bool) -> Any:
    if is_as_loaded or (isinstance(x, Tensor) and not x.is_floating_point()):
        return x.to(device)
    x = x.to(device, torch.float32 if device == "cpu" else torch.float16)
    return x.to(memory_format=torch.channels_last) if getattr(x, "ndim", 4) == 4 else x


def make(case: Case, device: str) -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
    """The model, and two sets of inputs."""
    torch.manual_seed(0)
    name, batch, is_as_loaded = case
    if name in libraries.MAKERS:
        model, inputs = libraries.MAKERS[name](batch, device)
    else:
        inputs = (torch.randn(batch, 3, image_side(name), image_side(name)),)
        model = timm.create_model(name) if name in MODELS else zoo.MODELS[name]()
        model = randomize(model, inputs[0][:1])
    first = tuple(deployed(x, device, is_as_loaded) for x in inputs)
    second = tuple(torch.randn_like(x) if x.is_floating_point() else x for x in first)
    return deployed(model, device, is_as_loaded), [first, second]


def inductor(model: nn.Module, device: str) -> Any:
    torch._inductor.config.freezing = True
    torch.compiler.config.force_disable_caches = True
    mode = None if device == "cpu" else "reduce-overhead"
    return torch.compile(copy.deepcopy(model), mode=mode, dynamic=False)


@torch.no_grad()
def measure(case: Case, alone: Alone, options: argparse.Namespace) -> Figures:
    device = options.device
    model, inputs = make(case, device)
    uncalled = copy.deepcopy(model)
    expected = model(*inputs[0])  # This also loads the convolutions' kernels.
    contenders, readiness = {}, {}

    def get_ready(who: str, maker: Callable[[], Any]) -> None:
        start = time.perf_counter()
        contenders[who] = maker()
        for _ in range(3):
            assert_same_outputs(who, contenders[who](*inputs[0]), expected)
        readiness[f"{who} ready, s"] = time.perf_counter() - start

    with alone():  # The other processes have started by now.
        if not options.together:
            get_ready("ours", partial(ne.fuse, uncalled, inputs[1]))
    if options.together:
        get_ready("ours", partial(ne.fuse, uncalled, inputs[1]))
    for setting in (True, False) if options.cuda_graphs else ():
        contenders[f"cuda_graphs={setting}"] = ne.fuse(model, inputs[1], cuda_graphs=setting)
    if not options.no_inductor:
        get_ready("Inductor", partial(inductor, model, device))
    if device == "cpu":
        get_ready("ONNX Runtime", partial(in_onnx_runtime, model, inputs))
    if case.name == libraries.DETECTOR:
        contenders["Ultralytics"] = copy.deepcopy(model).fuse(verbose=False)  # type: ignore[operator]
        contenders["Ultralytics"].to(memory_format=torch.channels_last)
    counts = {}
    if options.folded:
        contenders["folded"] = deployed(
            fold_batch_norms(model, *inputs[1]), device, case.is_as_loaded
        )
        for title, who in (("eager, calls", model), ("left, calls", contenders["ours"])):
            counts[title] = count_calls(who, *inputs[0])
    contenders["eager"] = model
    runs = {who: lambda i, run=run: run(*inputs[i]) for who, run in contenders.items()}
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
        [*MODELS, *(name for name in libraries.MAKERS if name != libraries.DETECTOR)],
        extras=[*MORE_PATTERNS, libraries.DETECTOR],
        has_jobs=True,
        no_inductor="skip its compile time",
        tuned="of the classifiers, only the form in channels_last, and on a GPU in float16",
        as_loaded="of the classifiers, only the form in NCHW and float32",
        together="with --jobs, run all calls of `fuse` at once, which is quicker but slows each",
        cuda_graphs="also time `fuse` with both values of that option",
        folded="also time eager with folded batch norms, and count the calls that `fuse` leaves",
        growth="only time `fuse` itself, on models of growing depth",
    )
    report = Report(options, "inference")
    if options.growth:
        report.add_table("blocks", ["50", "500", "2000"], partial(growth, device=options.device))
        return
    tables = tables_of(options)
    cases = [case for table in tables.values() for case in table]
    results = measure_each(partial(measure, options=options), cases, options.jobs)
    for title, table in tables.items():
        rows = {case.name: results[case] for case in table}
        report.add_table(title, rows, rows.__getitem__)
    if "batch 1" in tables:
        draw_models(report.path)


def tables_of(options: argparse.Namespace) -> dict[str, list[Case]]:
    tables = defaultdict[str, list[Case]](list)
    for is_large in (False, True)[: 1 if options.device == "cpu" else 2]:
        tuned, other = (64, 32) if is_large else (1, 1)
        for name in options.cases:
            if name not in libraries.MAKERS:
                tables[f"batch {tuned}"] += [Case(name, tuned)] * (not options.as_loaded)
                tables[f"as loaded, batch {other}"] += [Case(name, other, True)] * (
                    not options.tuned
                )
            elif name in libraries.BATCHED or not is_large:
                tables[f"libraries, batch {other}"].append(Case(name, other))
    return {title: table for title, table in tables.items() if table}


if __name__ == "__main__":
    main()
