"""A small BiFPN-style network on the package's modules, and its twin in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_naryeltwise as ne


class Pyramid(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.convs = nn.ModuleList(nn.Conv2d(c, 8, 3, padding=1) for c in (3, 8, 8, 8))
        self.top_down = ne.nn.WeightedSum(2, activation="silu")
        self.bottom_up = ne.nn.WeightedSum(3, 8, "softmax", activation="silu")
        self.residual = ne.nn.ActivationSum("mish", inplace=True)
        self.shortcut = ne.nn.Shortcut()
        self.norm = ne.nn.NormalizeBBox(8, scale=2.0)

    def forward(self, image):
        fine = self.convs[0](image)
        coarse = self.convs[1](F.avg_pool2d(fine, 2))
        upsampled = F.interpolate(coarse, scale_factor=2)
        if self.fused:
            middle = self.convs[2](self.top_down(fine, upsampled))
            merged = self.bottom_up(fine, middle, upsampled)
            return self.norm(self.shortcut(self.residual(self.convs[3](merged), merged), image))

        w = self.top_down.weight.relu()
        middle = self.convs[2](F.silu((w[0] * fine + w[1] * upsampled) / (w.sum() + 1e-4)))
        w = self.bottom_up.weight.softmax(0)[..., None, None]
        merged = F.silu(w[0] * fine + w[1] * middle + w[2] * upsampled)
        total = F.mish(self.convs[3](merged)) + merged + F.pad(image, (0, 0, 0, 0, 0, 5))
        return (
            self.norm.weight[:, None, None] * total / (total.square().sum(1, True) + 1e-10).sqrt()
        )


def twins(device="cpu"):
    torch.manual_seed(0)
    fused, plain = Pyramid(fused=True).to(device), Pyramid(fused=False).to(device, torch.double)
    plain.load_state_dict(fused.state_dict())
    return fused, plain
