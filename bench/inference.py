"""Checks and times `fuse` on timm's models, against eager PyTorch and Inductor at its best."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torch._inductor.config
from torch import Tensor, nn

import torch_naryeltwise as ne

from .chart import draw_models
from .models import assert_same_outputs, randomize
from .options import parse_options
from .report import Figures, Report
from .timing import median_microseconds

# fmt: off
MODELS = [
    "resnet50", "mobilenetv3_large_100", "efficientnet_b0", "densenet121", "convnext_tiny",
    "resnet50_gn", "vit_small_patch16_224",
]
# fmt: on
DECODER = "vae_decoder"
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
    else:
        shape = (3, 224, 224)
        model = randomize(timm.create_model(name), torch.randn(1, *shape))
    return deployed(model, device), [deployed(torch.randn(batch, *shape), device) for _ in range(2)]


def inductor(model: nn.Module, example: Tensor) -> Any:
    torch.compiler.reset()
    mode = "reduce-overhead" if example.is_cuda else None
    return torch.compile(copy.deepcopy(model), mode=mode, dynamic=False)


def measure(name: str, batch: int, device: str, with_inductor: bool) -> Figures:
    model, inputs = make(name, batch, device)
    expected = model(inputs[0])  # This also loads the convolutions' kernels.
    makers: dict[str, Callable[[], Any]] = {
        "ours": partial(ne.fuse, model, (inputs[1],), cuda_graphs=True)
    }
    if device != "cpu":
        makers["ours without graphs"] = partial(ne.fuse, model, (inputs[1],))
    if with_inductor:
        makers["Inductor"] = partial(inductor, model, inputs[1])
    contenders, readiness = {}, {}
    for who, maker in makers.items():
        start = time.perf_counter()
        contenders[who] = maker()
        for _ in range(3):
            assert_same_outputs(who, contenders[who](inputs[0]), expected)
        readiness[f"{who} ready, s"] = time.perf_counter() - start
    contenders["eager"] = model
    runs = {who: lambda i, run=run: run(inputs[i]) for who, run in contenders.items()}
    return median_microseconds(runs, device, graphs=False) | readiness


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__, [*MODELS, DECODER], no_inductor="skip its compile time")
    torch._inductor.config.freezing = True
    torch.compiler.config.force_disable_caches = True
    report = Report(options, "inference")
    figures = partial(measure, device=options.device, with_inductor=not options.no_inductor)
    classifiers = [name for name in options.cases if name != DECODER]
    for batch in (1,) if options.device == "cpu" else (1, LARGE_BATCH):
        report.add_table(f"batch {batch}", classifiers, partial(figures, batch=batch))
    report.add_table("decoder", set(options.cases) & {DECODER}, partial(figures, batch=1))
    if classifiers:
        draw_models(report.path)


if __name__ == "__main__":
    main()
