"""Formulas whose order matters, and shapes that only the example made look alike."""

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    C,
    Parts,
    assert_alike,
    assert_same_answers,
    batch_norm,
    images,
    kernels_of,
    sums_in,
)
from torch import nn

import torch_naryeltwise as ne


class Formula(Parts):
    def forward(self, *inputs):
        return self.function(self, *inputs), self.bn(inputs[0]).relu()


def rescale(m, x):
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return (x - low) / (high - low + 1e-8)


# Each has a function, the values that fill its inputs, and the exact result in float32.
FORMULAS = {
    "epsilon after a difference": (rescale, [0.7], 0),
    "epsilon after a difference, alone": (lambda m, a, b: (a - b + 1e-8) * 1e8, [3, 3], 1),
    "epsilon in a logarithm": (lambda m, x: (1 - x.sigmoid() + 1e-8).log(), [20], -18.420681),
    "epsilon after a constant": (lambda m, x: (1 - x + 1e-8) * 1e8, [1], 1),
    "rounding by a large constant": (lambda m, x: x + 12582912.0 - 12582912.0, [2.25], 2),
    "scaled difference": (lambda m, a, b: (a - b) / 1e-6, [123.456, 123.456], 0),
    "scaled difference, then more": (lambda m, a, b: ((a - b) * 1e6 + a * 0).relu(), [0.3, 0.3], 0),
    "difference of equal products": (lambda m, a, b: a.relu() * 1e6 - b.relu() * 1e6, [0.3] * 2, 0),
    "difference times a vector": (lambda m, a, b: (a - b) * m.large, [123.456, 123.456], 0),
    "mask": (lambda m, x, mask: (1 - mask) * -1e9 + x + m.half_of_one, [0.25, 1], 0.75),
    "large mean": (lambda m, x: (x - m.large) / m.deviation, [1.7e9], 0),
    "large number as the mean": (lambda m, x: (x - 1.7e9) / 300, [1.7e9], 0),
    "regrouped sum": (lambda m, x, t1, t0: x + (t1 - t0), [0.25, 1.7e9, 1.7e9], 0.25),
    "two differences": (lambda m, x, t1, t0: (x + x) - (t1 - t0), [0.25, 1.7e9, 1.7e9], 0.5),
    "norm of a difference": (lambda m, a, b: m.plain(a - b), [1.7e9, 1.7e9], 0),
    "norm after a large mean": (lambda m, x: m.plain(x - m.large), [1.7e9], 0),
    "regrouped product": (lambda m, a, b, c: a * (b * c), [1e30, 1e30, 1e-30], 1e30),
    "factors that overflow together": (lambda m, x: x * 1e25 * 1e25, [1e-30], 1e20),
    "floor": (lambda m, x: ((x + 1) / 41).floor(), [40], 1),
    "floor through a view": (lambda m, x: ((x + 1) / 41).flatten().floor(), [81], 2),
    "floor after a write": (
        lambda m, x: (y := x * 0, y.copy_((x + 1) / 41), y.floor())[2],
        [40],
        1,
    ),
    "floor in the caller": (lambda m, x: m.divide(x).floor() * (x.sum().item() > 0), [40], 1),
    "integer": (lambda m, x: ((x + 1) / m.divisor).long(), [122], 3),
    "comparison": (lambda m, x: (x + 1) / 41 >= 1, [40], 1),
    "root at the mean": (lambda m, x: ((x - 0.406) / 0.225).sqrt(), [0.406], 0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name, device):
    function, values, expected = FORMULAS[name]
    model = Formula(function, plain=nn.BatchNorm2d(C), divide=Parts(lambda m, x: (x + 1) / 41))
    constants = {"large": 1.7e9, "deviation": 300.0, "half_of_one": 0.5, "divisor": 41.0}
    for constant, value in constants.items():
        model.register_buffer(constant, torch.full((C, 1, 1), value))
    fused = ne.fuse(model.to(device), tuple(images(device) + 3 for _ in values))
    inputs = [torch.full_like(images(device), value) for value in values]
    found = fused(*inputs)[0]
    torch.testing.assert_close(found, model(*inputs)[0], rtol=1e-6, atol=0)
    # PyTorch's own CUDA kernel multiplies by the reciprocal of a number.
    if device == "cpu":
        torch.testing.assert_close(found, torch.full_like(found, expected), rtol=1e-6, atol=0)
    assert name == "floor in the caller" or sums_in(fused, *inputs) >= 1


@pytest.mark.parametrize("mean, std, top", [(0.485, 0.229, 255), (123.675, 58.395, 1)])
def test_an_images_mean_and_deviation_are_folded(mean, std, top):
    constants = {"mean": torch.full((C, 1, 1), mean), "std": torch.full((C, 1, 1), std)}
    model, x = Parts(lambda m, x: m.a((x / top - m.mean) / m.std), **constants), images().abs() * 99
    fused = ne.fuse(model, (x,))
    assert kernels_of(fused, x) == {"fused_sum": 1}
    assert_same_answers(fused, model, x)


def pad_to_fit(m, xs):
    a, b = xs
    return (a + F.pad(b, (0, a.shape[1] - b.shape[1]))).relu()


def add_in_place(m, xs):
    y = xs[0] * 2
    y += xs[1]
    return y.relu()


def unpack_two(m, x):
    first, second = m.bn(x).relu().split(3, -1)
    return first + second[..., :1]


def pad_with_zeros(m, xs):
    return xs[0] + torch.cat([xs[1], torch.zeros(2, 3)], 1)


def shapes(*sizes):
    return lambda: [torch.randn(size) for size in sizes]


def shape(*size):
    return lambda: torch.randn(size)


# Each has a function, the example's argument, and other calls' arguments.
SHAPES = {
    "widths of a shortcut": (pad_to_fit, shapes((2, 8), (2, 5)), [shapes((2, 5), (2, 8))]),
    "zeros of a fixed size": (
        pad_with_zeros,
        shapes((2, 8), (2, 5)),
        [shapes((3, 8), (3, 5)), shapes((2, 9), (2, 5)), shapes((2, 1), (2, 5))],
    ),
    "rank inside a list": (
        lambda m, xs: m.bn1d(xs[0]).relu(),
        shapes((2, 3, 5)),
        [shapes((2, 3, 3)), shapes((1, 3)), shapes((3, 3))],
    ),
    "a factor for each sample": (
        lambda m, x: m.biased(x).mul_(m.shift.view(C, 1, 1, 1)),
        lambda: torch.zeros(C, C, 2, 2),
        [shape(C, C, 2, 2), shape(1, C, 2, 2)],
    ),
    "rows as channels": (lambda m, x: m.bn1d(m.narrow(x)), shape(C, 3, 2), [shape(C, 3, 3)]),
    "a constant outgrows the input": (
        lambda m, x: (x.exp() + m.gamma[:5, None]).relu(),
        shape(2, 5, 3),
        [shape(2, 1, 3), shape(2, 4, 3)],
    ),
    "one channel into a norm": (lambda m, x: m.bn(x).relu(), images, [shape(2, 1, 3, 3)]),
    "one channel into a wide normalize": (
        lambda m, x: m.shift * F.normalize(x),
        images,
        [shape(2, 1, 3, 3)],
    ),
    "normalize over one channel": (
        lambda m, x: m.shift[:, :1] * F.normalize(x),
        shape(2, 1, 3, 3),
        [shape(2, 1, 3, 3), images],
    ),
    "three pieces for two names": (unpack_two, shape(2, C, 2, 5), [shape(2, C, 2, 7)]),
    "a larger operand in place": (add_in_place, shapes((2, 3), (2, 3)), [shapes((1, 3), (2, 3))]),
    "a view after a norm": (
        lambda m, x: m.bn(x).relu().view(-1),
        images,
        [lambda: images().transpose(2, 3)],
    ),
    "parts of a cat": (
        lambda m, xs: torch.cat([(xs[0] + 1).relu(), xs[1]], 1),
        shapes((2, 3), (2, 3)),
        [shapes((2, 3), (1, 3)), shapes((0, 3), (0, 2))],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_that_the_example_did_not_show(name):
    function, example, others = SHAPES[name]
    model = Parts(function, bn1d=batch_norm(3, nn.BatchNorm1d))
    fused = ne.fuse(model, (example(),))
    for make in [*others, example]:
        x = make()
        try:
            model(x)
        except (RuntimeError, ValueError) as error:
            with pytest.raises(type(error)) as raised:
                fused(x)
            assert str(raised.value) == str(error) and raised.value.__context__ is error
        else:
            assert_alike(fused, model, x)
    assert "0 fused" not in ne.explain(fused)


def test_a_long_chain_of_writes():
    def function(m, x):
        t = x * 1
        for _ in range(1000):
            t += t.sin() * 0.001
            t.relu_()
        return t

    model, x = Parts(function), images()
    fused = ne.fuse(model, (x,))
    assert sums_in(fused, x) >= 1000
    assert_same_answers(fused, model, x, 1e-3)
