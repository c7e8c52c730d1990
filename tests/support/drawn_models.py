"""Draws small models and their inputs, for comparing each model with its fusion."""

import torch
import torch.nn.functional as F
from fusing import batch_norm
from torch import nn

C = 4
NUMBERS = [0.5, 2, -1, 3, 0.1, 41, 1e-8, 1e-6, 1e6, -1e9, 255]


def channels(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def conv(m, x, bias=True):
    weight = m.weight.view(C, C, *[1] * (x.dim() - 2))
    function = [F.linear, F.conv1d, F.conv2d, F.conv3d][x.dim() - 2]
    return function(x, weight, m.bias if bias else None)


def norm(m, x):
    return F.batch_norm(x, m.bn.running_mean, m.bn.running_var, m.bn.weight, m.bn.bias)


def add_to_slice(m, a, b, k):
    y = conv(m, a)
    y[:, :2] += b[:, 2:]
    return y


def pad_channels(x, count):
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, count))


# Each takes the module, two earlier values and a number.
STEPS = {
    "conv": lambda m, a, b, k: conv(m, a),
    "conv without bias": lambda m, a, b, k: conv(m, a, bias=False),
    "norm": lambda m, a, b, k: norm(m, a),
    "a + b": lambda m, a, b, k: a + b,
    "a - b": lambda m, a, b, k: a - b,
    "a - k b": lambda m, a, b, k: torch.sub(a, b, alpha=k),
    "a * b": lambda m, a, b, k: a * b,
    "a + k": lambda m, a, b, k: a + k,
    "k - a": lambda m, a, b, k: k - a,
    "a * k": lambda m, a, b, k: a * k,
    "a / k": lambda m, a, b, k: a / k,
    "-a": lambda m, a, b, k: -a,
    "a - mean": lambda m, a, b, k: a - channels(m.mean, a),
    "a / std": lambda m, a, b, k: a / channels(m.std, a),
    "gamma * a": lambda m, a, b, k: channels(m.bias, a) * a,
    "a + column": lambda m, a, b, k: a + m.column,
    "gate": lambda m, a, b, k: a * b.flatten(1)[:, :1].sigmoid().view(-1, *[1] * (b.dim() - 1)),
    "first sample + a": lambda m, a, b, k: b[:1] + a,
    "relu": lambda m, a, b, k: a.relu(),
    "tanh": lambda m, a, b, k: a.tanh(),
    "swish": lambda m, a, b, k: a * a.sigmoid(),
    "hard swish": lambda m, a, b, k: a * F.relu6(a + 3) / 6,
    "max": lambda m, a, b, k: torch.maximum(a, b),
    "relu_": lambda m, a, b, k: a.relu_(),
    "a += b": lambda m, a, b, k: a.add_(b.clone()),
    "a *= k": lambda m, a, b, k: a.mul_(k),
    "a[:1] += b": lambda m, a, b, k: a[:1].clone().add_(b),
    "view": lambda m, a, b, k: a[:],
    "contiguous": lambda m, a, b, k: a.contiguous(),
    "reshape": lambda m, a, b, k: a.reshape(a.size(0), -1).reshape(a.shape),
    "view by sizes": lambda m, a, b, k: a.view(a.shape[0], -1).view_as(a),
    "a / width": lambda m, a, b, k: a / a.shape[-1],
    "branch on a size": lambda m, a, b, k: a if a.size(0) > 1 else b,
    "branch on identity": lambda m, a, b, k: a if a is b else a - b,
    "float": lambda m, a, b, k: (a.float() + 1).to(a.dtype),
    "slice +=": add_to_slice,
    "padded": lambda m, a, b, k: a + pad_channels(b[:, :2], a.shape[1] - 2),
    "rejoined": lambda m, a, b, k: torch.cat([a[:, :1] + b[:, :1], a[:, 1:]], 1),
    "cat": lambda m, a, b, k: torch.cat([(a[:, :2] + 1).relu(), b[:, 2:] * k], 1),
    "normalize": lambda m, a, b, k: F.normalize(a.tanh() + 2) * channels(m.bias, a),
    "ssd": lambda m, a, b, k: channels(m.bias, a) * a / (a.pow(2).sum(1, keepdim=True).sqrt() + 1),
    "prelu": lambda m, a, b, k: F.prelu(a, m.bias),
    "gated unit": lambda m, a, b, k: a * b.tanh(),
    "a / 1": lambda m, a, b, k: a / 1,
    "framed": lambda m, a, b, k: conv(m, F.pad(a, (1, int(k > 2), 0, 0)))[..., : a.shape[-1]],
    "floor": lambda m, a, b, k: a.floor(),
    "a > b": lambda m, a, b, k: (a > b).to(a.dtype),
    "root": lambda m, a, b, k: a.abs().sqrt(),
}
# Sums are where the rules do most.
WEIGHTS = [4 if name in ("conv", "norm", "a + b", "a - b", "relu") else 1 for name in STEPS]


class Drawn(nn.Module):
    def __init__(self, chooser):
        super().__init__()
        self.program = [
            (
                chooser.choices(list(STEPS), WEIGHTS)[0],
                *(min(int(chooser.expovariate(rate)), count + 1) for rate in (1.7, 0.6)),
                chooser.choice(NUMBERS),
            )
            for count in range(chooser.randint(2, 9))
        ]
        self.second_result = chooser.choice([0, 0, 1, 2])
        self.weight, self.bias = nn.Parameter(torch.randn(C, C) / 2), nn.Parameter(torch.randn(C))
        self.bn = batch_norm(C)
        mean, std = chooser.choice([(0.45, 0.22), (120, 58), (1.7e4, 300)])
        self.register_buffer("mean", torch.full((C,), float(mean)))
        self.register_buffer("std", torch.rand(C) * std + std)
        self.register_buffer("column", torch.randn(3, 1))
        self.eval()

    def extra_repr(self):
        return f"{self.program}, also giving {self.second_result}"

    def forward(self, x, y):
        values = [x, y]
        for name, first, second, number in self.program:
            values.insert(0, STEPS[name](self, values[first], values[second], number))
        return values[0], values[self.second_result]


def draw_shape(chooser, rank=None):
    rank = rank or chooser.choice([2, 3, 4, 4, 4, 5])
    sides = (chooser.choice([1, 3, 3, 4]) for _ in range(rank - 2))
    return [chooser.choice([1, 2, 3, C]), chooser.choice([C] * 15 + [1]), *sides]


def draw_inputs(chooser, shape, dtype, device, mean):
    """Gives a function that makes them, since a model may write into its inputs."""
    x, y = torch.randn(2, *shape)
    data = chooser.choice(["random", "random", "equal", "same", "zeros", "whole", "far", "mean"])
    if data in ("equal", "same"):
        x = y = x * 100
    elif data == "zeros":
        x, y = x * 0, y * chooser.choice([0, 1])
    elif data == "whole":
        x, y = (torch.randint(-1, 4, shape) * 41.0 - 1 for _ in range(2))
    elif data == "far":
        x = y = torch.full(shape, 1.7e9 if dtype.itemsize > 2 else 1e4)
    elif data == "mean":
        x = torch.full(shape, mean)
    common = draw_layout(chooser, len(shape))
    layouts = common, chooser.choice([common, common, draw_layout(chooser, len(shape))])

    def make():
        first, second = (lay(v.to(device, dtype)) for lay, v in zip(layouts, (x, y), strict=True))
        return first, first if data == "same" else second

    return make


def draw_layout(chooser, rank):
    row_major = list(range(rank))
    orders = [row_major, [0, *row_major[2:], 1]] * 3 + [chooser.sample(row_major, rank)]
    order, has_gaps = chooser.choice(orders), chooser.random() < 0.15

    def lay_out(x):
        shape = [*x.shape[:-1], x.shape[-1] * (1 + has_gaps)]
        buffer = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
        return buffer[..., :: 1 + has_gaps].copy_(x)

    return lay_out
