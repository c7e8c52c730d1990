"""The convolution kernels, on every tiling. tests/fuse/test_layers.py has them in models."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from convolutions import (
    SMALL_CASES,
    Call,
    Case,
    check_convolution,
    check_squeeze,
    has_dense_kernels,
    ops,
    same,
)
from formulas import ACTIVATIONS

NHWC = torch.channels_last
ITS_ACTIVATIONS = [name for name, (x, _) in ACTIVATIONS.items() if getattr(x, "name", x) != "power"]
CASES = SMALL_CASES | {
    "alone": Case((1, 64, 7, 7), 64, activation="identity", sum_activation="identity", epilogue=()),
    "only a second activation": Case((1, 8, 3, 3), 8, activation="identity", epilogue=("bias",)),
    "deep": Case((1, 512, 7, 7), 72, **same(3)),
    "many pixels": Case((5, 16, 131, 127), 24),
    "many pixels of a stem": Case((3, 3, 300, 260), 16, **same(3)),
    "many filters": Case((1, 40, 3, 3), 1000),
    "unequal geometry": Case((2, 16, 9, 23), 8, (3, 5), (2, 1), (8, 8, 1, 1), (1, 4)),
    "one-sided padding": Case((2, 16, 8, 8), 8, (3, 3), (2, 2), (0, 1, 0, 1)),
    "wide padding": Case((1, 8, 1, 1), 8, (3, 3), padding=(2, 2, 2, 2)),
    "wide depthwise padding": Case((1, 8, 1, 1), 0, (3, 3), padding=(5, 2, 4, 6)),
    "strided 1x1": Case((2, 16, 7, 7), 16, stride=(2, 2), prologue="gate"),
    "padded 1x1": Case((2, 16, 4, 4), 16, padding=(1, 1, 1, 1)),
    "odd channels": Case((2, 45, 6, 5), 48, **same(3)),
    "one channel": Case((2, 1, 6, 5), 16, **same(5)),
    "offset by one element": Case((2, 16, 6, 5), 16, margins=(1, 7)),
    "stem in NCHW": Case((2, 3, 12, 12), 32, is_nchw=True, **same(3)),
    "patches": Case((1, 3, 32, 48), 24, (16, 16), (16, 16)),
    "many samples": Case((70000, 8, 1, 1), 8, prologue="gate"),
    "many depthwise samples": Case((70000, 8, 1, 1), **same(3)),
    "large depthwise map": Case((1, 144, 57, 61), margins=(8, 0), **same(3)),
}


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.mark.parametrize("name", CASES)
def test_case(name, dtype, gpu):
    check_convolution(CASES[name], dtype, gpu)


@pytest.mark.parametrize("name", ITS_ACTIVATIONS)
def test_activation(name, gpu):
    for case in (Case((1, 16, 3, 3), 16), Case((1, 16, 3, 3), **same(3))):
        check_convolution(
            replace(case, activation=name, sum_activation="identity"), torch.float16, gpu
        )
        check_convolution(
            replace(case, activation="identity", sum_activation=name), torch.float16, gpu
        )


def draw_case(draw):
    is_depthwise, pick = draw.random() < 0.3, draw.choice
    channels = pick([8, 16, 24, 72, 120, 264] if is_depthwise else [1, 3, 8, 18, 32, 40, 200])
    window = (pick([3, 5, 7]),) * 2 if is_depthwise else (pick([1, 1, 2, 3, 7]), pick([1, 1, 3, 4]))
    stride = (pick([1, 2]),) * 2 if is_depthwise else (pick([1, 1, 2, 3]), pick([1, 2]))
    is_plain = is_depthwise or channels % 8
    dilation = (1, 1) if is_plain else (pick([1, 1, 2]), pick([1, 3]))
    has_prologue = window == (1, 1) and not is_plain and draw.random() < 0.7
    padding = tuple(0 if has_prologue else draw.randrange(4) for _ in range(4))
    sides = (dilation[d] * (window[d] - 1) + 1 + draw.randrange(pick([3, 20])) for d in (0, 1))
    return Case(
        (pick([1, 2, 5]), channels, *sides),
        0 if is_depthwise else pick([8, 16, 24, 56, 136]),
        window,
        stride,
        padding,
        dilation,
        pick(ITS_ACTIVATIONS),
        pick(["identity", "relu", "silu"]),
        tuple(draw.sample(["scale", "bias", "residual"], draw.randrange(4))),
        pick(["gate", "norm"]) if has_prologue else "",
        pick([(0, 0), (8, 24)]),
    )


@pytest.mark.parametrize("seed", range(48))
def test_drawn_case(seed, dtype, gpu):
    check_convolution(draw_case(random.Random(f"{seed} {dtype}")), dtype, gpu)


@pytest.mark.parametrize("filters", [1, 6, 40])
@pytest.mark.parametrize("sizes", [(1, 1, 8), (3, 400, 32), (130, 9, 1152), (1, 3, 3840)], ids=str)
def test_squeeze(sizes, filters, dtype, gpu):
    check_squeeze(sizes, filters, dtype, gpu)


@pytest.mark.parametrize("name", ["deep", "stem", "large depthwise map"])
def test_errors_are_no_larger_than_eagers(name, dtype, gpu):
    case = replace(CASES[name], activation="identity", sum_activation="identity", epilogue=())
    call = Call(case, dtype, gpu)
    (exact, _), x, weight = call.expected(), call.x.to(gpu), call.weight.to(gpu)
    if (
        case.filters and dtype == torch.float32
    ):  # cuDNN may or may not use the TF32 that it is allowed.
        x, weight = x.half().float(), weight.half().float()
    groups = 1 if case.filters else case.x[1]
    eager = F.conv2d(x, weight, None, case.stride, case.padding[0], 1, groups)
    errors = [(found - exact).norm() for _, found, _ in call.results()]
    assert all(error <= 1.1 * (eager.cpu() - exact).norm() for error in errors)
    assert errors or not has_dense_kernels(dtype, gpu)


def test_a_sum_is_in_float32(gpu):
    call = Call(Case((1, 512, 3, 3), 8, (3, 3), activation="relu", epilogue=()), torch.half, gpu)
    call.x.fill_(1), call.weight.fill_(1)
    assert {x for _, found, _ in call.results() for x in found.flatten().tolist()} == {4608}


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardsigmoid"])
@pytest.mark.parametrize("name", ["norm", "window", "stem", "depthwise 3 by 2", "depthwise 7 by 1"])
def test_nan_stays_where_it_belongs(name, activation, gpu):
    call = Call(replace(CASES[name], activation=activation), torch.float16, gpu)
    call.x[1, 2, 3, 4] = torch.nan
    expected = call.expected()[0].isnan()
    assert {torch.equal(found.isnan(), expected) for _, found, _ in call.results()} == {True}


def test_weights_that_the_last_kernel_wrote_are_awaited(gpu):
    """Each layer's weight is the result of the one before, which lets the next start early."""
    x = torch.eye(256, device=gpu).flip(0).half()
    weights = [x.clone()] + [torch.zeros_like(x) for _ in range(255)]
    graph = torch.cuda.CUDAGraph()
    ops._convolve(x, x, torch.empty_like(x))
    with torch.cuda.graph(graph):
        for weight, out in pairwise(weights):
            ops._convolve(x, weight, out)
    graph.replay()
    assert torch.equal(weights[-1].cpu(), torch.eye(256).half())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, weight, out: (x.double(), weight.double(), out.double()),
        lambda x, weight, out: (x, weight.float(), out),
        lambda x, weight, out: (x, weight.contiguous(), out),
        lambda x, weight, out: (x, weight, out.contiguous()),
        lambda x, weight, out: (x, weight[:5], out[:, :5]),
        lambda x, weight, out: (x, weight, out[..., :3]),
        lambda x, weight, out: (x[:0], weight, out[:0]),
    ],
)
def test_a_call_that_no_kernel_covers_writes_nothing(spoil, device):
    shapes = (2, 8, 6, 6), (8, 8, 3, 3), (2, 8, 4, 4)
    x, weight, out = spoil(
        *(torch.ones(x).to(device, torch.half, memory_format=NHWC) for x in shapes)
    )
    assert ops._convolve(x, weight, out) == ([], None)
    assert out.eq(1).all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 8), (8, 16), (2, 8)], "8 channels, which do not fit"),
        ([(2, 8), (8, 8), (2, 16)], "16 channels for 8 filters"),
        ([(3, 8), (8, 8), (2, 8)], "cannot give out"),
        ([(2, 8, 3), (8, 8, 1), (2, 8, 3)], "4 dimensions"),
    ],
)
def test_sizes_that_do_not_fit(shapes, message, device):
    with pytest.raises(RuntimeError, match=message):
        ops._convolve(*(torch.ones(x, device=device) for x in shapes))
