"""Concatenation and upsampling without copies: the same answers from fewer kernels."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision
from drawn_cats import Wide, draw_program, maps
from fusing import assert_same_answers, kernels_of, order_of
from torch.utils._pytree import tree_leaves

import torch_naryeltwise as ne
from bench.models.zoo import randomize

pytestmark = pytest.mark.usefixtures("gpu_rules")


def dense_block(m, x):
    features = [x]
    for _ in range(3):
        features.append(m.conv(m.norm(torch.cat(features, 1)).relu()))
    return torch.cat(features, 1)


def nested_dense_block(m, x):
    for _ in range(3):
        x = torch.cat([x, F.silu(m.conv(m.norm(x).relu()))], 1)
    return m.conv(x)


def yolo_block(m, x):
    parts = list(F.silu(m.doubling(x)).chunk(2, 1))
    parts.append(parts[-1] + F.silu(m.conv(parts[-1])))
    return m.conv(torch.cat(parts, 1))


def unet_level(upsample):
    def function(m, x):
        skip = m.conv(x).relu()
        below = m.conv(F.max_pool2d(skip, 2)).relu()
        return m.conv(torch.cat([skip, upsample(m, below)], 1))

    return function


def coarse(m, x, factor=2):
    return m.conv(x[:, :, ::factor, ::factor].relu())


def fpn_level(m, x):
    return m.conv(x) + F.interpolate(coarse(m, x), size=x.shape[-2:], mode="nearest")


def in_place_on_upsampled(m, x):
    y = F.interpolate(coarse(m, x), scale_factor=2.0)
    y += x
    return y.relu_()


def gated(m, x):
    return F.interpolate(coarse(m, x), scale_factor=2) * x.mean((2, 3), keepdim=True) + m.norm(x)


def two_upsamplings(m, x):
    up = [F.interpolate(coarse(m, x, k), scale_factor=k) for k in (2, 4)]
    return (x + up[0] + up[1]).relu()


UPSAMPLING = "upsample_nearest2d"
# Each with the kernels that it may still run, beside this package's, ReLU and copies.
BLOCKS = {
    "dense": (dense_block, set()),
    "nested dense": (nested_dense_block, set()),
    "yolo": (yolo_block, set()),
    "u-net": (unet_level(lambda m, x: F.interpolate(x, scale_factor=2)), set()),
    "transposed u-net": (unet_level(lambda m, x: m.up(x)), set()),
    "bias before a cat": (lambda m, x: torch.cat([m.up(coarse(m, x)), x], 1), set()),
    "yolo neck": (lambda m, x: torch.cat([F.interpolate(coarse(m, x), None, 2), x], 1), set()),
    "fpn": (fpn_level, set()),
    "in place": (in_place_on_upsampled, set()),
    "gated": (gated, set()),
    "two upsamplings": (two_upsamplings, set()),
    "along one side": (lambda m, x: F.interpolate(x[:, :, ::2], None, (2, 1)) + x, set()),
    "by three": (lambda m, x: F.interpolate(x[..., ::3], x.shape[2:]) + x, {UPSAMPLING}),
    "bilinear": (
        lambda m, x: F.interpolate(coarse(m, x), x.shape[2:], mode="bilinear") + x,
        {"upsample_bilinear2d", "add"},
    ),
    "before a convolution": (lambda m, x: m.conv(F.interpolate(x, scale_factor=4)), set()),
}


def check(fused, model, x):
    try:
        with torch.no_grad():
            expected = model(x.clone())
    except RuntimeError as error:
        with pytest.raises(RuntimeError) as ours:
            fused(x.clone())
        assert str(ours.value) == str(error)
        return
    # cuDNN gives float64 results in NCHW, which changes whether `contiguous` makes a copy.
    assert_same_answers(fused, model, x, reference_device="cpu")
    found = fused(x.clone())
    assert [*map(order_of, tree_leaves(found))] == [*map(order_of, tree_leaves(expected))]


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name, device):
    function, left = BLOCKS[name]
    model = Wide(function).to(device)
    fused = ne.fuse(model, (maps(device),))
    assert "fell back" not in ne.explain(fused)
    assert (
        kernels_of(fused, maps(device)).keys()
        - {"fused_sum", "eltwise", "_pool_windows", "_mean_of_maps", "relu", "copy"}
        - {"new_empty_strided"}
        == left
    )
    for layout in (torch.channels_last, torch.contiguous_format):
        for sizes in [(2, 8, 12), (1, 4, 4), (3, 7, 5), (2, 2, 2), (2, 1, 1), (0, 4, 4)]:
            check(fused, model, maps(device, *sizes, layout=layout))
    x = maps(device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        found, expected = fused(x), model(x)
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < 0.02 * expected.norm()


def two_stacks_on_one_cat(m, x):
    inner = torch.cat([m.conv(x), F.silu(m.conv(x))], 1)

    def grow(y):
        middle = torch.cat([inner, F.silu(y)], 1)
        return m.conv(torch.cat([middle, F.silu(m.conv(m.norm(middle).relu()))], 1))

    return grow(m.norm(x)), grow(x * 2)


def write_between_cats(m, x):
    y = m.conv(x)
    whole = torch.cat([x, y, F.silu(m.conv(y)), F.silu(m.norm(y))], 1)
    x[:, :4] = 0
    return whole, m.norm(torch.cat([x, y], 1)).relu()


@pytest.mark.parametrize("function", [two_stacks_on_one_cat, write_between_cats])
def test_cats_that_may_not_share_all(function, device):
    model = Wide(function).to(device)
    check(ne.fuse(model, (maps(device),)), model, maps(device))


def test_densenet_has_no_cat_left(device):
    x = torch.randn(2, 3, 64, 64)
    model = randomize(torchvision.models.DenseNet(16, (3, 4, 2), 32), x)
    model, x = (part.to(device, memory_format=torch.channels_last) for part in (model, x))
    fused = ne.fuse(model, (x,))
    assert "cat" not in kernels_of(fused, x)
    assert_same_answers(fused, model, x)


@pytest.mark.parametrize("shard", range(2))
def test_drawn_cats(shard, device, request):
    wide, shared = Wide(None).to(device), 0
    seeds = range(shard, request.config.getoption("--models") // 2, 2)
    for seed in seeds:
        chooser, model = random.Random(seed), copy.copy(wide)
        model.function, steps = draw_program(chooser)
        layouts = chooser.sample([torch.channels_last, torch.contiguous_format], 2)
        example = maps(device, chooser.choice([1, 2]), layout=layouts[0])
        try:
            fused = ne.fuse(model, (example,))
        except RuntimeError:  # A view of channels_last fails in the model too.
            with pytest.raises(RuntimeError):
                model(example)
            continue
        shared += "shared cat buffer" in ne.explain(fused)
        try:
            check(fused, model, example)
            check(fused, model, maps(device, 3, 5, 2, layouts[0]))
            check(fused, model, maps(device, 1, 4, 4, layouts[1]))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {steps}") from error
    assert shared > len(seeds) / 5
