"""The norms' workload, in bfloat16 with float32 parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_naryeltwise as ne

Results = Tensor | tuple[Tensor, ...]
# Takes the maps, the weight and the bias, and the running statistics.
Norm = Callable[[list[Tensor], list[Tensor], list[Tensor]], Results]
IN_PLACE: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu_,
    "silu": partial(F.silu, inplace=True),
    "leaky_relu": F.leaky_relu_,
}


@dataclass(frozen=True)
class NormCase:
    shape: tuple[int, ...]
    ours: Norm
    eager: Norm
    channels_last: bool = False
    maps: int = 1
    parameters: int = 2
    by_rows: bool = False
    # Only PyTorch's batch norm takes float32 parameters beside bfloat16 on CUDA.
    eager_parameters: torch.dtype = torch.bfloat16

    def at_batch(self, batch: int) -> "NormCase":
        return replace(self, shape=(batch, *self.shape[1:]))

    def new_map(self, device: str) -> Tensor:
        x = torch.randn(self.shape, dtype=torch.bfloat16, device=device)
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x

    def new_vectors(self, count: int, device: str) -> list[Tensor]:
        """Their values fit bfloat16, so that all contenders get the same."""
        size = self.shape[-1 if self.by_rows else 1]
        return [(torch.rand(size, device=device) + 0.5).bfloat16().float() for _ in range(count)]

    def forward_bytes(self) -> int:
        """Batch and group norm read x twice, and the add_ forms write the sum too."""
        passes = 2 * self.maps if self.by_rows else self.maps + 2
        return passes * 2 * torch.Size(self.shape).numel()


def batch_norm(
    shape: tuple[int, ...], inner: str | None, outer: str | None = None, adds: bool = False
) -> NormCase:
    def ours(maps: list[Tensor], affine: list[Tensor], running: list[Tensor]) -> Tensor:
        (weight, bias), (mean, variance), residual = affine, running, maps[1] if adds else None
        return ne.batch_norm(
            maps[0], mean, variance, weight, bias, True,
            activation=inner, residual=residual, sum_activation=outer,
        )  # fmt: skip

    def eager(maps: list[Tensor], affine: list[Tensor], running: list[Tensor]) -> Tensor:
        value = IN_PLACE[inner](
            F.batch_norm(maps[0], running[0], running[1], affine[0], affine[1], True)
        )
        return IN_PLACE[outer](value.add_(maps[1])) if adds else value

    return NormCase(shape, ours, eager, True, 1 + adds, eager_parameters=torch.float32)


def group_norm(shape: tuple[int, ...], groups: int, activation: str) -> NormCase:
    return NormCase(
        shape,
        lambda m, p, _: ne.group_norm(m[0], groups, p[0], p[1], activation=activation),
        lambda m, p, _: IN_PLACE[activation](F.group_norm(m[0], groups, p[0], p[1])),
        channels_last=True,
    )


def nchw(case: NormCase) -> NormCase:
    return replace(case, channels_last=False)


def add_then_layer_norm(maps: list[Tensor], affine: list[Tensor], _: object) -> Results:
    total = maps[0] + maps[1]
    return F.layer_norm(total, [768], affine[0], affine[1]), total


_RESNET = batch_norm((128, 64, 56, 56), "relu")
_RESNET_ADD = batch_norm((128, 1024, 14, 14), None, "relu", adds=True)
_VAE = group_norm((4, 128, 512, 512), 32, "silu")
NORM_CASES = {
    "resnet-bn": _RESNET,
    "resnet-bn-nchw": nchw(_RESNET),
    "resnet-bn-add": _RESNET_ADD,
    "resnet-bn-add-nchw": nchw(_RESNET_ADD),
    "yolo-bn": batch_norm((64, 96, 80, 80), "silu", adds=True),
    "vae-gn": _VAE,
    "vae-gn-nchw": nchw(_VAE),
    "unet-gn": group_norm((32, 320, 64, 64), 32, "silu"),
    "instance": nchw(group_norm((2, 32, 128, 128, 128), 32, "leaky_relu")),
    "convnext-ln": NormCase(
        (128, 3136, 96),
        lambda m, p, _: ne.layer_norm(m[0], [96], p[0], p[1]),
        lambda m, p, _: F.layer_norm(m[0], [96], p[0], p[1]),
        by_rows=True,
    ),
    "vit-add-ln": NormCase(
        (256, 197, 768),
        lambda m, p, _: ne.add_layer_norm(m[0], m[1], [768], p[0], p[1]),
        add_then_layer_norm,
        maps=2,
        by_rows=True,
    ),
    "dit-rms": NormCase(
        (32, 1024, 3072),
        lambda m, p, _: ne.rms_norm(m[0], [3072], p[0], 1e-6),
        lambda m, p, _: F.rms_norm(m[0], [3072], p[0], 1e-6),
        parameters=1,
        by_rows=True,
    ),
}


def resnet50_layers() -> dict[str, tuple[int, NormCase]]:
    """Each distinct batch norm of ResNet-50 at batch 128, and how often it occurs."""
    layers = {}

    def add(count: int, channels: int, side: int, kind: str) -> None:
        inner, outer = {"relu": ("relu", None), "add": (None, "relu"), "bare": (None, None)}[kind]
        case = batch_norm((128, channels, side, side), inner, outer, kind == "add")
        layers[f"{count} of {channels}x{side}x{side}, {kind}"] = count, case

    add(1, 64, 112, "relu")
    for width, side, blocks in [(64, 56, 3), (128, 28, 4), (256, 14, 6), (512, 7, 3)]:
        if width > 64:
            add(1, width, 2 * side, "relu")  # the one before the stage's stride
        add(2 * blocks - (width > 64), width, side, "relu")
        add(blocks, 4 * width, side, "add")
        add(1, 4 * width, side, "bare")
    return layers
