"""First derivatives, which come from the backward kernels."""

import math

import formulas
import pytest
import torch
from calls import each_call
from formulas import ACTIVATIONS, BINARY, FOLDS, assert_matches, assert_same_gradients
from views import randn

import torch_naryeltwise as ne

# Whole and broken vectors, one sample, and sums long enough to be shared among threads.
SHAPES = [(4, 16, 4, 6), (5, 24, 7, 7), (3, 3, 9, 5), (1, 12, 8, 8), (6, 32, 40, 40)]
each_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last", "odd_slice"])


class Leaves(list):
    def __init__(self, dtype, device, layout="contiguous"):
        self.options = dtype, device, layout

    def new(self, *shape, dtype=None):
        self.append(randn(shape, dtype or self.options[0], *self.options[1:]).requires_grad_())
        return self[-1]

    def parameter(self, *shape):
        return self.new(*shape, dtype=torch.promote_types(self.options[0], torch.float32))

    def check(self, call):
        assert_same_gradients(call(ne), call(formulas), self)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, device, dtype):
    activation, leaves = ACTIVATIONS[name][0], Leaves(dtype, device)
    x, y = leaves.new(5, 8, 16), leaves.new(5, 8, 16)
    x.data *= 4
    leaves.check(lambda m: m.activation_sum(x, y, activation))
    leaves.check(lambda m: m.fused_sum([ne.Term(x, 0.5), y], activation=activation))


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "leaky_relu",
        "clipped_relu",
        "hardswish",
        "hardsigmoid",
        "deep_elu",
        "sharp_softplus",
    ],
)
def test_kinks(name, device):
    activation, formula = ACTIVATIONS[name]
    x = torch.tensor([-3, -0.5, 0, 1, 3, 6.0], device=device, requires_grad=True)
    assert_same_gradients(ne.fused_sum([x], activation=activation), formula(x.double()), [x])


@each_layout
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_scales_biases_and_gates(layout, activation, device, dtype):
    for n, c, h, w in SHAPES:
        leaves = Leaves(dtype, device, layout)
        terms = [
            ne.Term(leaves.new(n, c, h, w), leaves.parameter(c), leaves.parameter(c)),
            ne.Term(leaves.new(n, c, h, w), leaves.new(n, c, 1, 1), leaves.parameter(), "tanh", 2),
            leaves.new(n, c, h, w),
            leaves.new(n, c, h, w),
            leaves.new(n, 1, h, w),
        ]
        result, exact = (m.fused_sum(terms, activation=activation) for m in (ne, formulas))
        # Rounding may put a sum on either side of ReLU's kink.
        grad = torch.randn_like(result) * (formulas.fused_sum(terms).abs() > 1e-4)
        assert_same_gradients(result, exact, leaves, grad)


@each_layout
@pytest.mark.parametrize("activation", [None, "relu", "mish"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_few_terms_with_one_kind_of_parameter(layout, activation, count, device, dtype):
    for n, c, h, w in [*SHAPES, (8, 21, 5, 5), (40, 8, 7, 7)]:
        for shape in [(c,), (n, c, 1, 1), ()]:
            leaves = Leaves(dtype, device, layout)
            terms = [
                ne.Term(
                    leaves.new(n, c, h, w), leaves.parameter(*shape), leaves.new(*shape), None, -0.5
                )
                for _ in range(count - 1)
            ]
            terms.append(leaves.new(n, c, h, w))
            options = {"coeffs": leaves.parameter(count)} if shape == () else {}
            result, exact = (
                m.shortcut(terms, activation=activation, **options) for m in (ne, formulas)
            )
            grad = torch.randn_like(result) * (formulas.shortcut(terms, **options).abs() > 1e-4)
            assert_same_gradients(result, exact, leaves, grad)


@each_layout
@pytest.mark.parametrize("channels", ["first", "max"])
@pytest.mark.parametrize("widths", [(16, 8), (8, 16), (5, 1, 7), (1, 3), (4, 0, 4)])
def test_shortcut(layout, channels, widths, device, dtype):
    width = widths[0] if channels == "first" else max(widths)
    for batch, *rest in [(3, 4, 6), (1, 5, 5), (1,)]:
        leaves = Leaves(dtype, device, layout)
        inputs = [leaves.new(batch, c, *rest) for c in widths]
        terms = [ne.Term(x, leaves.parameter(x.shape[1]), leaves.parameter()) for x in inputs]
        matrix, vector = leaves.parameter(len(widths), width), leaves.parameter(len(widths))
        for given, options in [
            (inputs, {}),
            (inputs, {"activation": "relu"}),
            (inputs, {"coeffs": matrix}),
            (terms, {"coeffs": vector, "activation": "mish"}),
        ]:
            result, exact = (
                m.shortcut(given, channels=channels, **options) for m in (ne, formulas)
            )
            assert_same_gradients(result, exact, leaves)


@pytest.mark.parametrize("op", [*FOLDS, *BINARY])
def test_eltwise(op, device, dtype):
    for shapes in [[(4, 8, 6)] * 2, [(8, 1), (3, 8, 8), (), (3, 8, 8)], [(5,)], [(0, 3), (3,)]]:
        leaves = Leaves(dtype, device)
        inputs = [leaves.new(*shape) for shape in (shapes if op in FOLDS else (shapes * 2)[:2])]
        for x in inputs:
            x.data = x.data.abs() + 0.5 if op in ("pow", "div", "mod", "fmod") else x.data
        exact = {**FOLDS, **BINARY}[op](*(x.double() for x in inputs))
        assert_same_gradients(ne.eltwise(inputs, op), exact, leaves)


@pytest.mark.parametrize("count", [3, 32, 40])
def test_learned_coeffs_and_many_terms(count, device):
    leaves = Leaves(torch.float32, device, "channels_last")
    inputs, coeffs = [leaves.new(2, 8, 4, 4) for _ in range(count)], leaves.new(count)
    exact = sum(c * x.double() for c, x in zip(coeffs.double(), inputs, strict=True))
    assert_same_gradients(ne.eltwise(inputs, coeffs=coeffs), exact, leaves)
    terms = [ne.Term(x, leaves.new(8), leaves.new(8), coeff=1 / count) for x in inputs]
    leaves.check(lambda m: m.shortcut(terms, coeffs=coeffs, activation="tanh"))


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("coeffs_shape", [(3,), (3, 64)])
def test_frozen_coeffs_beside_a_frozen_input(activation, coeffs_shape, device, dtype):
    leaves = Leaves(dtype, device)
    inputs = [leaves.new(64, 64), randn((64, 64), dtype, device), leaves.new(64, 64)]
    coeffs = randn(coeffs_shape, device=device)
    leaves.check(lambda m: m.shortcut(inputs, coeffs=coeffs, activation=activation))


def test_an_infinite_gradient_reaches_the_coeffs(device):
    x, coeffs = torch.ones(64, 64, device=device), torch.ones(2, device=device, requires_grad=True)
    grad = torch.ones_like(x)
    grad[3, 5] = math.inf
    ne.eltwise([x, -x], coeffs=coeffs).backward(grad)
    assert coeffs.grad.tolist() == [math.inf, -math.inf]


@each_layout
@pytest.mark.parametrize("p", [1, 2, 0.5, 3])
def test_normalize_bbox(layout, p, device, dtype):
    for shape in SHAPES:
        leaves = Leaves(dtype, device, layout)
        x = leaves.new(*shape)
        x.data[0, 0, 0] = 0
        weights = [None, 2.0, *(leaves.parameter(*s) for s in [shape[1:2], (1,), shape[1:]])]
        for weight, last in zip(weights, [1, 3, 1, 2, 3], strict=True):
            result, exact = (m.normalize_bbox(x, weight, p=p, end_dim=last) for m in (ne, formulas))
            assert_same_gradients(result, exact, leaves)


def test_the_norm_of_zeros_has_a_finite_gradient(device):
    x = torch.zeros(1, 2, device=device, requires_grad=True)
    ne.normalize_bbox(x).sum().backward()
    assert_matches(x.grad, torch.full_like(x, 1e5), torch.float32)


@pytest.mark.parametrize("activation", ["identity", "relu", "mish"])
def test_in_place(activation, device, dtype):
    leaves = Leaves(dtype, device)
    x, residual = leaves.new(3, 8, 6), leaves.new(4, 1)
    buffer = x.clone()
    ne.activation_sum_(buffer[:, :4], residual, activation)
    exact = torch.cat([formulas.activation_sum(x[:, :4], residual, activation), x[:, 4:]], 1)
    assert_same_gradients(buffer, exact, leaves)
    constant = x.detach()[:, :4]
    result = ne.activation_sum_(constant.clone(), residual, activation)
    assert_same_gradients(result, formulas.activation_sum(constant, residual, activation), leaves)


@pytest.mark.parametrize(
    "op, values, expected",
    [("prod", [0, 2, 3], [6, 0, 0]), ("prod", [0, 0, 3], [0, 0, 0]),
     ("max", [1, 1, 1], [1 / 3] * 3), ("max", [math.inf, 1, math.inf], [0.5, 0, 0.5]),
     ("min", [2, 1, 1], [0, 0.5, 0.5]), ("max", [math.nan, 1, 2], [1, 1, 1])],
)  # fmt: skip
@pytest.mark.parametrize("create_graph", [False, True])
def test_zeros_and_ties(op, values, expected, create_graph, device):
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(ne.eltwise(x.unbind(), op), x, create_graph=create_graph)
    torch.testing.assert_close(grad, x.new_tensor(expected))


@each_call
def test_the_expanded_gradient_of_a_sum(call, device):
    leaves = Leaves(torch.float32, device)
    inputs = leaves.new(3, 8, 4, 4), leaves.new(3, 8, 4, 4), leaves.new(8)
    grad = torch.ones((), device=device).expand(3, 8, 4, 4)
    assert_same_gradients(call(ne, *inputs), call(formulas, *inputs), leaves, grad)


def test_sums_are_taken_in_float32(device):
    x = torch.ones(4096, 8, 8, dtype=torch.bfloat16, device=device)
    bias = torch.zeros(8, dtype=torch.bfloat16, device=device, requires_grad=True)
    scalar = torch.tensor(1.0, requires_grad=True)
    ne.fused_sum([ne.Term(x, scalar, bias)]).backward(x)
    assert bias.grad.tolist() == [32768] * 8
    assert scalar.grad.item() == 262144


@each_call
def test_gradients_repeat_whatever_the_number_of_threads(call, device):
    leaves, threads = Leaves(torch.float32, device), torch.get_num_threads()
    result = call(ne, leaves.new(8, 16, 60, 60), leaves.new(8, 16, 60, 60), leaves.new(16))
    grad, runs = torch.randn_like(result), []
    for count in (1, threads):
        torch.set_num_threads(count)
        runs.append(torch.autograd.grad(result, leaves, grad, retain_graph=True, allow_unused=True))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
