"""A model with the layers of training's kernels, and its check against float64 on the CPU."""

import copy
from contextlib import nullcontext

import torch
from compiling import assert_same_step, compiled_copy, step
from fusing import batch_norm
from torch import nn

C, NHWC = 16, torch.channels_last


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Conv2d(C, C, 1, bias=False) for _ in range(3))
        self.biased, self.linear = nn.Conv2d(C, C, 1), nn.Linear(C, C)
        self.wide = nn.Conv2d(C, 2 * C, 1, bias=False)
        self.narrow, self.narrower = (nn.Conv2d(k * C, C, 1, bias=False) for k in (2, 3))
        self.wide_window = nn.Conv2d(2 * C, C, 3, bias=False)
        self.depthwise = nn.Conv2d(C, C, 3, padding=1, groups=C, bias=False)
        self.strided = nn.Conv2d(C, C, 5, 2, 2, groups=C)
        self.seven = nn.Conv2d(C, C, 7, padding=3, groups=C)
        self.stem = nn.Conv2d(3, C, 3, 2, 1)
        self.bn, self.bn2, self.bn3 = (batch_norm(C) for _ in range(3))
        self.wide_bn, self.wider_bn = batch_norm(2 * C), batch_norm(3 * C)
        self.gn = nn.GroupNorm(4, C)
        nn.init.normal_(self.gn.weight), nn.init.normal_(self.gn.bias)
        self.train()

    def forward(self, x):
        return self.function(self, x)


def maps(device, batch=3, side=6):
    return torch.randn(batch, C, side, side + 1).to(device, memory_format=NHWC)


def models_of(function, device, **options):
    """The compiled model, and the exact one."""
    model = Block(function)
    exact = copy.deepcopy(model).double()
    return compiled_copy(model.to(device, memory_format=NHWC), **options), exact


def on_cpu(results):
    return {name: x if x is None else x.cpu() for name, x in results.items() if name != "drawn"}


def assert_exact_step(twin, exact, x, context=nullcontext):
    found, expected = step(twin, x, context), step(exact, x.cpu().double().contiguous())
    assert_same_step(on_cpu(found), on_cpu(expected), 2e-5)
    return found
