"""The private kernels of the back end's training, against float64 on the CPU."""

import itertools
import math
import random

import pytest
import torch
from convolutions import check_depthwise_gradients, ops
from poolings import check_trained_pooling

from torch_naryeltwise._fusion.ops.windows import Window

TYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


@TYPES
@pytest.mark.parametrize(("side", "stride"), list(itertools.product((3, 5, 7), (1, 2))))
def test_drawn_depthwise_gradients(side, stride, dtype, gpu):
    chooser = random.Random(side * stride)
    for _ in range(12):
        padding = [chooser.choice([side // 2, chooser.randrange(side)]) for _ in range(2)]
        sides = [max(chooser.randint(1, 30), side - 2 * x) for x in padding]
        sizes = chooser.choice([1, 3]), chooser.choice([8, 24, 136]), *sides
        check_depthwise_gradients(sizes, side, stride, padding, dtype, gpu)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("sizes", "side"), [((700, 64, 7, 7), 5), ((6, 48, 75, 90), 3)])
def test_depthwise_gradients_of_more_strips_than_threads(sizes, side, stride, gpu):
    check_depthwise_gradients(sizes, side, stride, [side // 2] * 2, torch.bfloat16, gpu)


def test_a_pixel_that_no_window_reaches_has_no_say_in_the_weights_gradient(gpu):
    x, grad = (
        torch.ones(1, 8, n, n, device=gpu).to(memory_format=torch.channels_last) for n in (6, 2)
    )
    x[:, :, 5], x[..., 5] = math.inf, math.inf
    weight = torch.ones(8, 1, 3, 3, device=gpu)
    assert ops._depthwise_weight_gradients(grad, weight, x, 2, 0).eq(4).all()


@pytest.mark.parametrize("is_max", [False, True])
def test_drawn_poolings(is_max, dtype, device):
    chooser = random.Random(0)
    for _ in range(40):
        size = chooser.choice([1, 2, 3, 3, 5, 17]), chooser.choice([1, 2, 3, 3, 4, 16])
        stride, padding = ([chooser.randint(x, 3 if x else k // 2) for k in size] for x in (1, 0))
        flags = chooser.random() < 0.3, not is_max and chooser.random() < 0.5
        sides = [k + chooser.randrange(9) for k in size]
        # Few values make many ties.
        x = torch.randint(-2, 2, (2, chooser.choice([3, 8, 24]), *sides)).to(dtype)
        if is_max:
            x[x == -2], x[torch.rand(x.shape) < 0.05] = -math.inf, math.nan
        check_trained_pooling(
            x, Window(is_max, size, tuple(stride), tuple(padding), *flags), device
        )


@pytest.mark.parametrize(
    "sizes", [(0, 8), (1, 8), (777, 3), (4096, 24), (4097, 96), (70001, 40), (30, 9000)]
)
def test_the_sum_of_rows(sizes, dtype, device):
    x = torch.randint(-3, 5, (sizes[0], sizes[1] + 8)).to(dtype)
    for columns in (slice(None), slice(8, None)):
        found = ops._sum_of_rows(x.to(device)[:, columns])
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        assert torch.equal(found.cpu().double(), x[:, columns].double().sum(0))
