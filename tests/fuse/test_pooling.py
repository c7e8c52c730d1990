"""Pooling and the mean of whole maps. On the CPU the same sites run, with PyTorch's kernels."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from formulas import assert_matches
from fusing import kernels_of, order_of
from torch import nn
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.usefixtures("gpu_rules")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def fused_on(function, device, dtype=torch.float32):
    x = randn((2, 16, 15, 16), dtype, device, "channels_last")
    fused = ne.fuse(Function(function), (x,))
    return fused, kernels_of(fused, x)


def check(fused, function, x):
    try:
        exact = function(x.double())
    except RuntimeError:
        with pytest.raises(RuntimeError):
            fused(x)
        return
    found = fused(x)
    assert_matches(found, exact, x.dtype)
    assert found.stride() == exact.stride() or not found.numel()


# The size, the stride and the padding.
WINDOWS = [(2, None, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2), (13, 1, 6), (1, 2, 0)]
WINDOWS += [((2, 7), (3, 1), (1, 3)), ([4], [3], [2])]
POOLS = {
    "max": F.max_pool2d,
    "average": F.avg_pool2d,
    "average of the inside": partial(F.avg_pool2d, count_include_pad=False),
}
SHAPES = [(2, 16, 15, 16), (1, 40, 7, 22), (3, 8, 2, 3), (1, 24, 1, 1), (2, 18, 5, 5), (0, 8, 4, 4)]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_windows(pool, window, ceil_mode, device):
    def function(x):
        return POOLS[pool](x, *window, ceil_mode=ceil_mode)

    fused, kernels = fused_on(function, device)
    assert kernels["_pool_windows"] == 1
    for shape, layout in itertools.product(SHAPES, ["channels_last", "contiguous"]):
        check(fused, function, randn(shape, torch.float32, device, layout))


MEANS = {
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 1),
    "keepdim": lambda x: x.mean((2, 3), keepdim=True),
    "flat": lambda x: torch.mean(x, dim=[-1, -2]),
}
# Large maps are shared by the blocks of a cluster, and the largest are left to PyTorch.
LARGE_MAPS = [(1, 32, 112, 112), (2, 72, 41, 29), (24, 136, 30, 30), (1, 16, 400, 400)]


@pytest.mark.parametrize("spelling", MEANS)
def test_means(spelling, device, dtype):
    fused, kernels = fused_on(MEANS[spelling], device, dtype)
    assert kernels == {"_mean_of_maps": 1}
    for shape in SHAPES + LARGE_MAPS * (spelling == "keepdim"):
        check(fused, MEANS[spelling], randn(shape, dtype, device, "channels_last") + 3)
    check(fused, MEANS[spelling], randn(SHAPES[0], dtype, device))


@pytest.mark.parametrize(
    "function", [*(partial(pool, kernel_size=4) for pool in POOLS.values()), MEANS["flat"]]
)
def test_views_and_special_values(function, device, dtype):
    fused, _ = fused_on(lambda x: function(x), device, dtype)
    x = randn((2, 16, 8, 12), dtype, device) - 2
    x[0, 3, 1, 0], x[1, 2, 4, 5], x[1, 0, :4, :4] = torch.nan, torch.inf, -torch.inf
    for arrange in LAYOUTS.values():
        for view in (arrange(x), arrange(x)[:, :, 1:, :9]):
            assert_matches(fused(view), function(view.double()), dtype)


def test_the_average_of_equal_integers_is_exact(device):
    fused, _ = fused_on(lambda x: F.avg_pool2d(x, 11), device)
    levels = torch.arange(256.0, device=device).view(1, -1, 1, 1)
    x = levels.expand(-1, -1, 11, 11).contiguous(memory_format=torch.channels_last)
    assert torch.equal(fused(x), levels)


def pyramid(x):
    parts = [(x * 2).sigmoid()]
    for _ in range(3):
        parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
    return torch.cat(parts, 1)


@pytest.mark.parametrize("function", [pyramid, lambda x: F.avg_pool2d(x.exp(), 3, 1, 1)])
def test_a_result_of_the_inputs_size(function, device):
    fused, kernels = fused_on(function, device)
    assert "_pool_windows" in kernels and "cat" not in kernels
    x = randn((3, 16, 40, 33), torch.float32, device, "channels_last")
    assert_matches(fused(x), function(x.double()), x.dtype)
    assert order_of(fused(x)) == order_of(function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, dilation=2),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: x.mean((1, 2)),
        lambda x: x[None].mean((2, 3)),
        lambda x: x.mean((2, 3), dtype=torch.double),
    ],
)
def test_other_forms_stay(function, device):
    fused, kernels = fused_on(function, device)
    assert not {"_pool_windows", "_mean_of_maps"} & kernels.keys()
    x = randn((1, 16, 6, 9), torch.float32, device, "channels_last")
    assert torch.equal(fused(x), function(x))
