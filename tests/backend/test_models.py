"""A training step of real architectures through the back end, and the norms that it leaves."""

import diffusers
import pytest
import timm
import torch
import torchvision
from compiling import assert_same_step, compiled_copy, step
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from bench.models.zoo import randomize

NORMS = {f"aten::{kind}_norm" for kind in ("batch", "group", "instance", "layer", "rms")}


class Calling(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def detector():
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=FrozenBatchNorm2d, trainable_layers=5
    )
    return Calling(backbone, lambda m, x: list(m(x).values()))


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return Calling(model, lambda m, x: m(x, 5).sample)


MODELS = {
    "efficientnet": lambda: timm.create_model("test_efficientnet", drop_path_rate=0.2),
    "convnext": lambda: timm.create_model("test_convnext", drop_path_rate=0.2),
    "vit": lambda: timm.create_model("test_vit", img_size=32, drop_path_rate=0.2),
    "detector": detector,
    "unet": unet,
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name, device):
    x = torch.randn(4, 3, 32, 32).to(memory_format=torch.channels_last)
    model = randomize(MODELS[name](), x).train()
    model, x = (
        model.to(device, torch.double, memory_format=torch.channels_last),
        x.double().to(device),
    )
    twin = compiled_copy(model)
    assert_same_step(step(twin, x), step(model, x), 1e-6)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(twin, x)
    assert not {event.name for event in profile.events()} & NORMS
