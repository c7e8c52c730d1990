"""A few small calls that reach every CUDA kernel, forward and backward, for the sanitizers."""

import itertools
import re
import subprocess

import formulas
import pytest
import torch
import torch.nn.functional as F
from convolutions import SMALL_CASES, check_convolution, check_depthwise_gradients, check_squeeze
from formulas import assert_matches, assert_same_gradients
from poolings import check_trained_pooling
from torch import fx
from views import LAYOUTS

import torch_naryeltwise as ne
from torch_naryeltwise._fusion.graph.derivation import Derivation, Fold
from torch_naryeltwise._fusion.graph.notes import note_result
from torch_naryeltwise._fusion.graph.vectors import Vector
from torch_naryeltwise._fusion.ops.windows import Window

pytestmark = pytest.mark.kernels


def terms(count, activation=None):
    def call(m, new):
        inputs = [ne.Term(new(), new(vector=True), None, activation) for _ in range(count)]
        return m.fused_sum(inputs, activation="tanh")

    return call


def fold(op, count, *numbers):
    def call(m, new):
        inputs = [*(new() for _ in range(count)), *numbers]
        if m is ne:
            return ne.eltwise(inputs, op)
        return formulas.FOLDS[op](*(torch.as_tensor(x).double() for x in inputs))

    return call


def norm(**options):
    return lambda m, new: m.normalize_bbox(new(), new(vector=True), **options)


def batch_norm(m, new):
    parameters = new(vector=True), new(vector=True)
    return m.batch_norm(new(), None, None, *parameters, True, residual=new(), sum_activation="silu")


def lone_batch_norm(m, new):
    return m.batch_norm(new(), None, None, new(vector=True), None, True, activation="silu")


def group_norm(m, new):
    return m.group_norm(new(), 2, new(vector=True), new(vector=True), activation="silu")


def activation(name, dtype):
    def call(m, new):
        term = ne.Term(new(), new(vector=True, dtype=dtype), None, formulas.ACTIVATIONS[name][0])
        return m.fused_sum([term, new()])

    return call


def upsampled(activation, dtype):
    """Five dimensions that do not merge, as those of an upsampled map."""

    def call(m, new):
        term = ne.Term(new(), new(vector=True, dtype=dtype))
        return m.fused_sum([term, new()[:, :, :1, :, :1]], activation=activation)

    return call


def float_parameters(call):
    return lambda m, new: call(m, lambda vector=False: new(vector, torch.float if vector else None))


def add_layer_norm(m, new):
    x = new()
    return m.add_layer_norm(x, new(), x.shape[1:], new(vector=True), new(vector=True))[0]


def rms_norm(m, new):
    x = new()
    return m.rms_norm(x, x.shape[1:], new(vector=True))


ELEMENTWISE = {
    **{f"{count} silu": terms(count, "silu") for count in (1, 2, 4)},
    **{f"{count} scaled": terms(count) for count in (1, 2, 4)},
    "number bias": lambda m, new: m.fused_sum([ne.Term(new(), new(vector=True), 0.5)]),
    "sum": fold("sum", 2),
    "max": fold("max", 3),
    "number": fold("min", 1, 0.5),
    "numbers": fold("max", 2, 0.25, 0.5),
    "shortcut": lambda m, new: m.shortcut([new(), new()[:, :3]], activation="silu"),
}
DIRECT = ["identity", "relu", "relu6", "leaky_relu", "clipped_relu", "tanh", "sigmoid", "silu"]
DIRECT += ["mish", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "deep_elu", "sharp_softplus"]
VIEWS = [((4, 16, 6, 8), "contiguous"), ((3, 5, 7, 7), "contiguous"), ((3, 8, 5, 4), "stepped")]
VIEWS += [((4, 24, 3, 5), "channels_last")]
# id: (call, shape, layout)
CASES = {
    **{
        f"{name} {shape} {layout}": (call, shape, layout)
        for (name, call), (shape, layout) in itertools.product(ELEMENTWISE.items(), VIEWS)
    },
    **{
        f"{name} {shape} {dtype}": (activation(name, dtype), shape, "contiguous")
        for name, shape, dtype in itertools.product(DIRECT, [(3, 8), (3, 7)], [None, torch.float])
    },
    **{
        f"upsampled {name} {dtype}": (upsampled(name, dtype), (2, 16, 2, 3, 2), "channels_last")
        for name, dtype in itertools.product([None, "relu"], [None, torch.float])
    },
    **{
        f"float32 parameters {shape}": (float_parameters(call), shape, "channels_last")
        for call, shapes in [
            (group_norm, [(2, k, 5, 6) for k in (4, 8, 16)]),
            (rms_norm, [(5, 64)]),
        ]
        for shape in shapes
    },
    "more than one launch": (fold("max", 35), (2, 3, 8), "contiguous"),
    "norm of short rows": (norm(), (9, 64), "contiguous"),
    "norm of long rows": (norm(), (3, 512), "contiguous"),
    "norm of rows of half vectors": (norm(), (5, 12), "contiguous"),
    "norm of misaligned rows": (norm(), (3, 101), "misaligned"),
    "norm of a row in a cluster": (norm(end_dim=-1), (2, 64, 1024), "contiguous"),
    "norm in two passes": (norm(end_dim=-1), (1, 75, 4096), "contiguous"),
    "norm of columns": (norm(), (2, 40, 4, 8), "contiguous"),
    "norm of columns of half vectors": (norm(), (2, 9, 2, 6), "contiguous"),
    "norm of misaligned columns": (norm(), (2, 5, 7, 7), "misaligned"),
    "norm of columns in a cluster": (norm(), (1, 512, 8, 40), "contiguous"),
    "shared tile of columns": (norm(), (3, 21, 7, 7), "contiguous"),
    "shared tile of rows": (norm(p=1), (70, 255), "contiguous"),
    "shared tile in a cluster": (norm(), (2, 30685), "contiguous"),
    "shared tile of windows": (norm(), (2, 3, 99, 99), "contiguous"),
    "shared tile of many windows": (norm(), (1, 21, 45, 45), "contiguous"),
    "unaligned NCHW in joined rows": (norm(), (2, 512, 7, 7), "contiguous"),
    "unaligned NCHW in a cluster": (norm(), (2, 256, 19, 19), "contiguous"),
    "unaligned NCHW in windows": (norm(p=1), (1, 101, 25, 25), "contiguous"),
    "norm of any power": (norm(p=3), (2, 40, 4, 8), "contiguous"),
    "strided norm": (norm(end_dim=-1), (2, 5, 4, 3), "stepped"),
    **{
        f"{call.__name__} {shape} {layout}": (call, shape, layout)
        for call in (batch_norm, lone_batch_norm, group_norm)
        for shape in [(2, 8, 40, 40), (9, 6, 7, 7), (8, 4, 3, 4), (1, 48, 9, 21)]
        for layout in ("contiguous", "channels_last", "misaligned")
    },
    **{
        f"{call.__name__} {shape}": (call, shape, "contiguous")
        for call in (add_layer_norm, rms_norm)
        for shape in [(101, 96), (3, 2048), (5, 100), (7, 51), (2, 9224), (2, 3077)]
    },
}


def check(call, shape, layout, device, dtype):
    """The formula runs on the CPU, so that a sanitizer spends its time on our kernels."""
    leaves = []

    def new(vector=False, dtype=None, usual=dtype):
        own = usual if dtype is None else torch.promote_types(usual, dtype)
        leaves.append(torch.randn(shape[1] if vector else shape).to(own).requires_grad_())
        return LAYOUTS["contiguous" if vector else layout](leaves[-1].to(device))

    result, again = call(ne, new).cpu(), iter(leaves)
    exact = call(formulas, lambda *_, **__: next(again))
    assert_matches(result, exact, dtype)
    assert_same_gradients(result, exact, leaves)


@pytest.mark.parametrize("case", CASES)
def test_case(case, device, dtype):
    check(*CASES[case], device, dtype)


def check_wired_norm(groups, layout, sum_activation, device, dtype):
    """With an addend, and with gradients for each name of the result and of x."""
    sizes = (3, 16, 8, 6)
    shapes = sizes, sizes, (3 if groups else 1, 16, 1, 1), 16, 16
    leaves = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    x, residual, addend, weight, bias = (y.to(device) for y in leaves)
    x, residual = LAYOUTS[layout](x), LAYOUTS[layout](residual)
    rest = 1e-5, None, residual, sum_activation, None, (addend, [16], [None])
    if groups:
        names = ne._C.group_norm(x, groups, weight, bias, *rest)
    else:
        names = ne._C.batch_norm(x, None, None, weight, bias, True, 0.1, *rest)
    wide = [y.detach().double().requires_grad_() for y in leaves]
    total, parameters = wide[0] + wide[2], wide[3:]
    if groups:
        exact = F.group_norm(total, groups, *parameters) + wide[1]
    else:
        exact = F.batch_norm(total, None, None, *parameters, True) + wide[1]
    exact = getattr(torch, sum_activation)(exact) if sum_activation else exact
    assert_matches(names[0].cpu(), exact, dtype)
    # Whole numbers add up exactly. The second is the same for a whole map, as a mean's is.
    grads = [torch.randint(-3, 4, shape).to(dtype) for shape in (sizes, (3, 16, 1, 1), sizes)]
    given = [LAYOUTS[layout](y.to(device)).expand(sizes) for y in grads]
    found = torch.autograd.grad(names, leaves, given)
    expected = torch.autograd.grad(
        [exact, exact, wide[0]], wide, [y.double().expand(sizes) for y in grads]
    )
    for ours, theirs in zip(found, expected, strict=True):
        size = max(theirs.norm(), expected[0].norm())
        assert (ours - theirs).norm() < (4 * torch.finfo(dtype).eps + 1e-14) * size


@pytest.mark.parametrize("sum_activation", [None, "relu", "tanh"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("groups", [0, 2])
def test_case_of_a_wired_norm(groups, layout, sum_activation, device, dtype):
    check_wired_norm(groups, layout, sum_activation, device, dtype)


def check_pooling(device, dtype):
    """tests/fuse/test_pooling.py has the many cases, through `fuse`."""
    ops = torch.ops.torch_naryeltwise
    for shape in [(2, 24, 5, 4), (1, 16, 60, 50)]:
        plain = torch.randn(shape).to(dtype)
        x = LAYOUTS["channels_last"](plain.to(device))
        assert_matches(ops._mean_of_maps(x).cpu(), plain.double().mean((2, 3)), dtype)
        for is_max, pool in ((True, F.max_pool2d), (False, F.avg_pool2d)):
            ops._pool_windows(x, is_max, 5, 1, 2, False, True, out := torch.empty_like(x))
            assert_matches(out.cpu(), pool(plain.double(), 5, 1, 2), dtype)
            check_trained_pooling(plain, Window(is_max, (3, 3), (2, 2), (1, 1), False), device)
    ones = torch.ones(4100, 24, dtype=dtype, device=device)
    assert ops._sum_of_rows(ones).cpu().eq(4100).all()


def test_case_of_pooling(device, dtype):
    check_pooling(device, dtype)


def check_turning(device, dtype):
    for shape in [(2, 88, 9, 15), (1, 17, 4, 4), (3, 128, 8, 16), (2, 3, 5, 5)]:
        plain = torch.randn(shape).to(dtype)
        for source, target in itertools.product(["contiguous", "channels_last"], repeat=2):
            out = LAYOUTS[target](torch.zeros_like(plain, device=device))
            torch.ops.torch_naryeltwise._copy_turned(LAYOUTS[source](plain.to(device)), out)
            assert torch.equal(out.cpu(), plain)


def test_case_of_turning(device, dtype):
    check_turning(device, dtype)


def check_convolutions(gpu, dtype):
    """tests/ops/test_convolution.py has the many cases."""
    for case in SMALL_CASES.values():
        check_convolution(case, dtype, gpu)
    check_squeeze((2, 20, 72), 20, dtype, gpu)
    for side, stride in itertools.product((3, 5, 7), (1, 2)):
        check_depthwise_gradients((2, 40, 5, 11), side, stride, [side // 2] * 2, dtype, gpu)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_case_of_cuda_convolutions(gpu, dtype):
    check_convolutions(gpu, dtype)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("channels", [3, 8, 72])
def test_case_of_derivation(channels, is_turned, device, dtype):
    """It folds rows with and without whole vectors, turns them, and derives scales for over a
    block's width. No convolution follows, since initcheck misses what cuDNN's kernels write."""
    folded_type = torch.float32 if dtype == torch.double else dtype
    weight, variance = torch.randn(264, channels, 3, 3).to(folded_type), torch.rand(264).to(dtype)
    graph, inputs = fx.Graph(), (weight.to(device), variance.to(device))
    nodes = [graph.placeholder(name) for name in ("weight", "variance")]
    for node, x in zip(nodes, inputs, strict=True):
        note_result(node, x)
    derivation, scale = (
        Derivation(graph, inputs[0].device),
        1 / (Vector(("load", nodes[1]), (264,)) + 1).root(),
    )
    derivation.add([scale], folded_type, fold=Fold(nodes[0], scale, None, is_turned))
    derivation.finish()
    folded, scales = derivation.kernel.run(*derivation.gather(*inputs))
    exact = (variance.double() + 1).rsqrt()
    assert folded.is_contiguous() != is_turned
    assert_matches(scales.cpu(), exact, folded_type)
    assert_matches(folded.cpu(), weight.double() * exact.view(-1, 1, 1, 1), folded_type)


def test_no_kernel_is_left_out(gpu):
    def kernels_in(text):
        return set(re.findall(r"\b\w+_kernel<.*?>(?=\(ne::cuda)", text))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            for is_direct, case in itertools.product((False, True), CASES.values()):
                ne._C.prefer_direct_kernels(is_direct)
                check(*case, gpu, dtype)
            for sum_activation in (None, "relu"):
                check_wired_norm(0, "channels_last", sum_activation, gpu, dtype)
            check_pooling(gpu, dtype)
            check_turning(gpu, dtype)
            if dtype != torch.float64:
                check_convolutions(gpu, dtype)
    built = kernels_in(subprocess.check_output(["nm", "-C", ne._C.__file__], text=True))
    left_out = built - kernels_in("\n".join({event.name for event in profile.events()}))
    # Older architectures have no clusters, and the oldest fewer kinds of tensor cores.
    architecture = ne._C.architecture_of(torch.device(gpu, 0))
    excused = ("direct_group", "unaligned_nchw") * (architecture < 90)
    excused += ("dense_kernel",) * (architecture < 80)
    assert built and not [name for name in left_out if not name.startswith(excused)]
