"""Drawn models through the back end, in float64, where any wrong rule stands out from rounding.

`pytest tests/backend/test_drawn.py --models 10000` draws more of them.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same_step, compiled_copy, logged_tables, sites_in
from drawn_models import STEPS, WEIGHTS, Drawn, channels, draw_layout, draw_shape
from fusing import order_of

SHARDS = 2


def counted_norm(m, a, b, k):
    m.bn.num_batches_tracked.add_(1)
    return F.batch_norm(a, m.bn.running_mean, m.bn.running_var, m.bn.weight, m.bn.bias, True)


def stored_norm(m, a, b, k):
    """PyTorch's gradient would be wrong if the statistics moved on before the backward pass."""
    return F.batch_norm(a, m.bn.running_mean.clone(), m.bn.running_var.clone(), m.bn.weight)


def frozen_norm(m, a, b, k):
    scale = m.bn.weight * (m.std + 1e-5).rsqrt()
    return a * channels(scale, a) + channels(m.bias - m.mean * scale, a)


def without_gradients(m, a, b, k):
    with torch.no_grad():
        return F.group_norm(a, 1) + b


def drop_path(m, a, b, k):
    return a * a.new_empty((a.shape[0],) + (1,) * (a.dim() - 1)).bernoulli_(0.7).div_(0.7)


TRAINING_STEPS = {
    "batch statistics": counted_norm,
    "norm": stored_norm,
    "frozen norm": frozen_norm,
    # On the CPU, PyTorch's backward pass crashes if only the parameters need a gradient.
    "group norm": lambda m, a, b, k: F.group_norm(
        a if a.requires_grad else a + m.bias[0], 1, m.bn.weight, m.bias
    ),
    "instance norm": lambda m, a, b, k: F.instance_norm(a, weight=m.bias, eps=0.1),
    "layer norm": lambda m, a, b, k: F.layer_norm(a, a.shape[1:]),
    "RMS norm": lambda m, a, b, k: F.rms_norm(a, a.shape[-1:], eps=0.1),
    "spelled RMS norm": lambda m, a, b, k: b * (a.pow(2).mean(-1, True) + 0.1).rsqrt(),
    "mean": lambda m, a, b, k: b * a.mean(tuple(range(2, a.dim())) or 1, keepdim=True),
    "silu": lambda m, a, b, k: F.silu(a),
    "no_grad": without_gradients,
    "drop-path": drop_path,
    "dropout": lambda m, a, b, k: F.dropout(a, 0.3),
}


class Trained(Drawn):
    def __init__(self, chooser):
        super().__init__(chooser)
        # These two would turn the rounding around a norm's mean of 0 into a difference of 1.
        chances = dict(zip(STEPS, WEIGHTS, strict=True)) | {"floor": 0, "a > b": 0}
        names, weights = zip(*(chances | dict.fromkeys(TRAINING_STEPS, 3)).items(), strict=True)
        self.program = [
            (chooser.choices(names, weights)[0], first, second, chooser.choice([0.5, 2, -1, 0.1]))
            for _, first, second, _ in self.program
        ]
        self.mean.fill_(0.45), self.std.uniform_(0.5, 2)

    def forward(self, x, y):
        values = [x * 1, y * 1]
        for name, first, second, number in self.program:
            step = TRAINING_STEPS[name] if name in TRAINING_STEPS else STEPS[name]
            values.insert(0, step(self, values[first], values[second], number))
        return values[0], values[self.second_result]


def outcome(model, inputs):
    torch.manual_seed(0)
    model.zero_grad()
    x, y = (value.detach().requires_grad_() for value in inputs)
    first, second = model(x, y)
    (first.sin().sum() + second.cos().sum() + x.sum()).backward()
    found = {"output 0": first, "output 1": second, "x": x.grad, "y": y.grad}
    return found | {n: p.grad for n, p in model.named_parameters()} | dict(model.named_buffers())


def check(seed, device):
    """Whether the back end has fused anything."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    model = Trained(chooser).to(device, torch.double)
    twin, rank = compiled_copy(model), len(draw_shape(chooser))
    with logged_tables() as tables:
        for _ in range(2):
            shape, lay_out = draw_shape(chooser, rank), draw_layout(chooser, rank)
            inputs = [lay_out(x) for x in torch.randn(2, *shape).to(device, torch.double)]
            try:
                probe = outcome(copy.deepcopy(model), inputs)
            except (RuntimeError, ValueError):
                continue
            if not all(x is None or (x.numel() and x.abs().max() < 1e4) for x in probe.values()):
                continue
            try:
                found, expected = outcome(twin, inputs), outcome(model, inputs)
                assert_same_step(found, expected, 1e-7)
                assert order_of(found["output 0"]) == order_of(expected["output 0"])
            except Exception as error:
                raise AssertionError(f"seed {seed}, {shape}: {model.extra_repr()}") from error
    return bool(sites_in(tables))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_drawn_models(shard, device, request, gpu_rules):
    seeds = range(shard, request.config.getoption("--models") // 4, SHARDS)
    assert sum(check(seed, device) for seed in seeds) > len(seeds) / 3
