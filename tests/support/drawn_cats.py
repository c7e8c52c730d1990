"""Draws networks that split and concatenate their maps."""

import torch
import torch.nn.functional as F
from fusing import batch_norm
from torch import nn

W = 16


class Wide(nn.Module):
    """Has a convolution and a batch norm for each multiple of W channels."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.convs = nn.ModuleList(nn.Conv2d(W * k, W, 1) for k in range(1, 9))
        self.norms = nn.ModuleList(batch_norm(W * k) for k in range(1, 9))
        self.doubling, self.up = nn.Conv2d(W, 2 * W, 1), nn.ConvTranspose2d(W, W, 2, 2)
        self.eval()

    def conv(self, x):
        return self.convs[x.shape[1] // W - 1](x)

    def norm(self, x):
        return self.norms[x.shape[1] // W - 1](x)

    def forward(self, x):
        return self.function(self, x)


def maps(device, batch=2, height=8, width=12, layout=torch.channels_last):
    return torch.randn(batch, W, height, width, device=device).to(memory_format=layout)


def cat_of(values):
    return torch.cat(values, 1) if sum(x.shape[1] for x in values) <= 8 * W else values[0]


# Each takes the module, and some earlier values, newest last.
STEPS = {
    "conv": lambda m, xs: [m.conv(xs[-1])],
    "conv, silu": lambda m, xs: [F.silu(m.conv(xs[-1]))],
    "norm, relu": lambda m, xs: [m.norm(xs[-1]).relu()],
    "cat": lambda m, xs: [cat_of(xs)],
    "reversed cat": lambda m, xs: [cat_of(xs[::-1])],
    "chunks": lambda m, xs: list(F.silu(m.doubling(m.conv(xs[-1]))).chunk(2, 1)),
    "first chunk": lambda m, xs: [F.silu(m.doubling(m.conv(xs[-1]))).chunk(2, 1)[0]],
    "last piece": lambda m, xs: [m.norm(m.doubling(m.conv(xs[-1]))).split(W, 1)[-1]],
    "add": lambda m, xs: [xs[0][:, :W] + xs[-1][:, :W]],
    "write": lambda m, xs: [xs[0].mul_(0.5)],
    "view": lambda m, xs: [xs[-1].view(xs[-1].shape[0], -1).view_as(xs[-1])],
    "contiguous": lambda m, xs: [xs[-1].contiguous()],
    "resample": lambda m, xs: [F.interpolate(F.max_pool2d(xs[-1], 2), xs[-1].shape[2:])],
}
WEIGHTS = [3, 4, 4, 8, 1, 2, 1, 1, 1, 0.7, 0.2, 0.3, 1.5]


def draw_program(chooser):
    """A step reads the latest values, or the latest that are no cats, as DenseNet does."""
    names = chooser.choices(list(STEPS), WEIGHTS, k=chooser.randint(3, 10))
    steps = [(name, chooser.randint(1, 4), chooser.random() < 0.5) for name in [*names, "cat"]]
    second = chooser.choice([1, 1, 1, 2, 3])

    def program(m, x):
        values, parts = [x], [x]
        for name, count, of_parts in steps:
            results = STEPS[name](m, (parts if of_parts else values)[-count:])
            values = values + results
            parts = parts if "cat" in name else parts + results
        return values[-1], values[-second]

    return program, steps
