"""Batch, group, layer and RMS norm, forward and backward."""

import formulas
import pytest
import torch
import torch.nn.functional as F
from formulas import ACTIVATIONS, assert_matches, assert_same_gradients
from torch.autograd import gradcheck, gradgradcheck
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels


def leaf(shape, dtype=torch.float32, device="cpu", layout="contiguous"):
    return randn(shape, dtype, device, layout).detach().requires_grad_()


def batch_norm(m, x, weight=None, bias=None, **options):
    return m.batch_norm(x, None, None, weight, bias, True, **options)


def frozen_batch_norm(m, x, weight=None, bias=None, **options):
    mean = torch.linspace(-1, 1, x.shape[1], device=x.device)
    return m.batch_norm(x, mean, mean + 2, weight, bias, **options)


def group_norm(m, x, weight=None, bias=None, **options):
    return m.group_norm(x, 4 if x.shape[1] % 4 == 0 else 1, weight, bias, **options)


def instance_norm(m, x, weight=None, bias=None, **options):
    return m.group_norm(x, x.shape[1], weight, bias, **options)


CHANNEL_NORMS = [batch_norm, frozen_batch_norm, group_norm, instance_norm]
SHAPES = [(70, 24), (5, 16, 33), (9, 40, 7, 7), (2, 8, 48, 48), (8, 21, 14, 14), (2, 12, 3, 8, 5)]
SHAPES += [(1, 3, 101, 100), (3, 1100, 2, 2), (16, 1, 9)]


def check(call, dtype, *leaves):
    result, exact = call(ne), call(formulas)
    assert_matches(result, exact, dtype)
    assert_same_gradients(result, exact, leaves)
    return result


@pytest.mark.parametrize(
    "norm, shape",
    [(norm, shape) for norm in CHANNEL_NORMS[:3] for shape in SHAPES]
    + [(instance_norm, shape) for shape in SHAPES[1:7]],
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_shapes(norm, shape, layout, device, dtype):
    x, y = (leaf(shape, dtype, device, layout) for _ in range(2))
    weight, bias = (leaf(shape[1], device=device) for _ in range(2))
    result = check(
        lambda m: norm(m, x, weight, bias, activation="silu", residual=y), dtype, x, y, weight, bias
    )
    assert result.stride() == (x if len(shape) > 3 else x.contiguous()).stride() or shape[1] == 1


@pytest.mark.parametrize("norm", [batch_norm, group_norm])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(norm, layout, device):
    x, y = (leaf((8, 16, 5, 8), torch.half, device, name) for name in (layout, "channels_last"))
    result, exact = (norm(m, x, residual=y, sum_activation="tanh") for m in (ne, formulas))
    assert_matches(result, exact, torch.half)
    assert_same_gradients(result, exact, [x, y], randn(x.shape, torch.half, device, layout))
    assert result.is_contiguous(memory_format=torch.channels_last) == ("channels_last" in layout)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("place", ["activation", "sum_activation", "both"])
def test_each_activation(name, place, device, dtype):
    """The formula runs on the CPU, since PyTorch's CUDA hardswish is inexact in float64."""
    places = ["activation", "sum_activation"] if place == "both" else [place]
    options = dict.fromkeys(places, ACTIVATIONS[name][0])
    leaves = [leaf((3, 8, 2, 4), dtype, layout="channels_last") for _ in range(2)]
    leaves += [leaf(8, dtype) for _ in range(2)]

    def call(m, norm, adds):
        x, y, weight, bias = (tensor.to(device if m is ne else "cpu") for tensor in leaves)
        return norm(m, x, weight, bias, residual=y if adds else None, **options).cpu()

    check(lambda m: call(m, batch_norm, adds=True), dtype, *leaves)
    check(lambda m: call(m, group_norm, adds=False), dtype, *leaves)


@pytest.mark.parametrize("norm", CHANNEL_NORMS)
@pytest.mark.parametrize("wanted", range(4))
@pytest.mark.parametrize("last", [None, "relu", "gelu"])
def test_one_wanted_gradient(norm, wanted, last, device):
    tensors = [randn(shape, device=device) for shape in [(4, 8, 6), (4, 8, 6), (8,), (8,)]]
    x, y, weight, bias = tensors
    only = tensors[wanted].requires_grad_()
    check(lambda m: norm(m, x, weight, bias, residual=y, sum_activation=last), torch.float32, only)


@pytest.mark.parametrize(
    "shape", [(), (8, 1, 1), (3, 8, 1, 1), (1, 1, 4, 4), (4, 1), (3, 8, 4, 4)], ids=str
)
@pytest.mark.parametrize("last", [None, "relu", "silu"])
def test_a_float32_residual_broadcasts_to_a_half_type(shape, last, device):
    x, y = (
        leaf((3, 8, 4, 4), torch.bfloat16, device),
        leaf(shape, device=device if shape else "cpu"),
    )
    result, exact = (group_norm(m, x, residual=y, sum_activation=last) for m in (ne, formulas))
    assert_matches(result, exact, torch.float32 if shape else torch.bfloat16)
    assert_same_gradients(result, exact, [x, y] if shape else [x])


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_running_statistics_are_pytorchs(shape, layout, device, dtype):
    buffer = torch.rand(shape[1], 2, device=device).to(dtype) + 0.5
    expected = list(buffer.double().t().contiguous().clone())
    x = randn(shape, dtype, device, layout) + 1
    ne.batch_norm(x, *buffer.t(), training=True, momentum=0.25)
    F.batch_norm(x.double(), *expected, training=True, momentum=0.25)
    assert_matches(buffer.t(), torch.stack(expected), dtype)
    before = buffer.clone()
    assert_matches(ne.batch_norm(x, *buffer.t()), formulas.batch_norm(x, *buffer.t()), dtype)
    assert torch.equal(buffer, before)


def test_two_training_calls_before_one_backward_pass(device):
    x, y = (leaf((4, 8, 3), device=device) for _ in range(2))
    running = torch.zeros(8, device=device), torch.ones(8, device=device)
    result = ne.batch_norm(x, *running, training=True) * ne.batch_norm(y, *running, training=True)
    assert_same_gradients(result, batch_norm(formulas, x) * batch_norm(formulas, y), [x, y])


def layer_norm(m, x, y, weight, bias):
    return m.layer_norm(x, weight.shape, weight, bias)


def rms_norm(m, x, y, weight, bias):
    return m.rms_norm(x, weight.shape, weight)


def add_layer_norm(m, x, y, weight, bias):
    return torch.stack(m.add_layer_norm(x, y, weight.shape, weight, bias))


def add_rms_norm(m, x, y, weight, bias):
    return torch.stack(m.add_rms_norm(x, y, weight.shape, weight))


ROW_NORMS = [layer_norm, rms_norm, add_layer_norm, add_rms_norm]
ROWS = [
    (1025, 96),
    (3, 5, 768),
    (7, 3072),
    (400, 8),
    (33, 100),
    (45, 104),
    (9, 197),
    (6, 3),
    (3, 10008),
    (2, 5001),
]


@pytest.mark.parametrize("norm", ROW_NORMS)
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_rows(norm, shape, device, dtype):
    leaves = [leaf(shape, dtype, device) for _ in range(2)]
    leaves += [leaf(shape[-1], other, device) for other in (torch.float32, dtype)]
    check(lambda m: norm(m, *leaves), dtype, *leaves)


@pytest.mark.parametrize("norm", ROW_NORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 3])
def test_views_of_rows(norm, layout, dims, device):
    shape = (3, 8, 5, 16)
    leaves = [leaf(shape, torch.bfloat16, device, layout), leaf(shape[1:], device=device)]
    leaves += [leaf(shape[-dims:], device=device, layout=layout) for _ in range(2)]
    check(
        lambda m: norm(m, *leaves),
        torch.float32 if "add" in norm.__name__ else torch.bfloat16,
        *leaves,
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_add_forms_normalise_the_sum_as_it_is_returned(layout, device, dtype):
    x, y = (leaf((4, 6, 5, 64), dtype, device, layout) for _ in range(2))
    for fused, alone in [(ne.add_layer_norm, ne.layer_norm), (ne.add_rms_norm, ne.rms_norm)]:
        result, total = fused(x, y, 64)
        assert torch.equal(total, x + y) and total.stride() == (x + y).stride()
        assert torch.equal(result, alone(total, 64))
        assert torch.equal(torch.autograd.grad(total, y, x)[0], x)


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("wanted", [torch.half, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_out_dtype_is_the_type_of_the_norm_and_not_of_the_sum(given, wanted, layout, device):
    x, y = (leaf((4, 8, 6, 40), given, device, layout) for _ in range(2))
    calls = [
        lambda m, **more: batch_norm(m, x, residual=y, sum_activation="relu", **more),
        lambda m, **more: group_norm(m, x, activation="silu", residual=y, **more),
        lambda m, **more: m.layer_norm(x, [40], **more),
        lambda m, **more: m.add_rms_norm(x, y, [40], None, 1e-6, **more)[0],
    ]
    for call in calls:
        result, exact = call(ne, out_dtype=wanted), call(formulas)
        assert_matches(result, exact, wanted)
        assert_same_gradients(result, exact, [x] if call is calls[2] else [x, y])
    assert ne.add_layer_norm(x, y, 40, out_dtype=wanted)[1].dtype == given
    for wrong in (torch.double, torch.int32, "half"):
        with pytest.raises(TypeError, match="layer_norm: out_dtype"):
            ne.layer_norm(x, 40, out_dtype=wrong)


def test_pytorchs_own_results_and_defaults(device, dtype):
    x, weight = randn((3, 6, 4), dtype, device) * 1e-3, randn((6,), dtype, device)
    assert_matches(ne.rms_norm(x, 4), F.rms_norm(x, [4]), dtype)
    assert_matches(ne.layer_norm(x, x.shape[1:]), F.layer_norm(x.double(), x.shape[1:]), dtype)
    assert_matches(ne.group_norm(x, 3, weight), F.group_norm(x.double(), 3, weight.double()), dtype)


def every_norm(m, x):
    rows = m.layer_norm(x.flatten(1), [x[0].numel()]), m.layer_norm(x, x.shape[-1:])
    return torch.stack(
        [batch_norm(m, x), group_norm(m, x), instance_norm(m, x), *(y.view(x.shape) for y in rows)]
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("kind", ["a large mean", "a first outlier", "a constant"])
def test_hard_statistics(kind, layout, device):
    x = randn((3, 8, 40, 48), device=device, layout=layout)
    if kind == "a first outlier":
        x[..., 0, 0] = 1e4
    else:
        x.mul_(kind == "a large mean").add_(10000.3)
    check(lambda m: every_norm(m, x.requires_grad_()), torch.float32, x)


@pytest.mark.parametrize("last", [None, "relu"])
@pytest.mark.parametrize("shape", [(40, 136, 31, 33), (3, 24, 401, 403), (5, 2056, 9, 11)], ids=str)
def test_a_batch_norm_whose_threads_walk_many_pixels(shape, last, gpu):
    x, y = (leaf(shape, torch.bfloat16, gpu, "channels_last") for _ in range(2))
    weight, bias = (leaf(shape[1], device=gpu) for _ in range(2))
    y.data.sign_().mul_(40)  # Of millions of sums, one could otherwise be rounded across the kink.
    options = {"activation": "silu", "residual": y if last else None, "sum_activation": last}
    leaves = [x, weight, bias, *[y] * bool(last)]
    check(lambda m: batch_norm(m, x, weight, bias, **options), torch.bfloat16, *leaves)


def test_millions_of_elements_in_one_mean(device):
    x = leaf((1, 4, 1024, 768), device=device)
    check(lambda m: every_norm(m, x + 3), torch.float32, x)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_nan_or_an_infinity_spoils_only_its_own_statistics(value, device):
    x = randn((3, 8, 4, 8), device=device)
    x[1, 2, 3, 4] = x[2, 6, 0, 0] = value
    assert_matches(every_norm(ne, x), every_norm(formulas, x), torch.float32)
    check(lambda m: frozen_batch_norm(m, x.requires_grad_()), torch.float32, x)


def test_known_answers_at_a_large_mean(device):
    x = torch.tensor([[9999.0], [10001], [9999], [10001]], device=device)
    mean, variance = torch.zeros(1, device=device), torch.ones(1, device=device)
    result = ne.batch_norm(x, mean, variance, training=True)
    assert result.flatten().tolist() == pytest.approx([-1, 1, -1, 1], abs=1e-5)
    assert (mean.item(), variance.item()) == pytest.approx((1000, 0.9 + 0.4 / 3))
    x = (4096 + torch.arange(6.0, device=device)).view(1, 6, 1, 1).repeat(1, 1, 2, 2)
    assert ne.group_norm(x, 2)[0, :, 1, 1].tolist() == pytest.approx(
        [-1.2247, 0, 1.2247] * 2, abs=1e-4
    )


def test_known_answers_for_a_weight_of_zero_or_less(device):
    x, residual = torch.tensor([[[1.0, 1], [3, 3]], [[1, -1], [1, 1]]], device=device)
    weight = torch.tensor([-2.0, 0], device=device, requires_grad=True)
    result = batch_norm(ne, x, weight, residual=residual, sum_activation="relu")
    result.sum().backward()
    assert result.flatten().tolist() == pytest.approx([3, 0, 0, 1], abs=1e-4)
    assert weight.grad.tolist() == pytest.approx([-1, 1], abs=1e-4)
    weight = torch.tensor([0.0, 2], device=device, requires_grad=True)
    ne.rms_norm(torch.tensor([3.0, 4], device=device), 2, weight).sum().backward()
    assert weight.grad.tolist() == pytest.approx([0.8485, 1.1314], abs=1e-4)


def test_rows_of_one_element_have_no_gradient(device):
    x = leaf((1000, 1), device=device)
    ne.layer_norm(x, 1, eps=1e-12).backward(torch.randn_like(x))
    assert not x.grad.any()


def test_a_long_row_of_equal_terms(device):
    x = torch.full((1 << 25,), 0.1, device=device)
    assert ne.rms_norm(x, len(x), eps=0).sub_(1).abs_().max() < 2e-6


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_frozen_norms_gradient_uses_the_statistics_of_its_own_call(create_graph, device):
    x, weight, running = (
        leaf((4, 8), device=device),
        leaf(8, device=device),
        torch.rand(2, 8, device=device),
    )
    result, exact = (m.batch_norm(x, *running, weight, activation="silu") for m in (ne, formulas))
    ne.batch_norm(x * 9, *running, training=True)
    found = torch.autograd.grad(result.sum(), [x, weight], create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(exact.sum(), [x, weight]))


def test_the_last_rows_count(device):
    bias = leaf(24, device=device)
    ne.layer_norm(randn((1025, 24), device=device), 24, None, bias).sum().backward()
    assert bias.grad.tolist() == [1025] * 24


def test_an_empty_batch_leaves_the_statistics_and_has_a_zero_gradient(device):
    x, weight = leaf((0, 1, 2, 2), device=device), leaf(1, device=device)
    running = torch.tensor([[2.0], [3]], device=device)
    results = [ne.batch_norm(x, *running, weight, training=True), ne.group_norm(x, 1, weight)]
    results.append(ne.layer_norm(x.movedim(1, -1), 1, weight).movedim(-1, 1))
    torch.stack(results).sum().backward()
    assert (
        running.tolist() == [[2], [3]] and weight.grad.tolist() == [0] and x.grad.shape == x.shape
    )


@pytest.mark.parametrize("norm", CHANNEL_NORMS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_expanded_gradient_of_a_pooled_block(norm, layout, device, dtype):
    x, y = (leaf((9, 16, 24, 24), dtype, device, layout) for _ in range(2))
    grad = randn((9, 16, 1, 1), dtype, device).expand(x.shape)
    result, exact = (norm(m, x, residual=y, sum_activation="relu") for m in (ne, formulas))
    assert_same_gradients(result, exact, [x, y], grad)


@pytest.mark.parametrize("last", [None, "relu", "silu"])
def test_the_incoming_gradient_is_never_written(last, device):
    x, y = (leaf((4, 8, 8), device=device) for _ in range(2))
    grad = torch.randn_like(x)
    before = grad.clone()
    for _ in range(2):
        batch_norm(ne, x, activation="relu", residual=y, sum_activation=last).backward(grad)
        torch.autograd.backward(ne.add_layer_norm(x, y, 8), [grad, grad])
    assert torch.equal(grad, before)


@pytest.mark.parametrize("last", [None, "relu", "silu"])
def test_second_derivatives(last, device):
    def function(x, y, weight):
        x = batch_norm(ne, x, weight, weight, activation="tanh", residual=y, sum_activation=last)
        return ne.add_layer_norm(x, y, 3, weight, weight)

    inputs = tuple(leaf(shape, torch.double, device) for shape in [(4, 3, 3), (3, 3), (3,)])
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_a_dispatch_mode_sees_the_op_and_the_statistics_move_once(device):
    class Log(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords):
            seen.append(str(op))
            return op(*arguments, **keywords)

    x, running, seen = leaf((5, 4), device=device), torch.ones(2, 4, device=device), []
    expected = running.double()
    with Log():
        result = ne.batch_norm(x, *running, training=True)
    assert "torch_naryeltwise.batch_norm.default" in seen
    assert_same_gradients(result, formulas.batch_norm(x, *expected, training=True), [x])
    assert_matches(running, expected, torch.float32)
