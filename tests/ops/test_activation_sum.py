import pickle

import formulas
import pytest
import torch
import torch.nn.functional as F
from formulas import ACTIVATIONS, assert_matches, assert_same_gradients
from torch import nn
from views import LAYOUTS, randn

import torch_naryeltwise as ne

pytestmark = pytest.mark.kernels

MODULES = [
    nn.Identity(),
    nn.ReLU(inplace=True),
    nn.ReLU6(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.SiLU(),
    nn.Mish(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.LeakyReLU(0.1),
    nn.Hardtanh(-2, 0.5),
    nn.ELU(),
    nn.ELU(-0.5, inplace=True),
    nn.Softplus(),
    nn.Softplus(0.5, 1),
    nn.Softplus(-2),
    nn.Softplus(40, torch.inf),
]
FUNCTIONS = [F.relu, F.relu6, F.tanh, F.sigmoid, F.silu, F.mish, F.gelu, F.hardswish, F.hardsigmoid]
FUNCTIONS += [F.leaky_relu, F.hardtanh, F.elu, F.softplus, torch.special.expit]
FUNCTIONS += [F.relu_, F.leaky_relu_, F.hardtanh_, F.elu_]
FUNCTIONS += [
    getattr(owner, name + ending)
    for owner in (torch, torch.Tensor)
    for name in ("relu", "tanh", "sigmoid")
    for ending in ("", "_")
]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, device, dtype):
    activation = ACTIVATIONS[name][0]
    for shapes in [((3, 8, 9, 9),) * 2, ((7, 1, 5), (3, 5)), ((), ())]:
        x, residual = randn(shapes[0], dtype, device) * 4, randn(shapes[1], dtype, device)
        exact = formulas.activation_sum(x, residual, activation)
        assert_matches(ne.activation_sum(x, residual, activation), exact, dtype)


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_modules_name_their_activation(module, device):
    x, residual = randn((2, 100), device=device) * 3
    exact = module(x.double()) + residual
    assert_matches(ne.activation_sum(x, residual, module), exact, torch.float32)
    assert_matches(ne.fused_sum([ne.Term(x, activation=module), residual]), exact, torch.float32)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_functions_name_their_activation(function, device):
    x, residual = ((randn((100,), device=device) * 3).requires_grad_() for _ in range(2))

    def calls(x, residual):
        term = ne.Term(x, activation=function)
        return ne.activation_sum(x, residual, function), ne.fused_sum([term, residual])

    module = pickle.loads(pickle.dumps(ne.nn.ActivationSum(function)))
    compiled = torch.compile(calls, backend="eager", fullgraph=True)
    for result in (*calls(x, residual), module(x, residual), *compiled(x, residual)):
        exact = function(x.double()) + residual
        assert_matches(result, exact, torch.float32)
        assert_same_gradients(result, exact, [x, residual])
    torch.compiler.reset()


@pytest.mark.parametrize(
    "given, formula",
    [
        ("SWISH", F.silu),
        ("Clipped_ReLU", lambda x: x.clamp(0, 6)),
        (ne.Activation("POWER"), lambda x: x),
        (ne.Activation("clipped_relu", ceiling=0), torch.zeros_like),
        (None, lambda x: x),
    ],
)
def test_aliases_defaults_and_letter_case(given, formula):
    x, residual = randn((2, 100)) * 5
    exact = formula(x.double()) + residual
    assert_matches(ne.activation_sum(x, residual, given), exact, torch.float32)
    assert_matches(ne.fused_sum([ne.Term(x, activation=given), residual]), exact, torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual_type", [torch.float16, torch.float32, torch.float64, torch.int8])
def test_in_place_rounds_to_the_type_of_x(layout, residual_type, device, dtype):
    for shape in [(3, 8, 5, 5), (8, 1, 1)]:
        x = randn((3, 8, 5, 5), dtype, device, layout)
        residual = randn(shape, residual_type, device)
        exact = formulas.activation_sum(x, residual, "mish")
        assert ne.activation_sum_(x, residual, "mish") is x
        assert_matches(x, exact, dtype)


def test_in_place_on_itself(device, dtype):
    x = randn((5, 300), dtype, device)
    exact = formulas.activation_sum(x, x, "tanh")
    assert_matches(ne.activation_sum_(x, x, "tanh"), exact, dtype)


@pytest.mark.parametrize("function", [F.gelu, F.silu, torch.sigmoid])
def test_the_gated_unit_of_fused_models(function, device, dtype):
    for rows, width in [(3, 5), (70, 64), (1100, 1000)]:
        both = torch.randn(rows, 2 * width).to(device, dtype).requires_grad_()
        x, gate = both.chunk(2, -1)
        found = torch.ops.torch_naryeltwise._gated_unit(gate, x, function.__name__)
        exact = function(gate.double()) * x.double()
        assert_matches(found, exact, dtype)
        assert_same_gradients(found, exact, [both])
