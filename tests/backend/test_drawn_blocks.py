"""Drawn programs of the layers, joins, splits and cats that go to our kernels in training."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_same_step, step
from trained_blocks import Block, assert_exact_step, maps, models_of

pytestmark = pytest.mark.usefixtures("gpu_rules", "exact_convolutions")


def pieces(m, a, b):
    first, second = F.silu(m.wide_bn(m.wide(a))).chunk(2, 1)
    return m.narrower(torch.cat([first, m.b(second) + b, second], 1))


def grown(m, a, b):
    y = m.narrow(m.wide_bn(torch.cat([a, b], 1)).tanh())
    return m.narrower(m.wider_bn(torch.cat([a, b, y], 1)))


def resized(x, like):
    return F.interpolate(x, like.shape[2:])


# Each takes two earlier values. None has a kink that rounding could cross, as a tie of max is none.
STEPS = [
    lambda m, a, b: m.depthwise(a),
    lambda m, a, b: m.seven(a),
    lambda m, a, b: resized(m.strided(a), a),
    lambda m, a, b: m.biased(a),
    lambda m, a, b: m.bn(a),
    lambda m, a, b: F.silu(m.bn2(a)),
    lambda m, a, b: m.bn3(a) + b,
    lambda m, a, b: F.relu(m.bn(m.a(a)) + b),
    lambda m, a, b: (m.bn2(a) + b).tanh(),
    lambda m, a, b: m.gn(a + b.mean((2, 3), keepdim=True)),
    lambda m, a, b: F.silu(m.gn(a)) + b,
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda m, a, b: a + b,
    lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda m, a, b: resized(F.max_pool2d(a, 2, ceil_mode=True), a),
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: resized(F.avg_pool2d(a, 3, 2, 1, count_include_pad=False), a),
    lambda m, a, b: m.narrow(torch.cat([a, b], 1)),
    lambda m, a, b: m.narrow(torch.cat([m.bn(a), F.avg_pool2d(b, 3, 1, 1)], 1).tanh_()),
    lambda m, a, b: m.bn3(a).mul_(2),
    pieces,
    grown,
]


def is_well_conditioned(function, x):
    """Norms in a row can magnify the rounding of float32, even in PyTorch's own ops."""
    model, x = Block(function), x.cpu().contiguous()
    plain, exact = step(copy.deepcopy(model), x), step(model.double(), x.double())
    try:
        assert_same_step(plain, exact, 4e-6)
    except AssertionError:
        return False
    return True


def check_drawn(seed, device):
    """Whether it could be checked."""
    chooser = random.Random(seed)
    program = [
        (chooser.choice(STEPS), *(min(int(chooser.expovariate(x)), i) for x in (1.5, 0.7)))
        for i in range(chooser.randint(3, 8))
    ]
    second = chooser.choice([0, 0, 2])

    def function(m, x):
        values = [m.c(x)]
        for apply, first, other in program:
            values.insert(0, apply(m, values[first], values[other]))
        return values[0].sin(), values[second]

    torch.manual_seed(seed)
    x = maps(device, chooser.choice([1, 2, 5]), chooser.choice([4, 7]))
    torch.manual_seed(seed)
    if not is_well_conditioned(function, x):
        return False
    torch.manual_seed(seed)
    try:
        assert_exact_step(*models_of(function, device), x)
    except Exception as error:
        steps = [(STEPS.index(apply), *rest) for apply, *rest in program]
        raise AssertionError(f"seed {seed}: {steps}") from error
    return True


@pytest.mark.parametrize("shard", range(2))
def test_drawn_blocks(shard, device, request):
    seeds = range(shard, request.config.getoption("--models") // 6, 2)
    assert sum(check_drawn(seed, device) for seed in seeds) > len(seeds) / 2
