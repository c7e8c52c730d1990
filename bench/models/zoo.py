"""The models that `fuse` is measured and tested on, from torchvision and timm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d


class Detector(nn.Module):
    """SSD up to its scores and boxes. Random weights would leave all the time to its NMS."""

    def __init__(self) -> None:
        super().__init__()
        ssd = torchvision.models.detection.ssd300_vgg16(weights_backbone=None)
        self.backbone, self.head = ssd.backbone, ssd.head

    def forward(self, images: Tensor) -> Any:
        return self.head(list(self.backbone(images).values()))


MODELS: dict[str, Callable[[], nn.Module]] = {
    **{
        name: partial(torchvision.models.get_model, name)
        for name in ("resnet50", "mobilenet_v3_large", "efficientnet_b0")
    },
    "ssd300_vgg16": Detector,
    "resnet50_fpn": partial(resnet_fpn_backbone, backbone_name="resnet50", weights=None),
    **{
        name: partial(timm.create_model, name)
        for name in ("cspdarknet53", "rexnet_100", "hrnet_w18", "repvgg_a0", "dm_nfnet_f0")
    },
}


def image_side(name: str) -> int:
    return 300 if name == "ssd300_vgg16" else 224


def batch_norms(model: nn.Module) -> list[nn.Module]:
    kinds = (nn.modules.batchnorm._BatchNorm, FrozenBatchNorm2d)
    return [module for module in model.modules() if isinstance(module, kinds)]


@torch.no_grad()
def randomize(model: nn.Module, images: Tensor) -> nn.Module:
    """Gives each batch norm statistics near those of its input, so that signals keep their size,
    and makes random whatever starts at 0 or 1, since that would hide mistakes."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.rand_like(parameter) * 0.4 - 0.1)

    def calibrate(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0])
        norm.running_mean.normal_(0, 0.2).mul_(variance.sqrt()).add_(mean)
        norm.running_var.uniform_(0.7, 1.4).mul_(variance)

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in batch_norms(model)]
    model.eval()(images)
    for hook in hooks:
        hook.remove()
    return model


def assert_same_outputs(who: str, outputs: Any, expected: Any) -> None:
    """By the norm of the error, in float16 on a GPU and in float32 on the CPU."""
    for found, wanted in zip(tree_leaves(outputs), tree_leaves(expected), strict=True):
        error = float((found.float() - wanted).norm() / wanted.float().norm())
        if not error < (2e-2 if found.is_cuda else 1e-4):
            raise AssertionError(f"{who}: an output is off by {error:.1e} of its norm")
